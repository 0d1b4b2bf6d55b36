"""Out-of-fold target encoding of the outcome and the treatment, with empirical-Bayes shrinkage.

It serves a category, or a column of whole-number codes, and lets small learners use thousands of levels. A training row
is encoded from the other folds only, so its own outcome and arm never come back to it as features.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ccn_tasks.arrays import NUMPY, A, InferenceOps
from ccn_tasks.model.features.rows import Rows

LEAST_LEVELS = 8
LEAST_ROWS = 3  # that a number needs to count as a code
MOST_CODES = 10_000
SIGNIFICANT = 3.5  # standard errors by which an encoding must predict held-out rows
ROUGH = 0.6  # the share of the variance between codes that must lie between neighbours, or the column is an amount
RIDGE_ROWS = 20_000
RIDGE_FEATURES = 200


@dataclass(frozen=True)
class TargetEncoding:
    """The target encodings of one column. `table` is (encodings, levels + 1), with zeros last for an unknown level."""

    column: str
    codes: np.ndarray | None  # the numbers that stand for levels, or None for a category
    table: np.ndarray
    confounds: bool  # whether both the arm and the outcome go with the level

    def levels(self, xp: InferenceOps[A], cells: Mapping[str, A]) -> A:
        """Return the index of each row's level in this column, or -1 for an unknown level."""
        given = cells[self.column]
        return given if self.codes is None else xp.lookup(given, self.codes)

    def __call__(self, xp: InferenceOps[A], cells: Mapping[str, A]) -> A:
        return xp.gather(self.table, self.levels(xp, cells))


def learn_encodings(
    rows: Rows, outcome: np.ndarray | None, cells: Mapping[str, np.ndarray], numbers: int
) -> tuple[tuple[TargetEncoding, ...], np.ndarray]:
    """Return encodings of the columns whose levels predict the arm or outcome, and their out-of-fold values.

    The values are (encodings, rows). In `cells` a category is whole numbers from -1, and any other column is floats.
    The first `numbers` features are the numeric ones, whose linear trends are removed before encoding.
    """
    candidates = {name: levels for name, column in cells.items() if (levels := _levels(column)) is not None}
    learned = []
    encoded = [np.empty((0, len(rows)))]
    trends = np.hstack([np.ones((len(rows), 1), np.float32), rows.x[:, : min(numbers, RIDGE_FEATURES)]])
    targets = [_residual(given, trends, rows) for given in rows.indicators[int(rows.arms == 2) :] if candidates]
    if candidates and outcome is not None:
        targets.append(_residual(outcome, np.hstack([trends, rows.indicators.T]), rows))
    for name, (codes, level) in candidates.items():
        every = [_LevelMeans(rows, level, target) for target in targets]
        kept = [means for means in every if means.predicts() and (codes is None or means.is_rough())]
        if kept:
            confounds = outcome is not None and len(kept) > 1 and kept[-1] is every[-1]
            learned.append(TargetEncoding(name, codes, np.stack([means.table for means in kept]), confounds))
            encoded.append(np.stack([means.held_out for means in kept]))
    return tuple(learned), np.vstack(encoded)


def _levels(column: np.ndarray) -> tuple[np.ndarray | None, np.ndarray] | None:
    """Return a column's codes (None for a category) and each row's level, or None if too few levels recur."""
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


def _residual(target: np.ndarray, inputs: np.ndarray, rows: Rows) -> np.ndarray:
    """Return the centred residuals of a ridge regression of `target` on `inputs`, whose first column is constant."""
    few = inputs[:RIDGE_ROWS].astype(np.float64)
    gram = few.T @ few + np.diag([1e-3] + [1.0 + len(few.T)] * (len(few.T) - 1))
    residual = target - inputs @ np.linalg.solve(gram, few.T @ target[:RIDGE_ROWS]).astype(np.float32)
    return residual - np.average(residual, weights=rows.weight)


class _LevelMeans:
    """Each level's mean of a target, shrunk towards zero as a random effect is."""

    def __init__(self, rows: Rows, level: np.ndarray, target: np.ndarray) -> None:
        self.target = target
        self.weight = rows.weight / rows.weight.mean()
        size = level.max() + 2
        known = self.weight * (level >= 0)
        cell = rows.fold * size + level % size
        sums, counts = (
            np.bincount(cell, values, rows.folds * size).reshape(rows.folds, size) for values in (known * target, known)
        )
        self.counts = counts.sum(0)
        self.means = sums.sum(0) / np.maximum(self.counts, 1e-9)
        levels = np.count_nonzero(self.counts)
        between = self.counts @ self.means**2
        self.noise = float(max(known @ target**2 - between, 1e-9)) / max(int(np.count_nonzero(known) - levels), 1)
        self.variance = max(between - levels * self.noise, 1e-9) / known.sum()
        pull = max(self.noise / self.variance, 0.1)
        held_out = ((sums.sum(0) - sums) / (self.counts - counts + pull)).ravel()[cell]
        spread = held_out.std() + 1e-12
        self.held_out = held_out / spread
        self.table = sums.sum(0) / (self.counts + pull) / spread

    def predicts(self) -> bool:
        products = self.weight * self.held_out * self.target
        # Each pair of rows in a level is counted from both sides.
        return bool(products.sum() > SIGNIFICANT * np.sqrt(2 * products @ products) and self.held_out.std() > 0.5)

    def is_rough(self) -> bool:
        means = self.means[self.counts > 0]
        counts = self.counts[self.counts > 0]
        precision = 1 / (1 / counts[1:] + 1 / counts[:-1])
        jumps = (precision @ np.diff(means) ** 2 - len(precision) * self.noise) / precision.sum()
        return bool(jumps / 2 > ROUGH * self.variance)
