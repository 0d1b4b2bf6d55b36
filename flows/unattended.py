"""The flows that run on a schedule."""

from typing import Any

from prefect import flow

from ccn_tasks import storage, tasks


@flow(name="ccn-retrain", persist_result=False)
def retrain(study: str) -> dict[str, Any]:
    """Retrain if anything has changed, and promote the bundle if it passes. Then review any outcomes that have come."""
    loaded = tasks.load_study(study)
    try:
        return tasks.retrain_and_promote(loaded)
    finally:
        if loaded.operations.outcomes and storage.exists(loaded.operations.outcomes):
            tasks.review_outcomes(loaded)


@flow(name="ccn-score-inbox", persist_result=False)
def score_inbox(study: str) -> list[dict[str, Any]]:
    """Score each new file in the study's inbox, once."""
    loaded = tasks.load_study(study)
    results = [tasks.score_arrival(loaded, arrival) for arrival in tasks.list_arrivals(loaded)]
    tasks.report_inbox(results)
    return results


@flow(name="ccn-review", persist_result=False)
def review(study: str, outcomes: str | None = None) -> list[dict[str, Any]]:
    """Report how calibration and policy value held up in the scored cohorts."""
    return tasks.review_outcomes(tasks.load_study(study), outcomes)
