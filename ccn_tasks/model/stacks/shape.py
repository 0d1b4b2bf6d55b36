"""The stacks that predict the shape of each arm's distribution from the features: spread, skew and point masses.

Each regresses one summary of the held-out residuals on the features, in one arm. The summaries are polynomials of a
residual's rank, as in Neyman's smooth test (1937), so no outlier sways them. g learns how to use the predictions.
Where the features say nothing of a summary, its stack is all but constant, and g has nothing to overfit.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import eval_legendre
from scipy.stats import rankdata

from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.additive import Additive
from ccn_tasks.model.learners.boosting import Boosting
from ccn_tasks.model.learners.constant import Constant
from ccn_tasks.model.learners.ridge import Ridge
from ccn_tasks.model.nn.mixtures import Family
from ccn_tasks.model.stacks.stacking import CONSTANT, Learners, Stack

DEGREES = (1, 2, 3)  # around a given mean, they show the skew, the spread and the balance of the tails
LEAST_ROWS = 100  # an arm with fewer rows gets no stack, as they could not show its shape
MOST_ROWS = 30_000
SHAPE_LEARNERS: Learners = {
    CONSTANT: Constant(),
    "additive": Additive(spike=0.8, size=0.5),
    "ridge": Ridge(),
    "boosting": Boosting(leaves=3, leaf_weight=15, ridge=50),
}


class _Centred(NamedTuple):
    """A stack and each member's average prediction, which is subtracted as it is biased against held-out rows."""

    stack: Stack
    averages: np.ndarray  # for each fold


@dataclass(frozen=True)
class Shapes:
    """The stacks that predict summaries of the residuals' shape, as (summaries, rows), in each summary's sds."""

    stacks: Sequence[_Centred]
    held_out: np.ndarray

    @classmethod
    def fit(
        cls, rows: Rows, residual: np.ndarray, family: Family, groups: np.ndarray, relevance: Sequence[np.ndarray]
    ) -> "Shapes":
        """Fit a stack to each summary of the standardised `residual` in each of the `groups`, which are row masks.

        `rows.y` is the outcome. A summary that too few rows have is skipped.
        """
        stacks = []
        held_out = []
        for group in groups:
            own = np.flatnonzero(group & (rows.weight > 0))[:MOST_ROWS]
            for among, summary in _summaries(rows.y[own], residual[own], family):
                task = rows[own[among]]
                if len(task) < LEAST_ROWS or summary.std() == 0 or len(np.unique(task.fold)) < rows.folds:
                    continue
                task = task.with_target(summary / summary.std(), task.weight / task.weight.mean())
                stack = Stack.fit(SHAPE_LEARNERS, task, relevance)
                predicted = stack.on(rows.with_target(rows.y)).held_out[0]
                averages = np.bincount(rows.fold, predicted) / np.bincount(rows.fold)
                stacks.append(_Centred(stack, averages))
                held_out.append(predicted - averages[rows.fold])
        return cls(stacks, np.reshape(held_out, (len(stacks), len(rows))))

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Predict (summaries, rows) for features of shape (rows, features), averaged over the folds' members."""
        return np.array(
            [
                np.mean([stack.predict(fold, x)[0] - average for fold, average in enumerate(averages)], 0)
                for stack, averages in self.stacks
            ]
        )


def _summaries(y: np.ndarray, residual: np.ndarray, family: Family) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield a mask of rows and their values for each shape summary: rank polynomials, and point-mass indicators."""
    if family.binary:  # the mean determines the whole distribution
        return
    in_body = ~np.isin(y, family.support.atoms) | (not family.support.body)
    rank = 2 * rankdata(residual[in_body]) / (in_body.sum() + 1) - 1
    for degree in DEGREES:
        yield in_body, eval_legendre(degree, rank)
    for atom in family.own_atoms:
        yield np.ones(len(y), bool), 1.0 * (y == atom)
