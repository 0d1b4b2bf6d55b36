"""Preparing the rows that training reads."""

from pathlib import Path

from ccn_tasks import storage
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.validation import gates, suites
from ccn_tasks.data.validation.rules import NOT_NULL, Suite
from ccn_tasks.pipeline.plans import Plan
from ccn_tasks.pipeline.prepared import Prepared, PreparedStudy


def prepare(plan: Plan, folder: Path, report: Path) -> Prepared:
    """Write a study's typed rows or a benchmark's draws to `folder`, and validate them, with results in `report`."""
    storage.make_folder(folder, source=plan.table)
    data = plan.write_prepared(folder)
    storage.restrict(folder, plan.table)
    gates.validate(data.table, _suite(data), Spelling(), report / "prepared", source=plan.table)
    return data


def _suite(data: Prepared) -> Suite:
    """Return the suite for the prepared table. With several outcomes, it allows the first outcome to be missing."""
    suite = suites.shipped(data.suite)
    waived = [(NOT_NULL, "y")] if isinstance(data, PreparedStudy) and data.sample.further is not None else []
    kept = [rule for rule in suite["expectations"] if (rule["type"], rule["kwargs"].get("column")) not in waived]
    return suite | {"expectations": kept}
