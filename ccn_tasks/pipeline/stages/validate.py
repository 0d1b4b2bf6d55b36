"""Validating the raw table."""

from pathlib import Path

from ccn_tasks import storage
from ccn_tasks.data.validation import gates
from ccn_tasks.pipeline.plans import Plan


def validate(plan: Plan, report: Path) -> None:
    """Raise InputError if the raw table fails its suite. The folder `report` gets the Data Docs and any bad rows."""
    storage.make_folder(report, source=plan.table)
    if raw := plan.read_raw():
        gates.validate(raw.cells, raw.suite, raw.spelling, report / "raw", source=plan.table)
