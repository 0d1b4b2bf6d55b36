"""Scores of predicted distributions against the outcomes that were seen."""

import numpy as np

from ccn_tasks.model.distributions import Distribution

FLOOR = 1e-8  # on a probability inside a log, so that one outlier cannot decide a mean


def crps(outcome: Distribution, y: np.ndarray) -> np.ndarray:
    """E|Y - y| - E|Y - Y'| / 2 for each row."""
    found = np.empty(len(y))
    for rows in outcome.blocks(128):
        values, masses = (part.T for part in outcome[rows].nodes())
        order = np.argsort(values, 1)
        values, masses = np.take_along_axis(values, order, 1) - y[rows, None], np.take_along_axis(masses, order, 1)
        found[rows] = 2 * (masses * values * ((values > 0) - masses.cumsum(1) + masses / 2)).sum(1)
    return found


def pit(outcome: Distribution, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The probability integral transform, randomised across point masses so that it is uniform if all is well."""
    below = outcome.cdf_below(y)
    return below + rng.random(len(y)) * (outcome.cdf(y) - below)


def log_score(outcome: Distribution, y: np.ndarray, eps: float) -> np.ndarray:
    """The paper's LL: log(F(y + eps) - F(y - eps))."""
    return np.log(np.maximum(outcome.cdf(y + eps) - outcome.cdf(y - eps), FLOOR))


class Empirical:
    """The baseline that ignores covariates: the weighted outcomes of one arm's training rows."""

    def __init__(self, y: np.ndarray, weight: np.ndarray) -> None:
        order = np.argsort(y)
        self.centre = y.mean()
        self.y, mass = y[order], weight[order] / weight.sum()
        self.below = np.append(0, mass.cumsum())
        self.moment = np.append(0, (mass * (self.y - self.centre)).cumsum())
        self.half_spread = float((mass * (self.y - self.centre) * (2 * self.below[1:] - mass - 1)).sum())

    def crps(self, y: np.ndarray) -> np.ndarray:
        at = np.searchsorted(self.y, y)
        return (y - self.centre) * (2 * self.below[at] - 1) + self.moment[-1] - 2 * self.moment[at] - self.half_spread

    def log_score(self, y: np.ndarray, eps: float) -> np.ndarray:
        low, high = (self.below[np.searchsorted(self.y, y + shift, "right")] for shift in (-eps, eps))
        return np.log(np.maximum(high - low, 0.5 / len(self.y)))
