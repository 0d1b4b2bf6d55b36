"""Scoring a run's cohort with its bundle."""

from pathlib import Path

from ccn_tasks.bundle.scorer import load
from ccn_tasks.cohorts.checking import check_cohort
from ccn_tasks.cohorts.scoring import score_file
from ccn_tasks.pipeline.plans import Plan
from ccn_tasks.pipeline.prepared import Prepared


def score(plan: Plan, data: Prepared, folder: Path) -> None:
    """Validate the cohort against the suite of the bundle in the run's `folder`, and write `scores.csv` there."""
    bundle = load(folder / "bundle")
    cohort = plan.cohort(data, folder)
    check_cohort(bundle, cohort.location, cohort.reading, folder / "validation" / "cohort")
    score_file(bundle, cohort.location, folder / "scores.csv", cohort.request, cohort.reading)
