"""Streaming checks: applying rules batch by batch, with the verdicts of Great Expectations but without running it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.validation.findings import MOST_REPORTED, Finding, missing, refuse_blocking, shown
from ccn_tasks.data.validation.rules import (
    BETWEEN,
    EXISTS,
    IN_SET,
    NOT_NULL,
    OF_TYPE,
    Cells,
    Form,
    Suite,
    SuiteRule,
    rules,
)
from ccn_tasks.errors import quote

_NULL = "expect_column_values_to_be_null"
_UNIQUE = "expect_column_values_to_be_unique"
_GREATER = "expect_column_pair_values_a_to_be_greater_than_b"
_EQUAL = "expect_column_pair_values_to_be_equal"
_ROW_COUNTS = ("expect_table_row_count_to_be_between", "expect_table_row_count_to_equal")
_NO_HASHES = np.empty(0, np.uint64)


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


# Each function returns a mask of the column's non-missing cells that pass.
_TESTS: dict[str, Callable[[pd.Series, dict[str, Any]], Any]] = {
    IN_SET: _in_set,
    "expect_column_values_to_not_be_in_set": lambda column, given: ~column.isin(given.get("value_set") or ()),
    "expect_column_values_to_match_regex": _matches,
    "expect_column_values_to_not_match_regex": lambda column, given: ~_matches(column, given),
    "expect_column_value_lengths_to_be_between": _fits,
    "expect_column_value_lengths_to_equal": _fits,
}


def can_stream(rule: SuiteRule) -> bool:
    """Return whether a rule can be checked batch by batch, without holding its columns in memory."""
    if rule.kind == EXISTS:
        return bool(rule.covariate) or (rule.blocks and rule.kwargs.get("column_index") is None)
    known = (*_TESTS, *_ROW_COUNTS, BETWEEN, NOT_NULL, _NULL, _UNIQUE, _GREATER, _EQUAL)
    return rule.kind in known or bool(rule.covariate)


def count_repeats(hashes: Sequence[np.ndarray]) -> int:
    """Return how many hashes, across all these arrays, are equal to another one. Every occurrence counts."""
    counts = np.unique(np.concatenate([_NO_HASHES, *hashes]), return_counts=True)[1]
    return int(counts[counts > 1].sum())


class StreamingCheck:
    """One rule's running counts over batches. `by_row` is true if a single bad row is enough to fail the rule."""

    def __init__(self, rule: SuiteRule) -> None:
        self.rule = rule
        self.tested = 0
        self.failures = 0
        self.repeats = 0  # duplicates among the hashes that `take_hashes` removed, set by its caller
        self._rows: list[Any] = []
        self._cells: list[str] = []
        self._lacking: str | None = None
        self._unreadable = False  # Great Expectations fails a rule that it cannot apply, whatever `mostly` allows
        self._hashes: list[np.ndarray] = []
        self.by_row = rule.kwargs.get("mostly", 1) == 1 and rule.kind not in (_UNIQUE, *_ROW_COUNTS)

    def add(self, cells: Cells) -> np.ndarray:
        """Add a batch to the counts. Return a mask of its failing rows, which is all false unless `by_row` is true."""
        rule = self.rule
        bad = np.zeros(len(cells.table), bool)
        self._lacking = cells.lacking(rule)
        if self._lacking or rule.kind == EXISTS:
            return bad
        tested = cells.selected(rule)
        columns = [cells.read(name, rule.form) for name in rule.subjects]
        if columns and rule.kind not in (NOT_NULL, _NULL):
            tested = tested & ~self._ignored(columns)
        self.tested += int(tested.sum())
        if not columns or not tested.any():
            return bad
        if not tested.all():
            columns = [column[tested] for column in columns]
        bad[tested] = ~np.asarray(self._passing(*columns), bool)
        if not bad.any():
            return bad
        self.failures += int(bad.sum())
        if len(listed := np.flatnonzero(bad)[: MOST_REPORTED - len(self._rows)]):
            self._rows += cells.table.index[listed].tolist()
            self._cells += shown(cells.given(rule.subjects[0]).iloc[listed])
        return bad & self.by_row

    def merge(self, later: "StreamingCheck") -> None:
        """Add the counts of another check of the same rule, which covered later rows."""
        self.tested += later.tested
        self.failures += later.failures
        self._rows = (self._rows + later._rows)[:MOST_REPORTED]
        self._cells = (self._cells + later._cells)[:MOST_REPORTED]
        self._lacking = self._lacking or later._lacking
        self._unreadable |= later._unreadable
        self._hashes += later._hashes

    def take_hashes(self) -> np.ndarray:
        """Remove and return a uniqueness rule's hashes. The caller must count their duplicates and set `repeats`."""
        hashes = np.concatenate([_NO_HASHES, *self._hashes])
        self._hashes = []
        return hashes

    def finding(self, *, final: bool) -> Finding | None:
        """Return the rule's failure, or None. Unless `final`, report only a failure that later rows cannot undo."""
        rule = self.rule
        failures = self.failures
        if self._lacking:
            return missing(self._lacking, rule.kind, rule.blocks)
        if not (final or self.by_row):
            return None
        if rule.kind in _ROW_COUNTS:
            fine = _within(self.tested, rule.kwargs)
            return None if fine else Finding("", rule.kind, rule.blocks, reason=f"it has {self.tested:,} rows")
        reason = ""
        if rule.kind == _UNIQUE:
            failures = self.repeats + count_repeats(self._hashes)
            reason = f"{failures:,} rows share their value with another"
        if not failures or (
            not self._unreadable and (self.tested - failures) / self.tested >= rule.kwargs.get("mostly", 1)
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
            return values.Positions(rule.kwargs.get("value_set") or ())(column) >= 0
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


class StreamingChecks:
    """The streaming checks of several rules, for a cohort or a part. Other rules are reported as skipped."""

    def __init__(self, given: Iterable[SuiteRule]) -> None:
        self.notes: set[str] = set()  # further messages for the user, added by the code that reads the cohort
        self._checks: list[StreamingCheck] = []
        self._skipped: list[SuiteRule] = []
        for rule in given:
            if can_stream(rule):
                self._checks.append(StreamingCheck(rule))
            else:
                self._skipped.append(rule)

    @classmethod
    def of(cls, suite: Suite | None) -> "StreamingChecks":
        """Return the checks of a suite's rules. With no suite, there are no checks."""
        return cls(rules(suite) if suite else [])

    def that_block_by_row(self) -> "StreamingChecks":
        """Return fresh checks of only the blocking rules that a single bad row is enough to fail."""
        return StreamingChecks(check.rule for check in self._checks if check.rule.blocks and check.by_row)

    @property
    def columns(self) -> list[str]:
        """Return the names of the columns that the checks read."""
        return list(dict.fromkeys(name for check in self._checks for name in check.rule.columns))

    @property
    def of_uniqueness(self) -> list[StreamingCheck]:
        """Return the checks of uniqueness rules, which keep a hash of each value."""
        return [check for check in self._checks if check.rule.kind == _UNIQUE]

    @property
    def failures(self) -> int:
        """Return the number of failing rows so far, summed over all the rules."""
        return sum(check.failures for check in self._checks)

    @property
    def blocked(self) -> bool:
        """Return whether a blocking rule has failed in a way that no later row could undo."""
        return any(check.rule.blocks and check.finding(final=False) for check in self._checks)

    def add(self, cells: Cells) -> np.ndarray:
        """Add a batch to every check, and return a mask of its rows that fail no row-by-row rule."""
        unflagged = np.ones(len(cells.table), bool)
        for check in self._checks:
            unflagged &= ~check.add(cells)
        return unflagged

    def merge(self, later: "StreamingChecks") -> None:
        """Add the counts and notes of other checks of the same rules, which covered later rows."""
        for check, other in zip(self._checks, later._checks, strict=True):
            check.merge(other)
        self.notes |= later.notes

    def findings(self, *, final: bool) -> list[Finding]:
        """Return a `Finding` for each failed rule. Unless `final`, include only those that later rows cannot undo."""
        return [finding for check in self._checks if (finding := check.finding(final=final))]

    def enforce(self, table: pd.DataFrame, spelling: values.Spelling) -> np.ndarray:
        """Add a batch, and return a mask of its unflagged rows. Raise InputError if it fails a blocking rule."""
        unflagged = self.add(Cells(table, spelling))
        refuse_blocking(self.findings(final=False))
        return unflagged

    def finish(self) -> list[str]:
        """Judge the whole-cohort rules after the last batch. Raise InputError if one blocks, or return user notes."""
        findings = [finding for check in self._checks if not check.by_row and (finding := check.finding(final=True))]
        refuse_blocking(findings)
        notes = [f"{finding.subject} fails the rule {finding.rule}, but no row is flagged." for finding in findings]
        for rule in self._skipped:
            on = f" on {quote(rule.subjects[0])}" if rule.subjects else ""
            notes.append(f"The scorer does not check the rule {rule.kind}{on}. The flows do, with Great Expectations.")
        return notes + sorted(self.notes)
