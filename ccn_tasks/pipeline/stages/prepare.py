"""Preparing the rows that training reads."""

from pathlib import Path

from ccn_tasks import storage
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.validation import gates, suites
from ccn_tasks.pipeline.plans import Plan
from ccn_tasks.pipeline.prepared import Prepared


def prepare(plan: Plan, folder: Path, report: Path) -> Prepared:
    """Write a study's typed rows, or a benchmark's draws, to `folder`. Then validate them, into the folder `report`."""
    storage.make_folder(folder, source=plan.table)
    data = plan.write_prepared(folder)
    storage.restrict(folder, plan.table)
    gates.validate(data.table, suites.shipped(data.suite), Spelling(), report / "prepared", source=plan.table)
    return data
