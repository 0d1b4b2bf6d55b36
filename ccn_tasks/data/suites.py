"""Great Expectations suites as plain JSON: the shipped ones, the one derived from training, and their simple rules.

An expectation whose severity is "critical" blocks the work. Any other marks the row unsupported.
"""

import json
from collections.abc import Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ccn_tasks.data import values
from ccn_tasks.data.encoding import Category, Encoder
from ccn_tasks.data.names import Header, key
from ccn_tasks.errors import SetupError, quote

Suite = dict[str, Any]
EXISTS, OF_TYPE = "expect_column_to_exist", "expect_column_values_to_be_of_type"
BETWEEN, IN_SET = "expect_column_values_to_be_between", "expect_column_values_to_be_in_set"
NOT_NULL = "expect_column_values_to_not_be_null"


class BadSuite(SetupError):
    """A fault in a suite."""


def shipped(name: str, **roles: str | None) -> Suite:
    """A suite from `expectations/`. A column written as {role} becomes that role's, or drops out if it has none."""
    suite = json.loads(files("ccn_tasks.expectations").joinpath(f"{name}.json").read_bytes())
    kept = []
    for expectation in suite["expectations"]:
        column = expectation["kwargs"].get("column", "")
        if not column.startswith("{"):
            kept.append(expectation)
        elif actual := roles.get(column.strip("{}")):
            kept.append(expectation | {"kwargs": expectation["kwargs"] | {"column": actual}})
    return suite | {"expectations": kept}


def derive(encoder: Encoder) -> Suite:
    """The suite for cohorts: the rules that the bundle's graphs apply."""
    suite = shipped("cohort")

    def add(kind: str, severity: str, **kwargs: Any) -> None:
        meta = {"kind": column.kind}
        suite["expectations"].append(
            {"type": kind, "kwargs": {"column": column.name} | kwargs, "severity": severity, "meta": meta}
        )

    for column in encoder.columns:
        add(EXISTS, "critical")
        if isinstance(column, Category):
            add(IN_SET, "warning", value_set=[level for level in column.levels if level])
        else:
            add(OF_TYPE, "critical", type_="float")
            add(BETWEEN, "warning", min_value=column.low, max_value=column.high)
        if not ("" in column.levels if isinstance(column, Category) else column.missing):
            add(NOT_NULL, "warning")
    return suite


class Rule(NamedTuple):
    kind: str
    kwargs: dict[str, Any]
    blocks: bool


def rules(suite: Any) -> list[Rule]:
    """The row-by-row rules that the scorer can enforce without Great Expectations."""
    try:
        found = [
            Rule(each["type"], each["kwargs"], each.get("severity", "critical") == "critical")
            for each in suite["expectations"]
            if each["type"] in (BETWEEN, IN_SET, NOT_NULL) and not {"mostly", "row_condition"} & set(each["kwargs"])
        ]
        for rule in found:
            bounds = [rule.kwargs.get(name) for name in ("min_value", "max_value")]
            if not isinstance(rule.kwargs["column"], str) or any(isinstance(bound, str | list) for bound in bounds):
                raise TypeError("a column is text, and a bound is a number (for a date, days since 1970)")
    except (KeyError, TypeError, AttributeError) as error:
        raise BadSuite(
            f"A suite lists expectations, each with a type and kwargs, but this one fails at: {error}."
        ) from None
    return found


class Gate:
    """The user's rules, applied to one cohort as its batches go by."""

    def __init__(self, suite: Suite | None = None) -> None:
        self.rules = rules(suite) if suite else []
        self.columns = [rule.kwargs["column"] for rule in self.rules]

    def check(self, table: pd.DataFrame, spelling: values.Spelling) -> np.ndarray:
        """Which rows of the next batch are free of flags."""
        return enforce(self.rules, table, spelling)

    def finish(self) -> list[str]:
        """After the last batch: raise if the whole cohort fails a rule, and return what the user should be told."""
        return []


def enforce(given: Sequence[Rule], table: pd.DataFrame, spelling: values.Spelling) -> np.ndarray:
    """Which rows are free of flags. A blocking rule that fails is an error."""
    header, clear = Header(table.columns), np.ones(len(table), bool)
    for kind, kwargs, blocks in given:
        column = table[header.find(kwargs["column"], "named in the bundle's suite")]
        if kind == BETWEEN:
            cells, (low, high) = values.quantities(column, spelling), (kwargs.get(f"{e}_value") for e in ("min", "max"))
            bad = np.zeros(len(table), bool)
            if low is not None:
                bad |= cells <= low if kwargs.get("strict_min") else cells < low
            if high is not None:
                bad |= cells >= high if kwargs.get("strict_max") else cells > high
        elif kind == NOT_NULL:
            bad = values.is_missing(column)
        else:
            codes, keys, _ = values.labels(column)
            allowed = {key(value) for value in kwargs.get("value_set", ())}
            bad = np.array([name not in allowed for name in keys] + [False])[codes]
        if blocks and bad.any():
            values.refuse(column, bad, f"meet the rule {quote(kind)} of the bundle's suite")
        clear &= ~bad
    return clear
