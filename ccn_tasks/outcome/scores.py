"""Proper scores of predicted distributions against outcomes that were seen exactly."""

import numpy as np

from ccn_tasks.outcome.distributions import Distribution

FLOOR = 1e-8  # on a probability inside a log, so that one outlier cannot decide a mean


def crps(outcome: Distribution, y: np.ndarray) -> np.ndarray:
    """The continuous ranked probability score of each row: E|Y - y| - E|Y - Y'| / 2."""
    scores = np.empty(len(y))
    for rows in outcome.blocks(128):
        values, masses = (part.T for part in outcome[rows].nodes())
        order = np.argsort(values, 1)
        values = np.take_along_axis(values, order, 1) - y[rows, None]
        masses = np.take_along_axis(masses, order, 1)
        scores[rows] = 2 * (masses * values * ((values > 0) - masses.cumsum(1) + masses / 2)).sum(1)
    return scores


def pit(outcome: Distribution, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return each row's probability integral transform, randomised across point masses to be uniform if calibrated."""
    below = outcome.cdf_below(y)
    return below + rng.random(len(y)) * (outcome.cdf(y) - below)


def log_score(outcome: Distribution, y: np.ndarray, eps: float) -> np.ndarray:
    """Return each row's log(F(y + eps) - F(y - eps)), the log-likelihood (LL) of Zhou, Carson and Carlson (2022)."""
    return np.log(np.maximum(outcome.cdf(y + eps) - outcome.cdf(y - eps), FLOOR))


class Empirical:
    """The marginal forecast, which ignores covariates: the weighted outcomes of one arm's training rows."""

    def __init__(self, y: np.ndarray, weight: np.ndarray) -> None:
        order = np.argsort(y)
        self.centre = y.mean()
        self.y = y[order]
        mass = weight[order] / weight.sum()
        self.below = np.append(0, mass.cumsum())
        self.moment = np.append(0, (mass * (self.y - self.centre)).cumsum())
        self.half_spread = float((mass * (self.y - self.centre) * (2 * self.below[1:] - mass - 1)).sum())

    def crps(self, y: np.ndarray) -> np.ndarray:
        """The exact CRPS at each outcome."""
        at = np.searchsorted(self.y, y)
        return (y - self.centre) * (2 * self.below[at] - 1) + self.moment[-1] - 2 * self.moment[at] - self.half_spread

    def log_score(self, y: np.ndarray, eps: float) -> np.ndarray:
        """Return the log of the mass within `eps` of each outcome. The mass is floored at half a training row's."""
        low, high = (self.below[np.searchsorted(self.y, y + shift, "right")] for shift in (-eps, eps))
        return np.log(np.maximum(high - low, 0.5 / len(self.y)))
