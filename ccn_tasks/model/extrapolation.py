"""Damping an arm's predicted means for people who had almost no chance of that arm. This is a method of our own.

Held-out rows cannot check a mean there, and the learners would extrapolate the other arms' pattern without limit. The
extrapolation is kept as far as the arm's own outcomes confirm that they follow the predictions. Otherwise the mean
levels off at about the end of the range that those rows show.
"""

from dataclasses import dataclass

import numpy as np

from ccn_tasks.arrays import A, Ops
from ccn_tasks.model.features.rows import Rows

USUAL = 1.5  # standard deviations of an arm's own means, within which nothing is damped
HALF_TRUSTED = 50.0  # the squared t statistic at which half of any further distance is kept
HALF_REACHED = 0.12  # the propensity, over the arm's share, at which half of the damping applies


@dataclass(frozen=True)
class Damping:
    """Pulls an arm's means towards its usual range [low, high] where its propensity is tiny. Fields are (arms, 1)."""

    low: np.ndarray
    high: np.ndarray
    trust: np.ndarray
    shares: np.ndarray

    @classmethod
    def fit(cls, rows: Rows, means: np.ndarray) -> "Damping":
        """Estimate each arm's usual range of means, and how far to trust them beyond it, from held-out (arms, rows)."""
        by_arm = []
        for arm in range(rows.arms):
            own = rows.arm == arm
            weight = rows.weight[own]
            centre = np.average(means[arm, own], weights=weight)
            (variance, covariance), (_, total) = np.cov(means[arm, own], rows.y[own], aweights=weight, ddof=0)
            explained = max(covariance, 0.0) ** 2 / (variance * total + 1e-30)
            squared_t = weight.sum() ** 2 / (weight @ weight) * explained / max(1 - explained, 1e-9)
            reach = USUAL * variance**0.5
            by_arm.append([centre - reach, centre + reach, squared_t / (squared_t + HALF_TRUSTED), rows.shares[arm]])
        return cls(*np.array(by_arm).T[..., None])

    def __call__(self, xp: Ops[A], means: A, e: A) -> A:
        """Return the damped `means`, which are (members, arms, rows), given the propensities `e` as (arms, rows)."""
        reach = e * xp.constant(1 / (HALF_REACHED * self.shares), e)
        reach = reach * reach
        damped = xp.constant(1 - self.trust, e) / (1.0 + reach * reach)
        return means - damped * (means - xp.clip(means, self.low, self.high))
