"""Rows that belong together, such as a firm's years, and the within transformation that compares only those."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ccn_tasks.data.study import splits
from ccn_tasks.data.study.clusters import along_slopes, arm_families, arm_varies_within, strata_of, within_residuals
from ccn_tasks.model.features.rows import Rows

ROWS_PER_CONTROL = 10  # beyond one row for each unit. With fewer, linear controls would cost much precision


@dataclass(frozen=True)
class Panel:
    """The units that rows belong to, for fixed effects. `units` has one array of unit numbers for each kind of unit.

    `x` holds features whose target encodings are the same in all of a unit's rows. Out-of-fold encodings would differ
    between those rows, in a way that depends on the rows' own arms.
    """

    units: tuple[np.ndarray, ...]
    slopes: Sequence[np.ndarray]  # the features on which each unit of the last kind has a slope of its own
    periods: Sequence[np.ndarray]  # whose fixed effects cancel too, however little the arm varies within them
    x: np.ndarray
    fold: np.ndarray  # folds that keep the smallest units whole, since their demeaned rows mirror each other

    @classmethod
    def of(
        cls,
        units: Sequence[np.ndarray],
        slopes: Sequence[np.ndarray],
        periods: Sequence[np.ndarray],
        rows: Rows,
        x: np.ndarray,
        seed: int,
    ) -> "Panel":
        """Build a panel from each row's unit number, for each kind of unit. Each small unit is kept in one fold."""
        finest = max(units, key=np.max)
        small = np.bincount(finest)[finest] < len(rows) / (10 * rows.folds)
        by_unit = splits.folds(finest.astype(np.uint64), rows.arm, rows.folds, seed)
        return cls(tuple(units), slopes, periods, x, np.where(small, by_unit, rows.fold))

    def __getitem__(self, rows: np.ndarray) -> "Panel":
        units = tuple(each[rows] for each in self.units)
        slopes = [each[rows] for each in self.slopes]
        periods = [each[rows] for each in self.periods]
        return Panel(units, slopes, periods, self.x[rows], self.fold[rows])

    def demeaned(self, values: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Return the values less the weighted means of the periods and of every kind of unit, and less any slopes."""
        return within_residuals([*self.periods, *self.units], values, weight, self.slopes)

    def along_slopes(self, values: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Return the part of the values that the units' own slopes explain, beyond their means."""
        return along_slopes(self.units[-1], values, weight, self.slopes)

    def compares(self, arm: np.ndarray, among: np.ndarray) -> bool:
        """Whether, among the rows in the mask `among`, the arm varies within units for every kind of unit."""
        return all(arm_varies_within(unit[among], arm[among]) for unit in self.units)


def linear_controls(features: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """Return the (features, rows) as controls for a regression within units, or none if they are too many for that.

    The stacks learn from the units' levels too, so their fit within units can be poor. These controls make up for it.
    """
    freedom = len(unit) - len(np.unique(unit))
    return features if ROWS_PER_CONTROL * len(features) <= freedom else features[:0]


def units_of(level: np.ndarray, arm: np.ndarray) -> list[np.ndarray]:
    """Return a list of one array of fixed-effect units made from a covariate's levels, or [] if no arm varies in them.

    Arms that never meet within a level are put in separate units.
    """
    unit = np.unique(level, return_inverse=True)[1]
    if not arm_varies_within(unit, arm):
        return []
    return [strata_of(unit, arm_families(unit, arm), arm)]
