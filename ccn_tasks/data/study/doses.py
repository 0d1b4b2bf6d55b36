"""A continuous treatment (a dose): the range seen in training, its groups, and the doses offered for decisions."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.arrays import A, Ops
from ccn_tasks.data.cells import values
from ccn_tasks.errors import InputError, cell, quote

MOST_LISTED = 12  # with up to this many distinct doses, each is a knot, and only those are offered by default
KNOTS = 17  # the doses at which a model stores its means, if there are more than MOST_LISTED distinct ones
GRID_STEPS = 20  # the default grid has about this many steps, or fewer
LEAST_TRIED = 5  # rows at a dose of the grid, or within a step of it
SLACK = 0.01  # share of the range by which a dose may exceed it, as doses drawn from 0 to 30 never reach either end
GROUPS = (3, 8)  # the least and the greatest number of dose groups to aim for
ROWS_PER_GROUP = 100
LEAST_ROWS = 25  # in a group, unless there are only two
DIGITS = "%.12g"
LEAST_TOP_PERCENTAGE = 5  # doses that reach 5 are not fractions, for that would be 500%


class Percentage(float):
    """A dose that was typed with a percent sign. As in a table's column, 5% is 0.05."""


@dataclass(frozen=True)
class Doses:
    """The doses seen in training: knots for interpolation, groups for the propensity, and a default grid to offer.

    A model stores its means at the `knots`. It interpolates linearly up to the knot at position `smooth`, and by a
    cubic spline from there. The `groups` are typical doses, each of which stands for the doses nearest to it. The
    propensity model treats them as arms.
    """

    knots: tuple[float, ...]
    smooth: int
    groups: tuple[float, ...]
    grid: tuple[float, ...]  # the doses on offer by default
    reference: float | None = None  # if one was named
    density: tuple[float, ...] = ()  # at each knot, relative to its group's typical dose, and capped at 1

    @classmethod
    def of(cls, dose: np.ndarray) -> "Doses":
        """Return the knots, groups and grid chosen from each training row's dose. At least two doses must differ."""
        dose = dose[~are_far(dose)]
        tried, counts = np.unique(dose, return_counts=True)
        if len(tried) <= MOST_LISTED:
            doses = cls(_plain(tried), len(tried), _plain(tried), _plain(tried[counts >= LEAST_TRIED]))
        else:
            zero = [0.0] if tried[0] == 0 and counts[0] >= max(LEAST_ROWS, 3 * counts[1]) else []
            rest = dose[dose > 0] if zero else dose
            # Halfway between even steps and quantiles, so that both dense and sparse ranges get enough knots.
            levels = np.linspace(0, 1, KNOTS)
            knots = (np.quantile(rest, levels) + rest.min() + levels * np.ptp(rest)) / 2
            knots, groups, grid = (_plain([*zero, *each]) for each in (knots, _typical(rest), _round_doses(dose)))
            doses = cls(knots, len(zero), groups, grid)
        doses = doses._without_small_groups(dose)
        doses = replace(doses, density=doses._density(dose))
        return doses if len(doses.grid) > 1 else replace(doses, grid=doses.groups)

    @classmethod
    def from_json(cls, stored: dict) -> "Doses":
        """Return the `Doses` that a manifest stores, in the form that `dataclasses.asdict` gives."""
        knots, groups, grid = (tuple(stored[name]) for name in ("knots", "groups", "grid"))
        return cls(knots, stored["smooth"], groups, grid, stored["reference"], tuple(stored.get("density", ())))

    @property
    def listed(self) -> bool:
        """Return whether training had only a few distinct doses, so that each is a knot."""
        return self.smooth == len(self.knots)

    @property
    def has_mass(self) -> bool:
        """Return whether there is a point mass at dose zero, beside a continuous range of other doses."""
        return self.smooth == 1

    def against(self, reference: Any) -> "Doses":
        """Return a copy with this reference dose, which is added to the grid and becomes its group's typical dose."""
        (dose,) = self.checked([reference])
        groups = list(self.groups)
        groups[self.group(np.array([dose]))[0]] = dose
        return replace(self, groups=tuple(groups), grid=_plain([*self.grid, dose]), reference=dose)

    def checked(self, doses: Any) -> tuple[float, ...]:
        """Return `doses` parsed as by `parse_doses`. Raise InputError if one is outside the range seen in training."""
        low = self.knots[0]
        high = self.knots[-1]
        slack = 0 if self.listed else SLACK * (high - low)
        for dose in (offered := list(map(self._on_own_scale, parse_doses(doses)))):
            if not low - slack <= dose <= high + slack or dose < 0 <= low:
                raise InputError(
                    f"A dose must lie in the range that was tried, {low:g} to {high:g}, but one is {dose}."
                )
        return _plain(offered)

    def _on_own_scale(self, dose: float) -> float:
        """Read a typed 5% as 0.05 if the doses that were tried are fractions, and as 5 if they are percentages."""
        high = self.knots[-1]
        if not isinstance(dose, Percentage) or not dose or high <= 1:
            return float(dose)
        if high < LEAST_TOP_PERCENTAGE:
            raise InputError(
                f"The dose {100 * dose:g}% could be {dose:g} or {100 * dose:g}, since the doses that were tried run "
                f"from {self.knots[0]:g} to {high:g}. Write it on that scale, with no percent sign."
            )
        return 100 * dose

    def nearest(self, dose: np.ndarray, among: Sequence[float]) -> np.ndarray:
        """Return the position in `among` nearest to each dose. A point mass at zero takes no dose above zero."""
        borders = np.add(among[1:], among[:-1]) / 2
        if self.has_mass and among[0] == 0:
            borders[:1] = 0
        return np.searchsorted(borders, dose)

    def group(self, dose: np.ndarray) -> np.ndarray:
        """Return the position of each dose's group, which is the nearest of the typical doses."""
        return self.nearest(dose, self.groups)

    def are_near(self, dose: np.ndarray, other: np.ndarray) -> np.ndarray:
        """Return whether each pair of doses is in one group, or closer than half the smallest gap between groups."""
        close = np.abs(dose - other) < np.diff(self.groups).min() / 2
        if self.has_mass:
            close &= (dose == 0) == (other == 0)
        return close | (self.group(dose) == self.group(other))

    def basis(self, xp: Ops[A], dose: A) -> A:
        """Return (knots, rows) weights that interpolate from the knots to each dose, constant beyond the end knots."""
        along = _progress(xp, self.knots, dose)
        powers = xp.concatenate([along, along * along, along * along * along])
        return xp.affine(self._cubics, powers, np.eye(len(self.knots), 1))

    def blend(self, xp: Ops[A], dose: A) -> A:
        """Return (groups, rows) weights that interpolate linearly from the groups' typical doses to each dose."""
        peaks = np.eye(len(self.groups))
        return xp.affine(np.diff(peaks), _progress(xp, self.groups, dose), peaks[:, :1])

    def commonness(self, xp: Ops[A], dose: A) -> A:
        """Return how common each dose was in training relative to its group (`density`, interpolated), as (1, rows)."""
        return xp.affine(np.diff(self.density)[None], _progress(xp, self.knots, dose), np.array([self.density[:1]]))

    def _density(self, dose: np.ndarray) -> tuple[float, ...]:
        if self.listed:  # a dose too rare to be its own group is measured against the group that it joined
            counts = np.bincount(self.nearest(dose, self.knots))
            typical = counts[np.searchsorted(self.knots, self.groups)]
            return tuple(np.minimum(counts / typical[self.group(np.array(self.knots))], 1.0).tolist())
        ordered = np.sort(dose[dose > 0] if self.has_mass else dose)
        reach = np.median(np.diff(self.groups)) / 2

        def at(points: Sequence[float]) -> np.ndarray:
            low, high = (np.clip(np.add(points, side), ordered[0], ordered[-1]) for side in (-reach, reach))
            return (np.searchsorted(ordered, high, "right") - np.searchsorted(ordered, low)) / (
                high - low + 1e-9 * reach
            )

        density = at(self.knots) / np.maximum(at(self.groups), 1e-300)[self.group(np.array(self.knots))]
        return tuple(np.minimum(density, 1.0).round(6).tolist())

    @cached_property
    def _cubics(self) -> np.ndarray:
        """Return the (knots, 3 * intervals) coefficients of t, t**2 and t**3 in each knot's interpolation weight.

        t is the fraction of an interval that lies below the dose, as `_progress` gives it.
        """
        from scipy.interpolate import CubicSpline

        peaks = np.eye(len(self.knots))
        cubics = np.zeros((3, len(peaks) - 1, len(peaks)))
        cubics[0] = np.diff(peaks, axis=0)
        if curved := self.knots[self.smooth :]:
            spline = CubicSpline(curved, peaks[self.smooth :], bc_type="natural")
            cubics[:, self.smooth :] = [spline.c[3 - power] * np.diff(curved)[:, None] ** power for power in (1, 2, 3)]
        return np.vstack(list(cubics)).T

    def _without_small_groups(self, dose: np.ndarray) -> "Doses":
        groups = list(self.groups)
        while len(groups) > 2:
            sizes = np.bincount(self.nearest(dose, groups), minlength=len(groups))
            if sizes.min() >= LEAST_ROWS:
                break
            del groups[sizes.argmin()]
        return replace(self, groups=tuple(groups))


def are_far(dose: np.ndarray) -> np.ndarray:
    """Return a mask of outlying doses: rare ones, further from the bulk of the doses than that bulk is wide."""
    tried, place, counts = np.unique(dose, return_inverse=True, return_counts=True)
    outer = min(max(LEAST_TRIED - 1, len(dose) // 100), len(dose) // 4)
    low, high = np.sort(dose)[[outer, -1 - outer]]
    is_far = (low < high) & ((tried < 2 * low - high) | (tried > 2 * high - low)) & (counts < LEAST_ROWS)
    return is_far[place]


def read_doses(column: pd.Series, spelling: values.Spelling) -> np.ndarray:
    """Return each row's dose as a float, or NaN. Doses are rounded so that 0.1 + 0.2 is the same dose as 0.3."""
    doses = values.numbers(column, spelling, " to be a dose")
    values.check_size(column, doses)
    distinct, place = np.unique(doses, return_inverse=True)
    return _as_written(distinct)[place]


def _as_written(doses: np.ndarray) -> np.ndarray:
    """Return the doses rounded to remove the error that floating-point arithmetic or float32 storage adds."""
    short = np.char.mod("%.7g", doses).astype(float)
    with np.errstate(over="ignore"):
        was_single = np.isclose(short.astype(np.float32), doses, rtol=1e-11, atol=0) & (doses != doses.round())
    return np.where(was_single, short, np.char.mod(DIGITS, doses).astype(float))


def find_doses(dose: np.ndarray, name: str, reference: Any) -> Doses:
    """Return the `Doses` of these training doses, ignoring NaN. If none differ, raise InputError citing `name`."""
    dose = dose[~np.isnan(dose)]
    if not len(dose) or not np.ptp(dose):
        has = f"only {cell(_plain(dose[:1])[0])}" if len(dose) else "none"
        raise InputError(f"The dose {quote(name)} must vary, but the rows with an outcome have {has}.")
    return Doses.of(dose) if reference is None else Doses.of(dose).against(reference)


def parse_doses(given: Any) -> tuple[float, ...]:
    """Return a sorted tuple of distinct doses, parsed from numbers or from comma-separated text.

    >>> parse_doses("10, 0, 2.5")
    (0, 2.5, 10)
    """
    entries = given.split(",") if isinstance(given, str) else list(given) if np.iterable(given) else [given]
    if not entries:
        raise InputError("The doses must hold at least one number, but there are none.")
    return _plain(map(as_dose, entries))


def as_dose(given: Any) -> float:
    """Parse one dose as a tidy number (5, not 5.0; 0.3, not 0.30000000000000004; "5%" as 0.05), or raise InputError."""
    if isinstance(given, Percentage):
        return given
    if isinstance(given, str) and given.strip().endswith("%"):
        return Percentage(DIGITS % (as_dose(given.strip()[:-1]) / 100))
    try:
        (number,) = _as_written(np.array([float(given)])).tolist()
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"A dose must be a number, but one is {quote(given)}. Write doses as 0,2.5,10.")
    return int(number) if number.is_integer() and abs(number) < 1e15 else number


def _plain(doses: Iterable[float]) -> tuple[float, ...]:
    return tuple(sorted(set(map(as_dose, doses))))


def _progress(xp: Ops[A], ends: Sequence[float], dose: A) -> A:
    """Return the fraction of each interval between `ends` that lies below each row's dose, as (intervals, rows)."""
    return xp.clip((dose[None] - np.array(ends[:-1], float)[:, None]) / np.diff(ends)[:, None], 0.0, 1.0)


def _typical(dose: np.ndarray) -> np.ndarray:
    """Return rounded typical doses, one at the middle of each of several groups with about equally many rows."""
    count = int(np.clip(len(dose) // ROWS_PER_GROUP, *GROUPS))
    levels = (np.arange(count) + 0.5) / count
    middles = np.unique(np.quantile(dose, levels, method="lower"))
    if len(middles) < 2:  # most rows had one dose
        middles = np.union1d(middles, np.quantile(dose[dose != middles[0]], levels, method="lower"))
    step = 10 ** np.floor(np.log10(np.diff(middles).min() / 2))
    return ((middles / step).round() * step).clip(dose.min(), dose.max())


def _round_doses(dose: np.ndarray) -> np.ndarray:
    """Return the default grid: multiples of a round step that are in range and near enough rows' doses.

    If all doses are whole numbers, so is the step.
    """
    tried = np.unique(dose)
    least = np.ptp(np.quantile(tried, [0.01, 0.99])) / GRID_STEPS
    steps = 10 ** np.floor(np.log10(least)) * np.array([1, 2, 2.5, 5, 10])
    if (tried == tried.round()).all():
        steps = np.append(steps[steps == steps.round()], 1.0)
    step = steps[steps >= least].min()
    multiples = np.array(_plain(np.unique((tried / step).round()) * step), float)
    ordered = np.sort(dose)
    near = np.searchsorted(ordered, multiples + step) - np.searchsorted(ordered, multiples - step, "right")
    return multiples[(near >= LEAST_TRIED) & (tried[0] <= multiples) & (multiples <= tried[-1])]
