"""The training flow."""

from typing import Any

from prefect import flow

from ccn_tasks import tasks
from ccn_tasks.operations.dispatch import local_workers, privately_served, redact_errors


@privately_served
@flow(name="ccn-train", persist_result=False, task_runner=local_workers())
@redact_errors
def train(
    source: str,
    output: str,
    repetitions: int | None = None,
    table: str | None = None,
    settings: dict[str, Any] | None = None,
    first_seed: int = 0,
    dask: str | None = None,
    query: str | None = None,
) -> dict[str, Any]:
    """Validate, prepare, train, evaluate, export and score "ihdp", "edu" or a study. Returns the metrics."""
    plan = tasks.plan_run(
        source, table=table, repetitions=repetitions, settings=settings, first_seed=first_seed, dask=dask, query=query
    )
    plan = tasks.snapshot_tables(plan, output)
    tasks.validate_table(plan, output)
    prepared = tasks.prepare_table(plan, output)
    models = tasks.map_training(plan, prepared, output)
    metrics = tasks.map_evaluation(plan, prepared, models, output)
    tasks.publish_metrics(metrics)
    bundle = tasks.export_bundle(plan, prepared, models, metrics, f"{output}/bundle")
    cohort, request, reading = tasks.choose_cohort(plan, prepared, output)
    tasks.validate_cohort(bundle, cohort, reading, f"{output}/validation/cohort")
    tasks.score_cohort(bundle, cohort, f"{output}/scores.csv", request, reading, plan.dask)
    return metrics
