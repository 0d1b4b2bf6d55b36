"""Validating tables with Great Expectations, and turning its results into findings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.names import Labels
from ccn_tasks.data.validation import checkpoint
from ccn_tasks.data.validation.checkpoint import RuleGroup
from ccn_tasks.data.validation.findings import Finding, missing, observed, refuse_blocking, shown, write_offending_rows
from ccn_tasks.data.validation.rules import (
    BETWEEN,
    IN_SET,
    OF_TYPE,
    Cells,
    Form,
    Suite,
    SuiteRule,
    numbers_among_text,
    rules,
)
from ccn_tasks.errors import private
from ccn_tasks.storage import Location


def validate(
    table: pd.DataFrame,
    suite: Suite,
    spelling: values.Spelling,
    report: Path | None = None,
    *,
    source: Location | None = None,
) -> list[Finding]:
    """Check a table against a built-in suite. Return non-blocking failures, and raise InputError for a blocking one.

    If `report` is given, the offending rows and the Data Docs are written in that local folder, with no wider
    permissions than `source`.
    """
    cells = Cells(table, spelling)
    (results,) = checkpoint.run([as_the_product_reads(suite["name"], rules(suite), cells)], report, source)
    findings = failures(results, cells)
    if report:
        write_offending_rows(findings, report, suite["name"], source)
    refuse_blocking(findings, report)
    return findings


def as_the_product_reads(name: str, given: Sequence[SuiteRule], cells: Cells) -> RuleGroup:
    """Return a `Check` of built-in or derived rules, on cells parsed as the model parses them.

    Every number becomes a float, and a label matches however it is spelt.
    """
    by_column: dict[str, list[SuiteRule]] = {}
    for rule in given:
        if "column" in rule.kwargs and not cells.lacking(rule):
            by_column.setdefault(rule.kwargs["column"], []).append(rule)
    renamed = cells.table.rename(columns={cells.header.get(column): column for column in by_column})
    checked = {column: _as_read(cells.given(column), its, cells.spelling) for column, its in by_column.items()}
    return RuleGroup(name, given, pd.DataFrame(dict(renamed.items()) | checked, index=renamed.index))


def as_written(
    name: str, given: Sequence[SuiteRule], cells: Cells, header: Sequence[str]
) -> tuple[list[RuleGroup], list[Finding]]:
    """Return `Check`s for a user's rules, one per cell `Form` and row condition, and findings for missing columns."""
    groups: dict[tuple[Form, str], list[SuiteRule]] = {}
    lacking = []
    for rule in given:
        if column := cells.lacking(rule):
            lacking.append(missing(column, rule.kind, rule.blocks))
        else:
            groups.setdefault((rule.form, str(rule.condition)), []).append(rule)
    checks = []
    for number, ((form, _), group) in enumerate(groups.items(), 1):
        subjects = dict.fromkeys(column for rule in group for column in rule.subjects)
        if form is Form.HEADER:
            table = pd.DataFrame(columns=header).rename(columns={cells.header.get(each): each for each in subjects})
        else:
            table = pd.DataFrame({column: cells.read(column, form) for column in subjects}, index=cells.table.index)
            table = table[cells.selected(group[0])]
        checks.append(RuleGroup(f"{name}_{number}", group, table))
    return checks, lacking


def failures(results: Sequence[Any], cells: Cells) -> list[Finding]:
    """Return a `Finding` for each Great Expectations result that failed."""
    return [_finding(result, cells) for result in results if not result.success]


def _finding(result: Any, cells: Cells) -> Finding:
    config = result.expectation_config
    details = result.result or {}
    kwargs = {} if "table_column" in config.type else config.kwargs
    column = kwargs.get("column") or kwargs.get("column_A") or next(iter(kwargs.get("column_list", ())), "")
    blocks = getattr(config.severity, "value", config.severity) == "critical"
    if column and cells.header.get(column) is None:
        return missing(column, config.type, blocks)
    rows = list(details.get("partial_unexpected_index_list") or ()) if column else []
    value = details.get("details", {}).get("mismatched") or details.get("observed_value")
    if value is None:
        value = details.get("partial_unexpected_list") or None
    reason = "it has values that cannot be checked" if value is None else observed(value)
    if absent := details.get("partial_missing_list"):
        reason = f"it lacks {private(str(absent)[:300])}"
    held = shown(cells.given(column).loc[rows]) if rows else []
    return Finding(column, config.type, blocks, details.get("unexpected_count") or 0, rows, held, reason)


def _as_read(column: pd.Series, given: list[SuiteRule], spelling: values.Spelling) -> pd.Series:
    allowed = [value for rule in given if rule.kind == IN_SET for value in rule.kwargs.get("value_set") or ()]
    levels = [value for value in allowed if isinstance(value, str)]
    if len(levels) < len(allowed) or any(rule.kind in (OF_TYPE, BETWEEN) for rule in given):
        is_date = any(rule.covariate == "date" for rule in given) or values.date_share(column) > 0.5
        return (
            pd.Series(values.days(column, spelling), column.index) if is_date else numbers_among_text(column, spelling)
        )
    codes, spelt = values.labels(column)
    known = Labels(levels)
    matched = [text if (at := known.get(text)) is None else levels[at] for text in spelt]
    return pd.Series(np.array([*matched, None], object)[codes], column.index, object)
