"""The scoring flow."""

from typing import Any

from prefect import flow

from ccn_tasks import scratch, tasks
from ccn_tasks.data.files.reading import Reading
from ccn_tasks.data.files.sql.locations import to_write, without_password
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
    query: str | None = None,
    into: str | None = None,
) -> dict[str, Any]:
    """Validate one cohort against a bundle's suite, and score it. `request` holds the utility and other options."""
    how = Reading(**reading or {})
    to_write(output, into)  # report a mistyped output before the cohort is read
    with scratch.folder() as folder:
        rows = tasks.snapshot_cohort(cohort, query, folder)
        checks = tasks.validate_cohort(bundle, rows, how, report, dask, output)
        tasks.publish_checks({without_password(cohort): checks})
        return tasks.score_cohort(bundle, rows, output, Request(**request or {}), how, dask, into=into)
