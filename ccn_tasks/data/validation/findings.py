"""Reporting a table's failed rules: as an error, as notes, and as a file of the offending rows."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ccn_tasks.data.files.writing import write_table
from ccn_tasks.data.validation.rules import OF_TYPE
from ccn_tasks.errors import InputError, cell, listing, private, quote
from ccn_tasks.storage import Location

MOST_REPORTED = 1000  # rows for each rule


class Finding(NamedTuple):
    """A failed rule, with the count and examples of its failing rows, or a `reason` if no single row is at fault."""

    column: str
    rule: str
    blocks: bool
    failures: int = 0
    rows: Sequence[Any] = ()
    cells: Sequence[str] = ()  # what those rows hold
    reason: str = ""

    @property
    def subject(self) -> str:
        """Return the words that begin a message about this failure: 'Column "name"', or "The table"."""
        return f"Column {quote(self.column)}" if self.column else "The table"


def observed(value: Any) -> str:
    """Return the phrase "it has <value>", marked private, for a rule that failed on one value such as a mean."""
    return f"it has {private(str(value)[:300])}"


def missing(column: str, rule: str, blocks: bool) -> Finding:
    """Return the `Finding` for a rule that cannot be checked because the table lacks `column`."""
    return Finding(column, rule, blocks, reason="it is missing")


def shown(cells: pd.Series) -> list[str]:
    """Return the cells as strings for a report, with "" for a missing cell."""
    return ["" if gap else str(value) for value, gap in zip(cells.tolist(), cells.isna(), strict=True)]


def refuse_blocking(findings: Sequence[Finding], report: Path | None = None) -> None:
    """Raise InputError if any finding is of a blocking rule, citing the most urgent and pointing to the `report`."""
    if not (blocking := sorted((finding for finding in findings if finding.blocks), key=_urgency)):
        return
    first = blocking[0]
    requirement = f"meet the rule {first.rule}"
    reason = first.reason
    if first.rows:
        row = first.rows[0] if isinstance(first.rows[0], int) else cell(first.rows[0])
        reason = f"row {row} " + (f"holds {cell(first.cells[0])}" if first.cells[0] else "is empty")
        reason += f" ({first.failures - 1:,} more like it)" if first.failures > 1 else ""
        with suppress(ValueError):
            if first.rule == OF_TYPE and math.isinf(float(first.cells[0])):
                requirement = "be finite"
    others = sorted({finding.column for finding in blocking} - {first.column, ""})
    raise InputError(
        f"{first.subject} must {requirement}, but {reason}."
        + (f" Rules on {listing(others)} fail too." if others else "")
        + (f" See {quote(report)}." if report else "")
    )


def write_offending_rows(findings: Sequence[Finding], report: Path, suite: str, source: Location | None) -> None:
    """Write the failing rows to `<suite>_offending_rows.csv` in `report`. If there are none, remove any old file."""
    path = report / f"{suite}_offending_rows.csv"
    path.unlink(missing_ok=True)
    listed = [
        (row, finding.column, finding.rule, value)
        for finding in sorted(findings, key=_urgency)
        for row, value in zip(finding.rows, finding.cells, strict=True)
    ]
    if listed:
        write_table(pd.DataFrame(listed, columns=["row", "column", "rule", "value"]), path, source)


def _urgency(finding: Finding) -> tuple[bool, bool, bool]:
    """Return a sort key that puts missing columns first, then wrong types, since those make other rules fail."""
    return "exist" not in finding.rule and "columns" not in finding.rule, finding.rule != OF_TYPE, not finding.rows
