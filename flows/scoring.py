"""The scoring flow."""

from typing import Any

from prefect import flow

from ccn_tasks import tasks
from ccn_tasks.data.files.reading import Reading
from ccn_tasks.decision.request import Request
from ccn_tasks.operations.dispatch import privately_served


@privately_served
@flow(name="ccn-score", persist_result=False)
def score(
    bundle: str,
    cohort: str,
    output: str,
    request: dict[str, Any] | None = None,
    reading: dict[str, Any] | None = None,
    report: str | None = None,
    dask: str | None = None,
) -> dict[str, Any]:
    """Validate one cohort against a bundle's suite, and score it. `request` holds the utility and other options."""
    checks = tasks.validate_cohort(bundle, cohort, Reading(**reading or {}), report, dask, output)
    tasks.publish_checks({cohort: checks})
    return tasks.score_cohort(bundle, cohort, output, Request(**request or {}), Reading(**reading or {}), dask)
