"""Scores for the levels of a category, or of a column of whole-number codes: how each one's outcomes and arms lean.

They let a small network use thousands of levels. A training row gets scores from the other folds only, so its own
outcome and arm never come back to it as features.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ccn_tasks.arrays import NUMPY, A, InferenceOps
from ccn_tasks.regression.rows import Rows

LEAST_LEVELS, LEAST_ROWS, MOST_CODES = 8, 3, 10_000
SIGNIFICANT = 3.5  # standard errors by which a score must predict held-out rows
ROUGH = 0.6  # of the variance between codes: what neighbouring codes must not share, or the number is an amount
RIDGE_ROWS, RIDGE_FEATURES = 20_000, 200


@dataclass(frozen=True)
class Levels:
    """`table` is (scores, levels + 1), with zeros last for an unknown level."""

    column: str
    codes: np.ndarray | None  # the numbers that stand for levels, or None for a category
    table: np.ndarray

    def __call__(self, xp: InferenceOps[A], cells: Mapping[str, A]) -> A:
        given = cells[self.column]
        return xp.gather(self.table, given if self.codes is None else xp.lookup(given, self.codes))


def learn_levels(
    rows: Rows, outcome: np.ndarray | None, cells: Mapping[str, np.ndarray], numbers: int
) -> tuple[tuple[Levels, ...], np.ndarray]:
    """The columns whose levels matter, and their scores for these rows, as (scores, rows).

    In `cells` a category is whole numbers from -1, and any other column is floats. The first `numbers` features are
    the numeric ones, whose straight trends the scores leave alone.
    """
    candidates = {name: found for name, column in cells.items() if (found := _index(column)) is not None}
    learned, scores = [], [np.empty((0, len(rows)))]
    targets = _residuals(rows, outcome, numbers) if candidates else []
    for name, (codes, index) in candidates.items():
        every = [_Score(rows, index, target) for target in targets]
        if kept := [score for score in every if score.matters() and (codes is None or score.is_rough())]:
            learned.append(Levels(name, codes, np.stack([score.table for score in kept])))
            scores.append(np.stack([score.held_out for score in kept]))
    return tuple(learned), np.vstack(scores)


def _index(column: np.ndarray) -> tuple[np.ndarray | None, np.ndarray] | None:
    """The codes and each row's level, if the column has enough levels that recur."""
    if column.dtype.kind != "f":
        return (None, column) if column.max() + 1 >= LEAST_LEVELS else None
    filled = column[~np.isnan(column)]
    if (filled != filled.round()).any() or (np.abs(filled) >= 2.0**53).any():
        return None
    values, counts = np.unique(filled, return_counts=True)
    codes = values[counts >= LEAST_ROWS]
    if not LEAST_LEVELS <= len(codes) <= MOST_CODES or counts[counts >= LEAST_ROWS].sum() < len(filled) / 2:
        return None
    return codes, NUMPY.lookup(column, codes)


def _residuals(rows: Rows, outcome: np.ndarray | None, numbers: int) -> list[np.ndarray]:
    """The arms' indicators and the outcome, less what a ridge regression on the numbers explains."""

    def left(target: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        few = inputs[:RIDGE_ROWS].astype(np.float64)
        gram = few.T @ few + np.diag([1e-3] + [1.0 + len(few.T)] * (len(few.T) - 1))
        residual = target - inputs @ np.linalg.solve(gram, few.T @ target[:RIDGE_ROWS]).astype(np.float32)
        return residual - np.average(residual, weights=rows.weight)

    trends = np.hstack([np.ones((len(rows), 1), np.float32), rows.x[:, : min(numbers, RIDGE_FEATURES)]])
    found = [left(given, trends) for given in rows.indicators[int(rows.arms == 2) :]]
    return found if outcome is None else [*found, left(outcome, np.hstack([trends, rows.indicators.T]))]


class _Score:
    """Each level's mean of a target, shrunk towards zero as a random effect is."""

    def __init__(self, rows: Rows, index: np.ndarray, target: np.ndarray) -> None:
        self.target, self.weight = target, rows.weight / rows.weight.mean()
        size, known = index.max() + 2, self.weight * (index >= 0)
        cell = rows.fold * size + index % size
        sums, counts = (
            np.bincount(cell, values, rows.folds * size).reshape(rows.folds, size) for values in (known * target, known)
        )
        self.counts = counts.sum(0)
        self.means = sums.sum(0) / np.maximum(self.counts, 1e-9)
        levels, between = np.count_nonzero(self.counts), self.counts @ self.means**2
        self.noise = float(max(known @ target**2 - between, 1e-9)) / max(int(np.count_nonzero(known) - levels), 1)
        self.variance = max(between - levels * self.noise, 1e-9) / known.sum()
        pull = max(self.noise / self.variance, 0.1)
        held_out = ((sums.sum(0) - sums) / (self.counts - counts + pull)).ravel()[cell]
        spread = held_out.std() + 1e-12
        self.held_out, self.table = held_out / spread, sums.sum(0) / (self.counts + pull) / spread

    def matters(self) -> bool:
        products = self.weight * self.held_out * self.target
        # Each pair of rows in a level is counted from both sides.
        return bool(products.sum() > SIGNIFICANT * np.sqrt(2 * products @ products) and self.held_out.std() > 0.5)

    def is_rough(self) -> bool:
        means, counts = self.means[self.counts > 0], self.counts[self.counts > 0]
        precision = 1 / (1 / counts[1:] + 1 / counts[:-1])
        jumps = (precision @ np.diff(means) ** 2 - len(precision) * self.noise) / precision.sum()
        return bool(jumps / 2 > ROUGH * self.variance)
