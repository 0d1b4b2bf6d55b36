"""Reading a roll-out: which row each unit has in each period, and when each unit starts the treatment."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.columns import typed
from ccn_tasks.data.cells.names import natural
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.study import leaks, splits
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.errors import InputError, listing, quote

UNKNOWN = -1  # the start of a unit that has no row in the period before it is first seen treated
MOST_COMPARISONS = 50_000  # the limit on the number of distinct start periods times the number of periods
SPARSEST = 50  # the limit on units times periods, as a multiple of the table's rows
_YEAR_FIRST = r"\d{4}\D{1,2}\d{1,2}"  # such as 2024-03 or 2024Q1
_NOT_WITH_TIME = ("dose", "event", "received", "propensity", "count")


class Panel(NamedTuple):
    """A roll-out's rows indexed by unit and period, and each unit's start. Periods count from zero, in time order."""

    row: np.ndarray  # (units, periods): each row's position in the sample, or -1 where there is none
    start: np.ndarray  # each unit's first treated period. It is the number of periods if the unit never starts

    @classmethod
    def of(cls, sample: Sample, spelling: Spelling) -> "Panel":
        """Build the panel, or raise InputError if this is no valid roll-out. `personal` must hold every column."""
        roles = sample.roles
        times = sample.personal[roles.time]
        labels = sample.personal[roles.id or roles.cluster]
        unit = np.unique(splits.label_keys(labels), return_inverse=True)[1]
        period = periods_of(times, spelling)
        if (is_repeat := pd.DataFrame({"unit": unit, "period": period}).duplicated().to_numpy()).any():
            advice = " Name the unit that starts the treatment with --id, or average its rows in each period."
            values.refuse(times, is_repeat, f"hold each period once for each {quote(labels.name)}", advice)
        is_treated = sample.arm != sample.arms.reference
        start = first_treated(unit, period, is_treated)
        if (is_off := ~is_treated & (period > start[unit])).any():
            advice = " For a treatment that goes on and off, use --design within in place of --time."
            values.refuse(sample.personal[roles.treatment], is_off, "stay on once a unit has started it", advice)
        periods = period.max() + 1
        if len(start) * periods > SPARSEST * len(sample) or len(np.unique(start)) * periods > MOST_COMPARISONS:
            raise InputError(
                f"A roll-out needs periods that its units share (a row in at least 1 of {SPARSEST}, on average), and "
                f"at most {MOST_COMPARISONS:,} pairs of a start and a period, but {quote(roles.time)} has {periods:,} "
                "distinct times. Round them to weeks or months."
            )
        row = np.full((len(start), periods), -1)
        row[unit, period] = np.arange(len(sample))
        is_seen_before = (start > 0) & (row[np.arange(len(start)), start - 1] >= 0)
        return cls(row, np.where(is_seen_before | (start == periods), start, UNKNOWN))

    @property
    def periods(self) -> int:
        """Return the number of periods."""
        return self.row.shape[1]

    @property
    def first_rows(self) -> np.ndarray:
        """Return the position in the sample of each unit's earliest row."""
        return self.row[np.arange(len(self.row)), (self.row >= 0).argmax(1)]


def check_roles(sample: Sample) -> None:
    """Raise InputError unless the roll-out names its units, has two arms and a reference, and has no clashing role."""
    roles = sample.roles
    if not roles.unit:
        raise InputError("A roll-out follows units over time. Name the units' column with --cluster or --id.")
    others = [role for role in _NOT_WITH_TIME if getattr(roles, role)] + ["design"] * (roles.design != "auto")
    if others:
        raise InputError(
            f"A roll-out, which --time declares, cannot also have {listing(others)}. Leave out either that or --time."
        )
    if len(sample.arms) > 2:
        raise InputError(
            f"In a roll-out, {quote(roles.treatment)} must say whether the unit has started by that period, such as 0 "
            f"before the start and 1 from then on, but it has {len(sample.arms)} values."
        )
    sample.arms.need_reference("A roll-out")


def check_covariates(sample: Sample, panel: Panel) -> None:
    """Raise InputError if a covariate reveals whether or when a unit starts treatment, such as its start year."""
    is_known = panel.start != UNKNOWN
    units = sample[panel.first_rows[is_known]]
    suspects = units.covariates.drop(columns=list(sample.roles.allow), errors="ignore")
    leaks.check_treatment(suspects, 1 * (panel.start[is_known] < panel.periods), units.key, sample.roles.treatment)
    leaks.check_treatment(suspects, panel.start[is_known], units.key, sample.roles.treatment)


def periods_of(column: pd.Series, spelling: Spelling) -> np.ndarray:
    """Return each row's period number, from zero. Times may be numbers, dates, ordered labels or such as 2024Q1."""
    if (is_empty := values.is_missing(column)).any():
        values.refuse(column, is_empty, "hold the period of every row")
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
        return pd.factorize(column, sort=True)[0]
    if values.is_text(column):
        column = values.as_text(column).str.strip().str.upper()
    times = typed(column, spelling)
    if not isinstance(times.dtype, pd.CategoricalDtype):
        return pd.factorize(times, sort=True)[0]
    if (is_unordered := ~column.str.fullmatch(f"{_YEAR_FIRST}|\\d+").to_numpy()).any():
        values.refuse(column, is_unordered, "hold periods that have an order: numbers, dates, or such as 2024Q1")
    return times.cat.reorder_categories(sorted(times.cat.categories, key=natural)).cat.codes.to_numpy(int)


def first_treated(unit: np.ndarray, period: np.ndarray, is_treated: np.ndarray) -> np.ndarray:
    """Return each unit's first treated period, or the number of periods for a unit that is never treated."""
    start = np.full(unit.max() + 1, period.max() + 1)
    np.minimum.at(start, unit[is_treated], period[is_treated])
    return start


def refuse_undeclared(sample: Sample, spelling: Spelling) -> None:
    """Raise InputError if the table looks like a staggered roll-out, but no time column or design was given.

    Its late starters would otherwise be compared with treated units. A table looks like a roll-out if some column
    orders three or more periods, units start in two or more of them, and no unit stops the treatment.
    """
    roles = sample.roles
    if roles.design != "auto" or sample.units is None or any(getattr(roles, role) for role in _NOT_WITH_TIME):
        return
    has_ids = roles.id and sample.personal[roles.id].duplicated().any()
    keys = splits.label_keys(sample.personal[roles.id], sample.key.copy) if has_ids else sample.key
    unit = np.unique(keys, return_inverse=True)[1]
    rows = np.bincount(unit)
    if rows.max() < 3 or len(sample.arms) > 2 or not np.any(np.bincount(unit, sample.arm) % rows):
        return
    untreated = (0, 1) if sample.arms.reference is None else [sample.arms.reference]
    for name in sample.personal.columns.difference(roles.named, sort=False):
        if not 3 <= sample.personal[name].nunique() <= len(sample) / 2:
            continue
        period = None
        with suppress(InputError):
            period = periods_of(sample.personal[name], spelling)
        if period is not None and any(_is_staggered(unit, period, sample.arm != arm) for arm in untreated):
            raise InputError(
                f"This looks like a roll-out: units start {quote(roles.treatment)} at different values of "
                f"{quote(name)}, and stay on it. To compare each start with the units that have not yet started, name "
                "that column with --time. To assume that the effect is the same in every period after the start, give "
                "--design within (in a study file or in Python: time, design)."
            )


def _is_staggered(unit: np.ndarray, period: np.ndarray, is_treated: np.ndarray) -> bool:
    start = first_treated(unit, period, is_treated)[unit]
    if np.any(~is_treated & (period >= start)):
        return False
    later_starts = np.setdiff1d(start[~is_treated], period.max() + 1)
    return len(later_starts) >= 2 and len(np.unique(unit * (period.max() + 1) + period)) == len(unit)
