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
THIN_DOSE = 0.15  # the same for choosing a dose. Its group has few rows, so a chance that is nil is put higher
POOR = 0.25  # as such a part: a chance at which an arm has few rows like this one
SUREST = 0.01  # as such a part: no learner's chance is taken to be lower

PROPENSITY_LEARNERS: Learners = {
    "boosting": Boosting(leaves=5, rate=0.12, leaf_weight=1.0),
    CONSTANT: Constant(),
    "logistic": Logistic(prior_sd=3.0),
    "additive": Additive(spike=0.7),
    "mars": Mars(most_terms=20),
}


@dataclass(frozen=True)
class Propensity:
    """Of two arms, one stack says it all. Results are (arms, rows)."""

    stacks: tuple[Stack, ...]
    shares: np.ndarray

    @classmethod
    def fit(cls, rows: Rows, learners: Learners = PROPENSITY_LEARNERS) -> "Propensity":
        """Each stack is weighted by the Assign-loss, to second order about the chances that the Brier score gives."""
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
        """With held-out chances for the same rows under other features."""
        return Propensity(tuple(stack.on(rows.with_target(rows.y)) for stack in self.stacks), self.shares)

    @property
    def held_out(self) -> np.ndarray:
        return _summing_to_one(np.vstack([stack.held_out for stack in self.stacks]))

    @property
    def no_overlap(self) -> float:
        """The share of the training rows that had little chance of any arm but one."""
        return float(np.mean((self.held_out >= POOR * self.shares[:, None]).sum(0) < 2))

    def predict(self, fold: int, x: np.ndarray) -> np.ndarray:
        return _summing_to_one(np.vstack([stack.predict(fold, x) for stack in self.stacks]))


def least_chance(arms: Arms) -> float:
    """The part of an arm's overall share below which a row's chance of it is next to none.

    Scoring, the evaluation and retraining all use this one limit.
    """
    return THIN_DOSE if arms.doses else THIN


def pairwise(e: np.ndarray, shares: np.ndarray, arm: int, other: int) -> np.ndarray:
    """Each row's chance of `arm`, given that it had that or the `other`. It is kept away from 0 and 1."""
    pair = [other, arm]
    share = shares[arm] / shares[pair].sum()
    return np.clip(e[arm] / e[pair].sum(0), THIN * share, 1 - THIN * (1 - share))


def _summing_to_one(chances: np.ndarray) -> np.ndarray:
    return np.vstack([1 - chances, chances]) if len(chances) == 1 else chances / chances.sum(0)
