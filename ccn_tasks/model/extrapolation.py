"""Damping an arm's means for people who had next to no chance of that arm.

Held-out rows cannot judge a mean there, and the learners would carry the other arms' surface out to any distance. That
is kept as far as the arm's own rows confirm that they follow the surface. Otherwise the mean levels off at about the
end of what those rows show.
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
    """Each field is (arms, 1)."""

    low: np.ndarray
    high: np.ndarray
    trust: np.ndarray
    shares: np.ndarray

    @classmethod
    def fit(cls, rows: Rows, means: np.ndarray) -> "Damping":
        """From held-out means of shape (arms, rows)."""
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
        """`means` is (members, arms, rows), and `e` is (arms, rows)."""
        reach = e * xp.constant(1 / (HALF_REACHED * self.shares), e)
        reach = reach * reach
        damped = xp.constant(1 - self.trust, e) / (1.0 + reach * reach)
        return means - damped * (means - xp.clip(means, self.low, self.high))
