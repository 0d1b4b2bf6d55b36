"""The propensity e: a stack for the chance of each arm, against all the others."""

from dataclasses import dataclass

import numpy as np

from ccn_tasks.data.study.arms import Arms
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.additive import Additive
from ccn_tasks.model.learners.boosting import Boosting
from ccn_tasks.model.learners.constant import Constant
from ccn_tasks.model.learners.logistic import Logistic
from ccn_tasks.model.learners.mars import Mars
from ccn_tasks.model.stacks.stacking import CONSTANT, Learners, Stack

THIN = 0.05  # an arm is out of reach for a row whose chance of it is below this part of the arm's overall share
THIN_DOSE = 0.15  # the same for a dose. It is higher, since in a small group a chance of zero is overestimated
POOR = 0.25  # a propensity below this part of the arm's share means poor overlap
SUREST = 0.01  # each learner's propensity is clipped at this part of the arm's share

PROPENSITY_LEARNERS: Learners = {
    "boosting": Boosting(leaves=5, rate=0.12, leaf_weight=1.0),
    CONSTANT: Constant(),
    "logistic": Logistic(prior_sd=3.0),
    "additive": Additive(spike=0.7),
    "mars": Mars(most_terms=20),
}


@dataclass(frozen=True)
class Propensity:
    """The propensity model: a one-against-rest stack for each arm, or one for two arms. Results are (arms, rows)."""

    stacks: tuple[Stack, ...]
    shares: np.ndarray

    @classmethod
    def fit(cls, rows: Rows, learners: Learners = PROPENSITY_LEARNERS) -> "Propensity":
        """Cross-fit the stacks, and weight their learners by a second-order approximation of the cross-entropy.

        That loss, the Assign-loss, is expanded about the probabilities from a first weighting by the Brier score.
        """
        stacks = []
        for arm in range(int(rows.arms == 2), rows.arms):
            share = rows.shares[arm]
            given = rows.with_target(1.0 * (rows.arm == arm))
            stack = Stack.fit(learners, given, limits=(SUREST * share, 1 - SUREST * (1 - share)))
            chance = stack.held_out[0]
            variance = chance * (1 - chance) + THIN * share * (1 - share)
            stacks.append(stack.reweighted(given.with_target(given.y, rows.weight / variance)))
        return cls(tuple(stacks), rows.shares)

    def on(self, rows: Rows) -> "Propensity":
        """Return a copy whose held-out propensities are recomputed, without refitting, from these rows' features."""
        return Propensity(tuple(stack.on(rows.with_target(rows.y)) for stack in self.stacks), self.shares)

    @property
    def held_out(self) -> np.ndarray:
        return _summing_to_one(np.vstack([stack.held_out for stack in self.stacks]))

    @property
    def no_overlap(self) -> float:
        """The share of the training rows for which only one arm has a propensity of at least `POOR` times its share."""
        return float(np.mean((self.held_out >= POOR * self.shares[:, None]).sum(0) < 2))

    def predict(self, fold: int, x: np.ndarray) -> np.ndarray:
        return _summing_to_one(np.vstack([stack.predict(fold, x) for stack in self.stacks]))


def least_chance(arms: Arms) -> float:
    """Return the overlap threshold: an arm is unsupported where its propensity over its overall share is below this.

    Scoring, the evaluation and retraining all use this one limit.
    """
    return THIN_DOSE if arms.doses else THIN


def pairwise(e: np.ndarray, shares: np.ndarray, arm: int, other: int) -> np.ndarray:
    """Return each row's probability of `arm`, given that it had that or the `other`, clipped away from 0 and 1."""
    pair = [other, arm]
    share = shares[arm] / shares[pair].sum()
    return np.clip(e[arm] / e[pair].sum(0), THIN * share, 1 - THIN * (1 - share))


def _summing_to_one(chances: np.ndarray) -> np.ndarray:
    return np.vstack([1 - chances, chances]) if len(chances) == 1 else chances / chances.sum(0)
