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
    """The units that rows belong to, for fixed effects. `units` has one array of unit numbers for each kind of unit.

    `x` holds features whose target encodings are the same in all of a unit's rows. Out-of-fold encodings would differ
    between those rows, in a way that depends on the rows' own arms.
    """

    units: tuple[np.ndarray, ...]
    x: np.ndarray
    fold: np.ndarray  # folds that keep the smallest units whole, since their demeaned rows mirror each other

    @classmethod
    def of(cls, units: Sequence[np.ndarray], rows: Rows, x: np.ndarray, seed: int) -> "Panel":
        """Build a panel from each row's unit number, for each kind of unit. Each small unit is kept in one fold."""
        finest = max(units, key=np.max)
        small = np.bincount(finest)[finest] < len(rows) / (10 * rows.folds)
        by_unit = splits.folds(finest.astype(np.uint64), rows.arm, rows.folds, seed)
        return cls(tuple(units), x, np.where(small, by_unit, rows.fold))

    def demeaned(self, values: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Return the values less their unit's weighted mean, for every kind of unit (the within transformation)."""
        for unit in self.units * (1 if len(self.units) == 1 else SWEEPS):
            values = values - unit_means(unit, values, weight)
        return values

    def compares(self, arm: np.ndarray, among: np.ndarray) -> bool:
        """Whether, among the rows in the mask `among`, the arm varies within units for every kind of unit."""
        return all(arm_varies_within(unit[among], arm[among]) for unit in self.units)


def units_of(level: np.ndarray, arm: np.ndarray) -> list[np.ndarray]:
    """Return a list of one array of fixed-effect units made from a covariate's levels, or [] if no arm varies in them.

    Arms that never meet within a level are put in separate units.
    """
    unit = np.unique(level, return_inverse=True)[1]
    if not arm_varies_within(unit, arm):
        return []
    return [strata_of(unit, arm_families(unit, arm), arm)]
