"""Great Expectations suites as plain JSON: the shipped ones, the one derived from training, and the scorer's gate.

An expectation whose severity is "critical" blocks the work. Any other marks the row unsupported.
"""

import json
from importlib.resources import files
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.study.encoding import Category, Encoder
from ccn_tasks.data.validation.findings import refuse_blocking
from ccn_tasks.data.validation.rules import BETWEEN, EXISTS, IN_SET, NOT_NULL, OF_TYPE, Cells, Suite, rules
from ccn_tasks.data.validation.tallies import Tally, can_tally
from ccn_tasks.errors import quote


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
    suite: Suite = {"name": "cohort", "expectations": []}

    def add(kind: str, severity: str, **kwargs: Any) -> None:
        meta = {"kind": column.kind}
        suite["expectations"].append(
            {"type": kind, "kwargs": {"column": column.name} | kwargs, "severity": severity, "meta": meta}
        )

    for column in encoder.columns:
        add(EXISTS, "critical")
        if isinstance(column, Category):
            if not column.open_ended:
                add(IN_SET, "warning", value_set=[level for level in column.levels if level])
        else:
            add(OF_TYPE, "critical", type_="float")
            add(BETWEEN, "warning", min_value=column.low, max_value=column.high)
        if not ("" in column.levels if isinstance(column, Category) else column.missing):
            add(NOT_NULL, "warning")
    return suite


class Gate:
    """The user's rules, applied to one cohort as its batches go by."""

    def __init__(self, suite: Suite | None = None) -> None:
        given = rules(suite) if suite else []
        self._tallies = [Tally(rule) for rule in given if can_tally(rule)]
        self._skipped = [rule for rule in given if not can_tally(rule)]
        self.columns = list(dict.fromkeys(name for tally in self._tallies for name in tally.rule.columns))

    def check(self, table: pd.DataFrame, spelling: values.Spelling) -> np.ndarray:
        """Which rows of the next batch are free of flags."""
        cells, clear = Cells(table, spelling), np.ones(len(table), bool)
        for tally in self._tallies:
            clear &= ~tally.add(cells)
        refuse_blocking([found for tally in self._tallies if (found := tally.finding(final=False))])
        return clear

    def finish(self) -> list[str]:
        """After the last batch: raise if the whole cohort fails a rule, and return what the user should be told."""
        findings = [found for tally in self._tallies if not tally.by_row and (found := tally.finding(final=True))]
        refuse_blocking(findings)
        notes = [f"{found.subject} fails the rule {found.rule}, which marks no row." for found in findings]
        for rule in self._skipped:
            on = f" on {quote(rule.subjects[0])}" if rule.subjects else ""
            notes.append(f"The scorer does not check the rule {rule.kind}{on}. The flows do, with Great Expectations.")
        return notes
