"""ccn-tasks inside a flow of your own:  python own_flow.py BUNDLE COHORT SCORES"""

import sys

from prefect import flow, task

from ccn_tasks.decision.request import Request
from ccn_tasks.operations.dispatch import privately_served
from ccn_tasks.tasks import score_cohort, validate_cohort


@task
def announce(counts: dict) -> None:
    print(f"{counts['rows']} people: {counts['decisions']}")


@privately_served
@flow
def campaign(bundle: str, cohort: str, scores: str) -> None:
    checks = validate_cohort(bundle, cohort)
    if drifted := [row["column"] for row in checks["drift"] if row["drifted"]]:
        print(f"These columns have drifted from the training data: {drifted}")
    announce(score_cohort(bundle, cohort, scores, Request(utility="-exp(-y / 10)", quantiles=[0.05])))


if __name__ == "__main__":
    campaign(*sys.argv[1:])
