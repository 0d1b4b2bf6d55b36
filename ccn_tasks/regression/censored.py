"""Filling in censored values, so that fits which know nothing of censoring can give a model its start."""

import numpy as np
from scipy.special import log_ndtr

STEPS = 200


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
