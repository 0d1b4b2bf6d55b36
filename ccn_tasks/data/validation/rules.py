"""Parsing a suite's expectations into rules, and typing a table's columns as each rule needs them."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.names import Header
from ccn_tasks.data.validation.arguments import check_arguments
from ccn_tasks.data.validation.conditions import Condition
from ccn_tasks.errors import InputError, SetupError

Suite = dict[str, Any]
EXISTS = "expect_column_to_exist"
OF_TYPE = "expect_column_values_to_be_of_type"
BETWEEN = "expect_column_values_to_be_between"
IN_SET = "expect_column_values_to_be_in_set"
NOT_NULL = "expect_column_values_to_not_be_null"
_ORDERED = re.compile(r"expect_column_(values|min|max|mean|median)_to_be_between")
_TEXTUAL = re.compile(r"regex|like_pattern|lengths|strftime|parseable|json|be_null|be_unique")
_BOUNDS = ("min_value", "max_value")
# Bundles of release 0.1.0 open their suite with this rule, which no user wrote and an empty cohort fails.
_RETIRED = {"type": "expect_table_row_count_to_be_between", "kwargs": {"min_value": 1}, "severity": "critical"}


class BadSuite(SetupError):
    """The error for a malformed suite of expectations."""


class Form(Enum):
    """How a rule needs its cells to be typed."""

    HEADER = auto()  # no cells at all
    TEXT = auto()  # as the file has them
    ORDERED = auto()  # numbers, with dates as days. A cell that is neither stays text
    TYPED = auto()  # numbers or booleans if all the cells are, and otherwise text, with dates as in ISO 8601
    DAYS = auto()
    NUMBERS = auto()


@dataclass(frozen=True)
class SuiteRule:
    """One expectation of a suite, parsed and checked.

    `covariate` is "number", "date" or "category" if the rule was derived from training, and so reads cells as the model
    does. It is None for any other rule.
    """

    stored: dict[str, Any]
    kind: str
    kwargs: dict[str, Any]  # without the row condition, and with dates as days
    blocks: bool
    condition: Condition | None
    covariate: str | None

    @cached_property
    def subjects(self) -> list[str]:
        """Return the columns that the rule tests, without those that only its row condition reads."""
        single = [self.kwargs[name] for name in ("column", "column_A", "column_B") if name in self.kwargs]
        return [] if "table_column" in self.kind else [*single, *self.kwargs.get("column_list", ())]

    @cached_property
    def columns(self) -> list[str]:
        """Return all the columns that the rule or its row condition reads."""
        return [*self.subjects, *(self.condition.columns if self.condition else ())]

    @cached_property
    def form(self) -> Form:
        """Return the `Form` in which the rule needs its cells, such as text or numbers."""
        if self.kind == EXISTS or "table_column" in self.kind:
            return Form.HEADER
        if self.covariate:
            return {"date": Form.DAYS, "category": Form.TEXT}.get(self.covariate, Form.NUMBERS)
        if _ORDERED.fullmatch(self.kind):
            return Form.ORDERED
        allowed = self.kwargs.get("value_set")
        is_text = _TEXTUAL.search(self.kind) or (allowed and all(isinstance(value, str) for value in allowed))
        return Form.TEXT if is_text else Form.TYPED


def rules(suite: Any) -> list[SuiteRule]:
    """Return a suite's expectations as parsed rules. Raise `BadSuite` if any is malformed."""
    try:
        return [_rule(each) for at, each in enumerate(suite["expectations"]) if at or each != _RETIRED]
    except (KeyError, TypeError, AttributeError, ValueError, SyntaxError, RecursionError, re.error) as error:
        why = str(error) if str(error).endswith("?") else f"{error}."
        raise BadSuite(
            f"A suite lists expectations, each with a type and kwargs, but this one has a fault: {why}"
        ) from None


def _rule(stored: dict[str, Any]) -> SuiteRule:
    kind = stored["type"]
    kwargs = dict(stored["kwargs"])
    given = kwargs.pop("row_condition", None)
    kwargs.pop("condition_parser", None)
    check_arguments(stored, kwargs)
    for name in _BOUNDS:
        if isinstance(kwargs.get(name), str) and _ORDERED.fullmatch(kind):
            kwargs[name] = _bound(kwargs[name])
        if not isinstance(kwargs.get(name) or 0, int | float):
            raise TypeError(f"{name} must be a number or a date")
    if not isinstance(mostly := kwargs.get("mostly", 1), int | float) or not 0 <= mostly <= 1:
        raise ValueError("mostly must be from 0 to 1")
    if not isinstance(kwargs.get("value_set") or [], list):
        raise TypeError("value_set must be a list")
    if (severity := kwargs.get("severity", stored.get("severity", "critical"))) not in ("critical", "warning", "info"):
        raise ValueError("severity must be critical, warning or info")
    re.compile(kwargs.get("regex", ""))
    derived = kind in (EXISTS, OF_TYPE, BETWEEN, IN_SET, NOT_NULL) and (stored.get("meta") or {}).get("kind")
    covariate = derived if derived in ("number", "date", "category") else None
    rule = SuiteRule(stored, kind, kwargs, severity == "critical", Condition(given) if given else None, covariate)
    if not all(isinstance(name, str) for name in rule.columns) or (
        "_column" in kind and not rule.subjects and rule.form != Form.HEADER
    ):
        raise TypeError(f"{kind} must name its column")
    return rule


def _bound(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return (pd.to_datetime(text, format="ISO8601", utc=True) - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)


class Cells:
    """A table whose columns are converted on demand to each rule's `Form`, and cached. Missing cells are NaN."""

    def __init__(self, table: pd.DataFrame, spelling: values.Spelling) -> None:
        self.table = table
        self.spelling = spelling
        self.header = Header(table.columns)
        self._read: dict[tuple[str, Form], pd.Series] = {}

    def lacking(self, rule: SuiteRule) -> str | None:
        """Return the name of a column that the rule reads and the table lacks, or None."""
        return next((name for name in rule.columns if self.header.get(name) is None), None)

    def given(self, name: str) -> pd.Series:
        """Return a column unparsed, as it was read from the file. Raise InputError if it is missing."""
        return self.table[self.header.find(name, "named in the bundle's suite")]

    def read(self, name: str, form: Form) -> pd.Series:
        """Return a column converted to this `Form`. The result is cached."""
        if (name, form) not in self._read:
            self._read[name, form] = _in_form(self.given(name), form, self.spelling)
        return self._read[name, form]

    def selected(self, rule: SuiteRule) -> np.ndarray:
        """Return a mask of the rows that meet the rule's row condition, or of all rows if it has none."""
        if rule.condition is None or not len(self.table):
            return np.ones(len(self.table), bool)
        try:
            return rule.condition.holds({name: self.read(name, Form.TYPED) for name in rule.condition.columns})
        except (TypeError, AttributeError, ValueError):
            raise InputError(
                f"The condition {rule.condition} of the rule {rule.kind} must suit its columns, but it treats a "
                "text column as numbers, or a numeric column as text."
            ) from None


def _in_form(column: pd.Series, form: Form, spelling: values.Spelling) -> pd.Series:
    if form is Form.DAYS or (form is Form.ORDERED and values.date_share(column) > 0.5):
        return pd.Series(values.days(column, spelling), column.index)
    if form in (Form.NUMBERS, Form.ORDERED):
        return numbers_among_text(column, spelling)
    if not values.is_text(column):
        return column
    keep_na = values.holds_na(column) and values.na_is_label(column, spelling)
    text = values.as_text(column).mask(values.is_missing(column, keep_na=keep_na))
    return text if form is Form.TEXT else _typed(text, column, spelling)


def numbers_among_text(column: pd.Series, spelling: values.Spelling) -> pd.Series:
    """Return the column as floats, leaving any unreadable or infinite cell as text so that a rule can report it."""
    numbers, stray = values.try_numbers(column, spelling)
    if (stray := stray | np.isinf(numbers)).any():
        numbers = np.where(stray, values.as_text(column).to_numpy(object), numbers.astype(object))
    return pd.Series(numbers, column.index, numbers.dtype)


def _typed(text: pd.Series, column: pd.Series, spelling: values.Spelling) -> pd.Series:
    """Return text with the type that `pandas.read_csv` would infer, however the file spells numbers and dates."""
    words = set(text.dropna().str.strip().str.lower().unique())
    if words and words <= {"true", "false"}:
        return text.str.strip().str.lower().map({"true": True, "false": False})
    if values.date_share(column) == 1:
        stamps = pd.Series(pd.to_datetime(np.round(values.days(column, spelling) * 86_400), unit="s"), column.index)
        return stamps.astype("str")
    numbers, stray = values.try_numbers(column, spelling)
    if stray.any() or words & set(values.BOOLEANS) or text.str.contains(":").any():  # a time of day stays text
        return text
    try:
        return pd.Series(np.asarray(pa.array(text).cast(pa.int64())), column.index)
    except pa.ArrowInvalid:
        return pd.Series(numbers, column.index)
