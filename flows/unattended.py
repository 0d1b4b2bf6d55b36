"""The flows that run on a schedule."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from prefect import flow

from ccn_tasks import tasks
from ccn_tasks.data.files.sql import snapshots
from ccn_tasks.operations.dispatch import privately_served, redact_errors
from ccn_tasks.operations.limits import time_limit
from ccn_tasks.pipeline.prepared import FINAL

if TYPE_CHECKING:
    from ccn_tasks.operations.promotion import Attempt
    from ccn_tasks.study import Study


@privately_served
@flow(name="ccn-retrain", persist_result=False)
@redact_errors
def retrain(study: str) -> dict[str, Any]:
    """Retrain if anything has changed, and promote the bundle if it passes. Then update MLflow and the review."""
    from ccn_tasks.operations import promotion  # the inbox runs often, and needs none of the evaluation

    loaded = _read(study)
    notes: list[str] = []
    with (
        time_limit(loaded.operations.retrain_timeout, "operations.retrain_timeout"),
        ExitStack() as afterwards,  # its callbacks run even if the retraining fails, in reverse order
    ):
        afterwards.callback(_review_any_outcomes, loaded)
        if loaded.operations.tracking_uri:
            afterwards.callback(lambda: notes.extend(tasks.update_mlflow(loaded)))
        with promotion.attempt(loaded) as attempt:
            result = promotion.BUSY if attempt is None else _train_and_promote(attempt)
        tasks.report_promotion(result)
    return result | {"notes": notes} if notes else result


def _read(study: str) -> "Study":
    with time_limit("10m", "the time allowed for reading a study"):
        return tasks.load_study(study)


def _review_any_outcomes(study: "Study") -> None:
    if study.operations.outcomes and snapshots.is_there(study.operations.outcomes):
        tasks.review_outcomes(study)


def _train_and_promote(attempt: "Attempt") -> dict[str, Any]:
    from ccn_tasks.operations.repetitions import train_all

    tasks.validate_table(attempt.plan, attempt.folder)
    prepared = tasks.prepare_table(attempt.plan, attempt.folder)
    if attempt.is_settled():
        return attempt.skipped()
    if not attempt.has_bundle():
        rows = attempt.training_rows()
        models = train_all(attempt.plan, attempt.data, {FINAL: rows}, attempt.folder)
        attempt.check_overlap(rows, models)
        tasks.write_report(attempt, models)
        draft = attempt.draft()
        tasks.export_bundle(attempt.plan, prepared, models, {}, draft, attempt.facts(rows))
        tasks.store_bundle(attempt, draft)
    return tasks.promote_bundle(attempt)


@privately_served
@flow(name="ccn-score-inbox", persist_result=False)
def score_inbox(study: str) -> list[dict[str, Any]]:
    """Score each new file in the study's inbox, or the rows of its query, once."""
    loaded = _read(study)
    results = []
    with time_limit(loaded.operations.score_timeout, "operations.score_timeout"):
        for arrival in tasks.list_arrivals(loaded):
            try:
                results.append(tasks.score_arrival(loaded, arrival))
            except Exception as error:  # go on to the other files, since report_inbox then fails the run
                results.append({"file": arrival.plain_name, "status": "failed", "reason": str(error)})
        tasks.report_inbox(results)
    return results


@privately_served
@flow(name="ccn-review", persist_result=False)
def review(study: str, outcomes: str | None = None, query: str | None = None) -> list[dict[str, Any]]:
    """Compare the scored cohorts with their real outcomes, and return reviews of calibration and policy value."""
    return tasks.review_outcomes(tasks.load_study(study), outcomes, query)
