"""Rows that belong together, such as a firm's years, and the within transformation that compares only those."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ccn_tasks.data.study import splits
from ccn_tasks.data.study.clusters import arm_families, arm_varies_within, strata_of, unit_means
from ccn_tasks.model.features.rows import Rows

SWEEPS = 10  # of alternating projections, where there are several kinds of unit


@dataclass(frozen=True)
class Panel:
    """`units` has each row's unit, from zero, for each kind of unit.

    In `x` a unit's target encodings are the same in all its rows. Out of fold they differ, and by the rows' own arms.
    """

    units: tuple[np.ndarray, ...]
    x: np.ndarray
    fold: np.ndarray  # that keeps the smallest units whole, since their demeaned rows mirror each other

    @classmethod
    def of(cls, units: Sequence[np.ndarray], rows: Rows, x: np.ndarray, seed: int) -> "Panel":
        """From each row's unit, for each kind of unit."""
        finest = max(units, key=np.max)
        small = np.bincount(finest)[finest] < len(rows) / (10 * rows.folds)
        by_unit = splits.folds(finest.astype(np.uint64), rows.arm, rows.folds, seed)
        return cls(tuple(units), x, np.where(small, by_unit, rows.fold))

    def demeaned(self, values: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Less each unit's weighted mean."""
        for unit in self.units * (1 if len(self.units) == 1 else SWEEPS):
            values = values - unit_means(unit, values, weight)
        return values

    def compares(self, arm: np.ndarray, among: np.ndarray) -> bool:
        """Whether the arm still varies within every kind of unit among these rows. An arm at one site does not."""
        return all(arm_varies_within(unit[among], arm[among]) for unit in self.units)


def units_of(level: np.ndarray, arm: np.ndarray) -> list[np.ndarray]:
    """A covariate's levels as a kind of unit, if the arm varies within them. Arms that do not meet are kept apart."""
    unit = np.unique(level, return_inverse=True)[1]
    if not arm_varies_within(unit, arm):
        return []
    return [strata_of(unit, arm_families(unit, arm), arm)]
