"""The Prefect tasks that our flows are made of, and that yours can import. docs/prefect.md has an example."""

from pathlib import Path
from typing import Any

from prefect.artifacts import create_table_artifact

from ccn_tasks import stages, storage
from ccn_tasks.blocks import StudyFile
from ccn_tasks.bundle.checking import check_cohort
from ccn_tasks.bundle.cohorts import score_file
from ccn_tasks.bundle.scorer import load
from ccn_tasks.data.prepared import Prepared
from ccn_tasks.data.reading import Reading
from ccn_tasks.decision.scores import Request
from ccn_tasks.errors import InputError, quote
from ccn_tasks.operations import inbox, versioning
from ccn_tasks.operations.dispatch import as_tasks, local_task, partitions
from ccn_tasks.stages import Plan
from ccn_tasks.storage import Location
from ccn_tasks.study import Study

BLOCK = "block:"


@local_task
def plan_run(source: str, **options: Any) -> Plan:
    """`source` is "ihdp", "edu", a study file, or `block:NAME`. The options are those of `Plan.of`."""
    if source.startswith(BLOCK):
        block: Any = StudyFile.load(source.removeprefix(BLOCK))
        source = block.location
    return versioning.versioned(Plan.of(source, **options))


@local_task
def validate_table(plan: Plan, folder: Location) -> None:
    stages.validate(plan, _local(folder) / "validation")


@local_task
def prepare_table(plan: Plan, folder: Location) -> Path:
    """In a DVC project that has this data, DVC does the preparing."""
    if found := versioning.find(plan):
        return versioning.reproduce(*found).folder
    return stages.prepare(plan, _local(folder) / "prepared", _local(folder) / "validation").folder


@local_task
def train_repetitions(plan: Plan, prepared: Path, folder: Location) -> Path:
    stages.train(plan, Prepared(prepared), models := _local(folder) / "models", as_tasks("train_repetition", plan.dask))
    return models


@local_task
def evaluate_repetitions(plan: Plan, prepared: Path, models: Path, folder: Location) -> dict[str, Any]:
    data = Prepared(prepared)
    heavy = plan.dask or plan.settings.architecture == "paper" or (plan.study and len(data.table) > 10_000)
    return stages.evaluate(
        plan, data, models, _local(folder), as_tasks("evaluate_repetition", plan.dask) if heavy else None
    )


@local_task
def export_bundle(plan: Plan, prepared: Path, models: Path, metrics: dict[str, Any], bundle: Location) -> str:
    found = versioning.find(plan)
    stages.export(plan, Prepared(prepared), models, metrics, bundle, found and versioning.hashes(*found))
    return str(bundle)


@local_task
def choose_cohort(plan: Plan, prepared: Path, folder: Location) -> tuple[Location, Request, Reading]:
    return stages.cohort(plan, Prepared(prepared), _local(folder))


@local_task
def validate_cohort(
    bundle: Location, cohort: Location, reading: Reading | None = None, report: Location | None = None
) -> dict[str, Any]:
    """Gate a cohort with the bundle's suite, and measure its drift. `report` is a local folder for the details."""
    return check_cohort(load(bundle), cohort, reading or Reading(), _local(report) if report else None, docs=True)


@local_task
def score_cohort(
    bundle: Location,
    cohort: Location,
    output: Location,
    request: Request | None = None,
    reading: Reading | None = None,
    dask: str | None = None,
) -> dict[str, Any]:
    with partitions(dask) as submit:
        return score_file(load(bundle), cohort, output, request, reading, submit=submit)


@local_task
def publish_metrics(metrics: dict[str, Any]) -> None:
    from ccn_tasks.evaluation.repetitions import headline

    about = f"{metrics['benchmark']}, {metrics['data']} data" if "benchmark" in metrics else "held-out rows"
    _publish("ccn-metrics", headline(metrics), f"Mean and standard error over repetitions: {about}.")
    if "policy_value" in metrics:
        _publish("ccn-policy", _policy_rows(metrics), "Doubly robust estimates, with 95% intervals.")


@local_task
def publish_checks(checks: dict[str, dict[str, Any]]) -> None:
    """Publish the drift and the flags of each named cohort."""
    for kind, about in (("drift", "Population stability against the training rows."), ("flags", "Rows flagged.")):
        _publish(f"ccn-{kind}", [{"file": name} | row for name, check in checks.items() for row in check[kind]], about)


@local_task
def load_study(source: str) -> Study:
    if (study := plan_run.fn(source).study) is None:
        raise InputError(f"This flow needs a study file, but {quote(source)} is a benchmark.")
    return study


@local_task
def retrain_and_promote(study: Study) -> dict[str, Any]:
    """Validate the table, train, and promote the bundle if it passes. Nothing is done if nothing has changed."""
    from ccn_tasks.operations import promotion

    if not promotion.is_settled(study):
        store = study.operations.store
        stages.validate(
            Plan("", study, None, 0), Path("ccn-validation") if storage.is_url(store) else Path(store, "validation")
        )
    found = promotion.retrain(study)
    _publish("ccn-promotion", [found], "What became of the retraining.")
    return found


@local_task
def list_arrivals(study: Study) -> list[inbox.Arrival]:
    return inbox.arrivals(study)


@local_task
def score_arrival(study: Study, arrival: inbox.Arrival) -> dict[str, Any]:
    with partitions(study.dask) as submit:
        return inbox.score_arrival(study, arrival, submit)


@local_task
def report_inbox(results: list[dict[str, Any]]) -> None:
    """Publish what became of each file, and fail if any was set aside."""
    columns = ("file", "status", "rows", "unsupported", "bundle", "reason")
    _publish("ccn-inbox", [{name: result.get(name) for name in columns} for result in results], "The inbox's files.")
    publish_checks.fn({result["file"]: result for result in results if "drift" in result})
    if rejected := [result for result in results if result["status"] == "rejected"]:
        reasons = " ".join(f"{quote(result['file'])}: {result['reason']}" for result in rejected[:10])
        raise InputError(
            f"Set aside in the store's rejected folder: {len(rejected)} of {len(results)} files. {reasons}"
        )


@local_task
def review_outcomes(study: Study, outcomes: str | None = None) -> list[dict[str, Any]]:
    from ccn_tasks.operations.monitoring import review, summary

    reviews = review(study, outcomes)
    _publish("ccn-review", summary(reviews), "How the scored cohorts turned out.")
    return reviews


def _policy_rows(metrics: dict[str, Any]) -> list[dict[str, Any]]:
    names = ("policy_value", "advantage", "advantage_over_current_practice")
    return [{"quantity": name} | {end: metrics[name][end] for end in ("estimate", "low", "high")} for name in names]


def _publish(key: str, rows: list[dict[str, Any]], description: str) -> None:
    if rows:
        create_table_artifact(rows, key, description)


def _local(folder: Location) -> Path:
    if storage.is_url(folder):
        raise InputError(f"A run's working folder must be local, but it is {quote(folder)}.")
    return Path(folder)
