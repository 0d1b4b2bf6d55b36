"""The flows that run on a schedule."""

from typing import TYPE_CHECKING, Any

from prefect import flow

from ccn_tasks import storage, tasks
from ccn_tasks.operations import repetitions
from ccn_tasks.operations.dispatch import discreet, privately_served
from ccn_tasks.pipeline.prepared import Prepared
from ccn_tasks.pipeline.stages import FINAL

if TYPE_CHECKING:
    from ccn_tasks.operations.promotion import Attempt


@privately_served
@flow(name="ccn-retrain", persist_result=False)
@discreet
def retrain(study: str) -> dict[str, Any]:
    """Retrain if anything has changed, and promote the bundle if it passes. Then review any outcomes that have come."""
    from ccn_tasks.operations import promotion  # the inbox runs often, and needs none of the evaluation

    loaded = tasks.load_study(study)
    try:
        with promotion.attempt(loaded) as attempt:
            found = promotion.BUSY if attempt is None else attempt.settled() or _train_and_judge(attempt)
        tasks.report_promotion(found)
        return found
    finally:
        if loaded.operations.outcomes and storage.exists(loaded.operations.outcomes):
            tasks.review_outcomes(loaded)


def _train_and_judge(attempt: "Attempt") -> dict[str, Any]:
    tasks.validate_table(attempt.plan, attempt.folder)
    prepared = tasks.prepare_table(attempt.plan, attempt.folder)
    if not attempt.has_bundle():
        data = Prepared(prepared)
        rows = attempt.training_rows(data.sample)
        models = repetitions.train(attempt.plan, data, {FINAL: rows}, attempt.folder)
        attempt.check_overlap(rows, models)
        draft = attempt.draft(data.sample)
        tasks.export_bundle(attempt.plan, prepared, models, {}, draft, attempt.facts(rows))
        tasks.store_bundle(attempt, draft)
    return tasks.judge_bundle(attempt, prepared)


@privately_served
@flow(name="ccn-score-inbox", persist_result=False)
def score_inbox(study: str) -> list[dict[str, Any]]:
    """Score each new file in the study's inbox, once."""
    loaded = tasks.load_study(study)
    results = []
    for arrival in tasks.list_arrivals(loaded):
        try:
            results.append(tasks.score_arrival(loaded, arrival))
        except Exception as error:  # no file holds up the others, and the report fails the run
            results.append({"file": arrival.plain_name, "status": "failed", "reason": str(error)})
    tasks.report_inbox(results)
    return results


@privately_served
@flow(name="ccn-review", persist_result=False)
def review(study: str, outcomes: str | None = None) -> list[dict[str, Any]]:
    """Report how calibration and policy value held up in the scored cohorts."""
    return tasks.review_outcomes(tasks.load_study(study), outcomes)
