"""Gating tables with Great Expectations."""

import logging
import tempfile
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ccn_tasks.data import values
from ccn_tasks.data.names import Header, key
from ccn_tasks.data.suites import BETWEEN, IN_SET, OF_TYPE, BadSuite, Suite
from ccn_tasks.data.writing import write_table
from ccn_tasks.errors import InputError, cell, listing, private, quote
from ccn_tasks.storage import Location, restrict

MOST_REPORTED = 1000  # rows for each rule
_COLUMN_KEYS = ("column", "column_A", "column_B")
_LOCK = threading.Lock()  # Great Expectations keeps its context in a global


class Finding(NamedTuple):
    column: str
    rule: str
    blocks: bool
    failures: int
    rows: list[Any]
    observed: Any
    cells: Sequence[str] = ()  # what those rows hold


def validate(
    table: pd.DataFrame,
    suite: Suite,
    spelling: values.Spelling,
    report: Path | None = None,
    *,
    docs: bool = True,
    source: Location | None = None,
    earlier: Sequence[Finding] = (),
) -> list[Finding]:
    """The flags that the table raises. A blocking rule that fails is an error.

    `report` is a local folder, which gets the offending rows and the Data Docs. For a table in batches, `earlier` is
    what the last call returned, and the flags and the offending rows then cover every batch so far.
    """
    named = [each["kwargs"]["column"] for each in suite["expectations"] if "column" in each["kwargs"]]
    header = Header(table.columns)
    table = table.rename(columns={found: name for name in named if (found := header.get(name))})
    results = _run(
        *_inert(_for_checking(table, suite, spelling), suite), report / "data_docs" if report and docs else None
    )
    if report and docs:
        restrict(report / "data_docs", source)
    originals = {_no_tags(name): name for name in named}
    failed = (_finding(result) for result in results if not result.success)
    findings = sorted((finding._replace(column=originals.get(finding.column, "")) for finding in failed), key=_urgency)
    so_far = _merged([*earlier, *(_with_cells(finding, table) for finding in findings)])
    if report:
        path = report / f"{suite['name']}_offending_rows.csv"
        path.unlink(missing_ok=True)
        listed = [(row, f.column, f.rule, value) for f in so_far for row, value in zip(f.rows, f.cells, strict=True)]
        if listed:
            write_table(pd.DataFrame(listed, columns=["row", "column", "rule", "value"]), path, source)
    if blocking := [finding for finding in findings if finding.blocks]:
        first, others = blocking[0], sorted({finding.column for finding in blocking} - {blocking[0].column, ""})
        message = f"{f'Column {quote(first.column)}' if first.column else 'The table'} fails the rule {first.rule}"
        if first.rows and first.column in table:
            row = first.rows[0]
            message += f" in {first.failures:,} of its rows: row {row} holds {cell(table.at[row, first.column])}"
        elif first.column and first.column not in table:
            message += ": it is missing"
        else:
            message += f": it has {private(str(first.observed)[:300])}"
        also = f" So do {listing(others)}." if others else ""
        raise InputError(f"{message}.{also}" + (f" See {quote(report)}." if report else ""))
    return so_far


def _with_cells(finding: Finding, table: pd.DataFrame) -> Finding:
    rows = finding.rows if finding.column in table else []
    return finding._replace(rows=rows, cells=[str(table.at[row, finding.column]) for row in rows])


def _merged(findings: list[Finding]) -> list[Finding]:
    found: dict[tuple[str, str, bool], Finding] = {}
    for new in findings:
        if old := found.get(name := (new.column, new.rule, new.blocks)):
            rows, cells = [*old.rows, *new.rows][:MOST_REPORTED], [*old.cells, *new.cells][:MOST_REPORTED]
            new = old._replace(failures=old.failures + new.failures, rows=rows, cells=cells)
        found[name] = new
    return list(found.values())


def _urgency(finding: Finding) -> tuple[bool, bool, bool]:
    """A missing column or a wrong type comes before the rules that it makes impossible to check."""
    return "exist" not in finding.rule and "columns" not in finding.rule, finding.rule != OF_TYPE, not finding.rows


def _finding(result: Any) -> Finding:
    config, found = result.expectation_config, result.result or {}
    observed = found.get("details", {}).get("mismatched") or found.get(
        "observed_value", "values that cannot be checked"
    )
    rows = list(found.get("partial_unexpected_index_list") or ())
    blocks = getattr(config.severity, "value", config.severity) == "critical"
    return Finding(
        config.kwargs.get("column", ""), config.type, blocks, found.get("unexpected_count") or 0, rows, observed
    )


def _for_checking(table: pd.DataFrame, suite: Suite, spelling: values.Spelling) -> pd.DataFrame:
    """Cells read as the product reads them. One that fails to be a number stays text, for the suite to find."""
    checked: dict[str, Any] = {}
    numeric, dates, levels = set(), set(), dict[str, dict[str, str]]()
    for each in suite["expectations"]:
        name, allowed = each["kwargs"].get("column"), each["kwargs"].get("value_set") or ()
        if each["type"] == IN_SET and all(isinstance(value, str) for value in allowed):
            levels |= {name: levels.get(name, {}) | {key(value): value for value in allowed}}
        elif each["type"] in (OF_TYPE, BETWEEN, IN_SET):
            numeric.add(name)
        if each.get("meta", {}).get("kind") == "date":
            dates.add(name)
    named = {name for each in suite["expectations"] for k, name in each["kwargs"].items() if k in _COLUMN_KEYS}
    for name in set(table) & named:
        column = table[name]
        if name in dates or (name in numeric and values.date_share(column) > 0.5):
            checked[name] = values.days(column, spelling)
        elif name in numeric:
            numbers, text = values.try_numbers(column, spelling)
            text = text | np.isinf(numbers)
            checked[name] = (
                np.where(text, column.astype("str").to_numpy(object), numbers.astype(object)) if text.any() else numbers
            )
        else:
            codes, keys, spelt = values.labels(column)
            known = [levels.get(name, {}).get(k, text) for k, text in zip(keys, spelt, strict=True)]
            checked[name] = pd.Series(np.array([*known, None], object)[codes], table.index, object)
    return pd.DataFrame(dict(table.items()) | checked, index=table.index)


def _inert(table: pd.DataFrame, suite: Suite) -> tuple[pd.DataFrame, Suite]:
    """Data Docs write names and values into their pages unescaped, so both go in with a look-alike for "<"."""
    columns = {
        _no_tags(name): column.map(_no_tags).astype(object) if column.dtype == object else column
        for name, column in table.items()
    }
    expectations = [
        each
        | {"kwargs": {name: value if "regex" in name else _no_tags(value) for name, value in each["kwargs"].items()}}
        for each in suite["expectations"]
    ]
    return pd.DataFrame(columns, index=table.index), suite | {"expectations": expectations}


def _no_tags(value: Any) -> Any:
    if isinstance(value, list):
        return [_no_tags(each) for each in value]
    return value.replace("<", "\uff1c") if isinstance(value, str) else value


def _run(table: pd.DataFrame, suite: Suite, docs: Path | None) -> list[Any]:
    with _LOCK, warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as scratch:
        import great_expectations as gx
        from great_expectations.data_context.types import base
        from great_expectations.expectations.expectation_configuration import ExpectationConfiguration

        logging.getLogger("great_expectations").setLevel(logging.CRITICAL)
        backend = {
            "class_name": "TupleFilesystemStoreBackend",
            "base_directory": str(docs.absolute() if docs else scratch),
        }
        site: Any = {"class_name": "SiteBuilder", "show_how_to_buttons": False, "store_backend": backend}
        context = gx.get_context(
            base.DataContextConfig(
                store_backend_defaults=base.InMemoryStoreBackendDefaults(init_temp_docs_sites=False),
                data_docs_sites={"local": site},
                analytics_enabled=False,
                progress_bars=base.ProgressBarsConfig(globally=False),
            ),
            mode="ephemeral",
        )
        try:
            # Given plain dictionaries, a suite passes over the ones that it cannot read.
            parsed = [ExpectationConfiguration(**each).to_domain_obj() for each in suite["expectations"]]
            rules = context.suites.add(gx.ExpectationSuite(suite["name"], parsed))
        except Exception as error:  # Great Expectations raises many kinds for a malformed expectation
            raise BadSuite(f"The suite {quote(suite['name'])} is not valid: {error}") from None
        batch = (
            context.data_sources.add_pandas("table")
            .add_dataframe_asset("rows")
            .add_batch_definition_whole_dataframe("all")
        )
        check = context.validation_definitions.add(gx.ValidationDefinition(name=suite["name"], data=batch, suite=rules))
        detail = {"result_format": "SUMMARY", "partial_unexpected_count": MOST_REPORTED}
        results = check.run(batch_parameters={"dataframe": table}, result_format=detail).results
        if docs:
            context.build_data_docs()
            _keep_local(docs)
    return list(results)


def _keep_local(docs: Path) -> None:
    """Data Docs load scripts, styles and a logo from other hosts. A content policy stops those requests."""
    policy = (
        "default-src 'none'; style-src 'self' file: 'unsafe-inline'; img-src 'self' file: data:; form-action 'none'"
    )
    tag = f'<head><meta http-equiv="Content-Security-Policy" content="{policy}">'
    for page in docs.rglob("*.html"):
        if tag not in (text := page.read_text("utf-8")):
            page.write_text(text.replace("<head>", tag, 1), "utf-8")
