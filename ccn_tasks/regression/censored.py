"""Normals fitted to censored values, and guesses at those values, which give a model its start."""

import numpy as np
from scipy.special import log_ndtr, softmax

from ccn_tasks.regression.noise import Noise

STEPS = 200
MIXTURE_STEPS = 60
IMAGINED = 3.0  # rows that each component holds as it started, so that it neither closes in on a few nor drifts off


def mean_beyond(limit: np.ndarray, centre: np.ndarray | float, sd: np.ndarray | float) -> np.ndarray:
    """The mean of a normal, given that it exceeds the limit."""
    u = (limit - centre) / sd
    return centre + sd * np.exp(-0.5 * u * u - log_ndtr(-u)) / np.sqrt(2 * np.pi)


def censored_normal(z: np.ndarray, seen: np.ndarray) -> tuple[float, float]:
    """The mean and the sd of a normal by EM, where the values that were not `seen` are only lower limits."""
    centre = float(z.mean())
    sd = float(z.std()) or 1.0
    for _ in range(STEPS):
        filled = np.where(seen, z, mean_beyond(z, centre, sd))
        squares = np.where(seen, (z - centre) ** 2, sd**2 + (z - centre) * (filled - centre))
        centre, sd = float(filled.mean()), float(np.sqrt(max(squares.mean() - (filled.mean() - centre) ** 2, 1e-6)))
    return centre, sd


def censored_mixture(z: np.ndarray, seen: np.ndarray, weight: np.ndarray) -> Noise:
    """Four normals by EM. Two start among the events, one at the last of them, and one past the follow-up."""
    events = z[seen] if seen.any() else z
    early, middle, late, last = np.quantile(events, [0.15, 0.5, 0.7, 0.95])
    width = max(events.std(), 0.05)
    centre = np.array([early, (middle + late) / 2, last, z.max() + 4 * width])[:, None]
    found = start = Noise(np.full((4, 1), 0.25), centre, width * np.array([1.0, 0.6, 0.6, 0.6])[:, None])
    for _ in range(MIXTURE_STEPS):
        u = (z - found.centre) / found.scale
        likelihood = np.where(seen, -0.5 * u * u - np.log(found.scale), log_ndtr(-u))
        claims = softmax(np.log(found.chance) + likelihood, 0) * weight
        away = np.where(seen, z, mean_beyond(z, found.centre, found.scale)) - found.centre
        squares = np.where(seen, away**2, found.scale**2 + (z - found.centre) * away)
        count = claims.sum(1, keepdims=True) + IMAGINED
        move = ((claims * away).sum(1, keepdims=True) + IMAGINED * (start.centre - found.centre)) / count
        variance = ((claims * squares).sum(1, keepdims=True) + IMAGINED * start.scale**2) / count
        found = Noise(count / count.sum(), found.centre + move, np.sqrt(variance))
    return found
