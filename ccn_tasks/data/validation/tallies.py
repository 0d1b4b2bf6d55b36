"""The rules that can be applied to a table batch by batch, with Great Expectations' verdict but without it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.validation.findings import MOST_REPORTED, Finding, missing, shown
from ccn_tasks.data.validation.rules import BETWEEN, EXISTS, IN_SET, NOT_NULL, OF_TYPE, Cells, Form, Rule

_NULL = "expect_column_values_to_be_null"
_UNIQUE = "expect_column_values_to_be_unique"
_GREATER = "expect_column_pair_values_a_to_be_greater_than_b"
_EQUAL = "expect_column_pair_values_to_be_equal"
_ROW_COUNTS = ("expect_table_row_count_to_be_between", "expect_table_row_count_to_equal")


def _within(numbers: Any, given: dict[str, Any]) -> np.ndarray:
    numbers = np.asarray(numbers)
    fine = np.ones(numbers.shape, bool)
    if (low := given.get("min_value", given.get("value"))) is not None:
        fine &= numbers > low if given.get("strict_min") else numbers >= low
    if (high := given.get("max_value", given.get("value"))) is not None:
        fine &= numbers < high if given.get("strict_max") else numbers <= high
    return fine


def _in_set(column: pd.Series, given: dict[str, Any]) -> Any:
    return column.isin(given["value_set"]) if given.get("value_set") is not None else np.ones(len(column), bool)


def _matches(column: pd.Series, given: dict[str, Any]) -> pd.Series:
    return column.astype("str").str.contains(given.get("regex", ""))


def _fits(column: pd.Series, given: dict[str, Any]) -> np.ndarray:
    return _within(column.astype("str").str.len(), given)


# Each says which of a column's filled cells pass.
_TESTS: dict[str, Callable[[pd.Series, dict[str, Any]], Any]] = {
    IN_SET: _in_set,
    "expect_column_values_to_not_be_in_set": lambda column, given: ~column.isin(given.get("value_set") or ()),
    "expect_column_values_to_match_regex": _matches,
    "expect_column_values_to_not_match_regex": lambda column, given: ~_matches(column, given),
    "expect_column_value_lengths_to_be_between": _fits,
    "expect_column_value_lengths_to_equal": _fits,
}


def can_tally(rule: Rule) -> bool:
    if rule.kind == EXISTS:
        return bool(rule.covariate) or (rule.blocks and rule.kwargs.get("column_index") is None)
    known = (*_TESTS, *_ROW_COUNTS, BETWEEN, NOT_NULL, _NULL, _UNIQUE, _GREATER, _EQUAL)
    return rule.kind in known or bool(rule.covariate)


class Tally:
    """One rule's count of the rows so far."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.judged = 0
        self.failures = 0
        self._rows: list[Any] = []
        self._cells: list[str] = []
        self._lacking: str | None = None
        self._unreadable = False  # Great Expectations fails a rule that it cannot apply, whatever `mostly` allows
        self._hashes: list[np.ndarray] = []
        self.by_row = rule.kwargs.get("mostly", 1) == 1 and rule.kind not in (_UNIQUE, *_ROW_COUNTS)

    def add(self, cells: Cells) -> np.ndarray:
        """Count a batch. Returns the rows that fail the rule whatever the other rows hold."""
        rule = self.rule
        bad = np.zeros(len(cells.table), bool)
        self._lacking = cells.lacking(rule)
        if self._lacking or rule.kind == EXISTS:
            return bad
        judged = cells.selected(rule)
        columns = [cells.read(name, rule.form) for name in rule.subjects]
        if columns and rule.kind not in (NOT_NULL, _NULL):
            judged = judged & ~self._ignored(columns)
        self.judged += int(judged.sum())
        if not columns or not judged.any():
            return bad
        if not judged.all():
            columns = [column[judged] for column in columns]
        bad[judged] = ~np.asarray(self._passing(*columns), bool)
        if not bad.any():
            return bad
        self.failures += int(bad.sum())
        if len(listed := np.flatnonzero(bad)[: MOST_REPORTED - len(self._rows)]):
            self._rows += cells.table.index[listed].tolist()
            self._cells += shown(cells.given(rule.subjects[0]).iloc[listed])
        return bad & self.by_row

    def finding(self, *, final: bool) -> Finding | None:
        """How the rule fails. Before the `final` batch, only a failure that no later row could undo counts."""
        rule = self.rule
        failures = self.failures
        if self._lacking:
            return missing(self._lacking, rule.kind, rule.blocks)
        if not (final or self.by_row):
            return None
        if rule.kind in _ROW_COUNTS:
            fine = _within(self.judged, rule.kwargs)
            return None if fine else Finding("", rule.kind, rule.blocks, reason=f"it has {self.judged:,} rows")
        reason = ""
        if self._hashes:
            repeats = np.unique(np.concatenate(self._hashes), return_counts=True)[1]
            failures = int(repeats[repeats > 1].sum())
            reason = f"{failures:,} rows share their value with another"
        if not failures or (
            not self._unreadable and (self.judged - failures) / self.judged >= rule.kwargs.get("mostly", 1)
        ):
            return None
        return Finding(rule.subjects[0], rule.kind, rule.blocks, failures, self._rows, self._cells, reason)

    def _ignored(self, columns: list[pd.Series]) -> np.ndarray:
        gaps = np.array([column.array.isna() for column in columns])
        choice = self.rule.kwargs.get("ignore_row_if")
        return np.asarray(gaps.any(0) if choice == "either_value_is_missing" else gaps.all(0) & (choice != "neither"))

    def _passing(self, column: pd.Series, other: Any = None) -> Any:
        rule = self.rule
        if rule.kind in (NOT_NULL, _NULL):
            return column.array.isna() == (rule.kind == _NULL)
        if rule.kind == _UNIQUE:
            self._hashes.append(pd.util.hash_array(values.as_text(column).to_numpy(object), categorize=False))
            return np.ones(len(column), bool)
        if rule.kind in (BETWEEN, OF_TYPE):
            return self._numbers_passing(column)
        if rule.kind in (_GREATER, _EQUAL):
            return self._pairs_passing(column, other)
        if rule.covariate and rule.form is Form.TEXT:
            return values.positions(column, rule.kwargs.get("value_set") or ()) >= 0
        return _TESTS[rule.kind](column, rule.kwargs)

    def _numbers_passing(self, column: pd.Series) -> np.ndarray:
        numbers = column.to_numpy()
        stray = np.zeros(len(numbers), bool)
        if numbers.dtype == object:
            stray = np.array([isinstance(value, str) for value in numbers], bool)
            numbers = np.where(stray, np.nan, numbers).astype(float)
            self._unreadable |= bool(stray.any()) and self.rule.kind == BETWEEN
        if self.rule.kind == OF_TYPE:
            return ~stray
        # A covariate's text is reported once, by the rule on its type.
        return np.where(stray, bool(self.rule.covariate), _within(numbers, self.rule.kwargs))

    def _pairs_passing(self, first: pd.Series, second: pd.Series) -> np.ndarray:
        compare = "eq" if self.rule.kind == _EQUAL else "ge" if self.rule.kwargs.get("or_equal") else "gt"
        try:
            return getattr(first, compare)(second).to_numpy(bool, na_value=False)
        except TypeError:
            self._unreadable = True
            return np.zeros(len(first), bool)
