"""The Prefect tasks that our flows are made of, and that yours can import. docs/prefect.md has an example.

Those that need torch import it when they run, so that a flow which only scores starts quickly.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from prefect.artifacts import create_table_artifact
from prefect.utilities.annotations import opaque

from ccn_tasks import storage
from ccn_tasks.blocks import StudyFile
from ccn_tasks.cohorts.checking import check_cohort
from ccn_tasks.cohorts.parts import in_parts
from ccn_tasks.cohorts.scoring import score_file
from ccn_tasks.data.files.reading import Reading
from ccn_tasks.data.files.sql import snapshots
from ccn_tasks.data.files.sql.locations import overridden, to_read, to_write
from ccn_tasks.decision.request import Request
from ccn_tasks.errors import InputError, quote
from ccn_tasks.operations import inbox
from ccn_tasks.operations.dispatch import cluster_executor, local_task
from ccn_tasks.operations.store import load
from ccn_tasks.pipeline import versioning
from ccn_tasks.pipeline.plans import Plan, PlannedCohort, StudyPlan, make_plan
from ccn_tasks.pipeline.prepared import open_prepared
from ccn_tasks.pipeline.stages.prepare import prepare
from ccn_tasks.pipeline.stages.validate import validate
from ccn_tasks.storage import Location
from ccn_tasks.study import Study

if TYPE_CHECKING:
    from ccn_tasks.operations.promotion import Attempt

BLOCK = "block:"


@local_task
def plan_run(source: str, **options: Any) -> Plan:
    """Return the `Plan` of a run on "ihdp", "edu", a study file or `block:NAME`, with the training flow's options."""
    if source.startswith(BLOCK):
        block: Any = StudyFile.load(source.removeprefix(BLOCK))
        source = block.location
    return versioning.with_tracked_table(make_plan(source, **options))


@local_task
def snapshot_tables(plan: Plan, folder: Location) -> Plan:
    """Run the plan's queries once, into the run's `snapshots/`, and return a plan that reads those."""
    return plan.with_snapshots(_run_folder(plan, folder) / "snapshots")


@local_task
def validate_table(plan: Plan, folder: Location) -> None:
    """Check the raw table against its suite, and raise if it fails. The details go to `validation/` in `folder`."""
    validate(plan, _run_folder(plan, folder) / "validation")


@local_task
def prepare_table(plan: Plan, folder: Location) -> Path:
    """Prepare the rows for training, and return their folder. DVC does the work if it tracks this data set."""
    if dataset := versioning.find_dataset(plan):
        return dataset.prepare()
    folder = _run_folder(plan, folder)
    return prepare(plan, folder / "prepared", folder / "validation").folder


def map_training(plan: Plan, prepared: Path, folder: Location) -> Path:
    """Map the cached task `train_repetition` over the repetitions, and return the folder of models."""
    from ccn_tasks.operations.repetitions import train_all
    from ccn_tasks.pipeline.stages.evaluate import check

    data = open_prepared(prepared)
    check(plan, data)
    samples = data.training_samples(plan.repetitions, plan.settings.seed)
    return train_all(plan, data, samples, _run_folder(plan, folder))


def map_evaluation(plan: Plan, prepared: Path, models: Path, folder: Location) -> dict[str, Any]:
    """Map the task `evaluate_repetition` over the repetitions, and return the metrics."""
    from ccn_tasks.operations.repetitions import evaluate_all

    results = evaluate_all(plan, open_prepared(prepared), models)
    return summarise_repetitions(plan, prepared, opaque(results), folder)


@local_task
def summarise_repetitions(plan: Plan, prepared: Path, results: Any, folder: Location) -> dict[str, Any]:
    """Write the metrics and figures of the repetitions' results to the run's folder, and return the metrics."""
    from ccn_tasks.pipeline.stages.evaluate import summarise

    return summarise(plan, open_prepared(prepared), results, _run_folder(plan, folder))


# The two mapping functions above as single tasks, which a flow can submit or wait for.
train_repetitions = local_task(map_training).with_options(name="train_repetitions")
evaluate_repetitions = local_task(map_evaluation).with_options(name="evaluate_repetitions")


@local_task
def export_bundle(
    plan: Plan,
    prepared: Path,
    models: Path,
    metrics: dict[str, Any],
    bundle: Location,
    facts: dict[str, Any] | None = None,
) -> str:
    """Write the run's bundle, and return its location. `facts` adds to its manifest."""
    from ccn_tasks.pipeline.stages.export import export

    dataset = versioning.find_dataset(plan)
    facts = {"dvc": dataset.hashes() if dataset else None} | (facts or {})
    export(
        open_prepared(prepared),
        models,
        metrics,
        bundle,
        facts=facts,
        suite=plan.suite(),
        policy=plan.policy(),
        source=plan.table,
    )
    return str(bundle)


@local_task
def choose_cohort(plan: Plan, prepared: Path, folder: Location) -> PlannedCohort:
    """Return the cohort that a run scores last: the study's cohort or own table, or a benchmark's first test rows."""
    return plan.cohort(open_prepared(prepared), _run_folder(plan, folder))


@local_task
def snapshot_cohort(cohort: Location, query: str | None, folder: Location) -> Location:
    """Save a query's rows in `folder` and return their location, so that the same rows are validated and scored.

    If the cohort is a file, its own location is returned.
    """
    return snapshots.saved(to_read(cohort, query), _local(folder) / snapshots.NAME)


@local_task
def validate_cohort(
    bundle: Location,
    cohort: Location,
    reading: Reading | None = None,
    report: Location | None = None,
    dask: str | None = None,
    output: Location | None = None,
    query: str | None = None,
) -> dict[str, Any]:
    """Validate a cohort by the bundle's suite, and measure its drift. `report` is a local folder for the details.

    If a folder of parts is to be scored into the folder `output`, each worker checks its own parts.
    """
    cohort = to_read(cohort, query)
    reading = reading or Reading()
    details = _local(report) if report else None
    if output and in_parts(cohort, output):
        with cluster_executor(dask) as executor:
            return check_cohort(load(bundle), cohort, reading, details, output=output, executor=executor)
    return check_cohort(load(bundle), cohort, reading, details, docs=True)


@local_task
def score_cohort(
    bundle: Location,
    cohort: Location,
    output: Location,
    request: Request | None = None,
    reading: Reading | None = None,
    dask: str | None = None,
    query: str | None = None,
    into: str | None = None,
) -> dict[str, Any]:
    """Write a cohort's scores, and return the counts of rows and decisions. `dask` is a scheduler's address."""
    cohort = to_read(cohort, query)
    output = to_write(output, into)
    with cluster_executor(dask) as executor:
        return score_file(load(bundle), cohort, output, request, reading, executor=executor)


@local_task
def publish_metrics(metrics: dict[str, Any]) -> None:
    """Publish a run's metrics as artifacts, and for a study its policy's value."""
    from ccn_tasks.pipeline.evaluators import metrics_table

    about = f"{metrics['benchmark']}, {metrics['data']} data" if "benchmark" in metrics else "held-out rows"
    _publish("ccn-metrics", metrics_table(metrics), f"Mean and standard error over repetitions: {about}.")
    if "policy_value" in metrics:
        _publish("ccn-policy", _policy_rows(metrics), "Doubly robust estimates, with 95% intervals.")


@local_task
def publish_checks(checks: dict[str, dict[str, Any]]) -> None:
    """Publish two Prefect artifacts, of covariate drift and of flagged rows, from each named cohort's checks."""
    for kind, about in (("drift", "Population stability against the training rows."), ("flags", "Rows flagged.")):
        _publish(f"ccn-{kind}", [{"file": name} | row for name, check in checks.items() for row in check[kind]], about)


@local_task
def load_study(source: str) -> Study:
    """Read a study file, or `block:NAME`."""
    plan = plan_run.fn(source)
    if not isinstance(plan, StudyPlan):
        raise InputError(f"This flow needs a study file, but {quote(source)} is a benchmark.")
    return plan.study


@local_task
def write_report(attempt: "Attempt", models: Path) -> None:
    """Evaluate a retraining's model on the permanent holdout, and put the report in the store."""
    attempt.write_report(models)


@local_task
def store_bundle(attempt: "Attempt", draft: Path) -> None:
    """Put a retraining's bundle in the store, without making it current."""
    attempt.store_bundle(draft)


@local_task
def promote_bundle(attempt: "Attempt") -> dict[str, Any]:
    """Test a retraining's bundle on the permanent holdout, and make it current if it passes."""
    return attempt.conclude()


@local_task
def report_promotion(result: dict[str, Any]) -> None:
    """Publish a retraining's result, and raise `InputError` if a bundle that the study disallows stays current."""
    _publish("ccn-promotion", [result], "What became of the retraining.")
    if result.get("objection") and result["outcome"] != "promoted":
        raise InputError(
            f"The current bundle {result['against']} is still in use, though {result['objection']}. The new bundle "
            f"{result['bundle']} was {result['outcome']}: {result['reason']}."
        )


@local_task
def update_mlflow(study: Study) -> list[str]:
    """Log the retrainings that the study's tracking server lacks, register the current bundle, and return any notes."""
    from ccn_tasks.operations.tracking import track

    if not (registered := track(study)):
        return []
    _publish("ccn-mlflow", [registered], "The current bundle in MLflow's registry.")
    return [registered["skipped"]] if "skipped" in registered else []


@local_task
def list_arrivals(study: Study) -> list[inbox.Arrival]:
    """The files in the study's inbox that are ready to be scored."""
    return inbox.arrivals(study)


@local_task
def score_arrival(study: Study, arrival: inbox.Arrival) -> dict[str, Any]:
    """Score one file of the inbox, or move it to the rejected folder, and return a record of the result."""
    with cluster_executor(study.dask) as executor:
        return inbox.score_arrival(study, arrival, executor)


@local_task
def report_inbox(results: list[dict[str, Any]]) -> None:
    """Publish each inbox file's result as an artifact, and raise `InputError` if any was rejected or failed."""
    columns = ("file", "status", "rows", "unsupported", "bundle", "reason")
    rows = [{name: each.get(name) for name in columns} | {"notes": " ".join(each.get("notes", ()))} for each in results]
    _publish("ccn-inbox", rows, "The inbox's files.")
    publish_checks.fn({result["file"]: result for result in results if "drift" in result})
    faults = []
    for status, fate in (("rejected", "Set aside in the store's rejected folder"), ("failed", "Left in the inbox")):
        if files := [result for result in results if result["status"] == status]:
            reasons = " ".join(f"{quote(result['file'])}: {result['reason']}" for result in files[:10])
            faults.append(f"{fate}: {len(files)} of {len(results)} files. {reasons}")
    if faults:
        raise InputError("\n".join(faults))


@local_task
def review_outcomes(study: Study, outcomes: str | None = None, query: str | None = None) -> list[dict[str, Any]]:
    """Compare scored cohorts with observed outcomes, by default the study's, and publish and return the reviews."""
    from ccn_tasks.operations.monitoring import review, summary

    reviews = review(study, overridden(study.operations.outcomes, outcomes, query))
    _publish("ccn-review", summary(reviews), "How the scored cohorts turned out.")
    return reviews


def _policy_rows(metrics: dict[str, Any]) -> list[dict[str, Any]]:
    names = ("policy_value", "advantage", "advantage_over_current_practice")
    return [{"quantity": name} | {end: metrics[name][end] for end in ("estimate", "low", "high")} for name in names]


def _publish(key: str, rows: list[dict[str, Any]], description: str) -> None:
    if rows:
        create_table_artifact(rows, key, description)


def _run_folder(plan: Plan, folder: Location) -> Path:
    """Return the run's folder. Only a new one gets the table's permissions, as an old one may hold other files."""
    if not (path := _local(folder)).exists():
        storage.make_folder(path, source=plan.table)
    return path


def _local(folder: Location) -> Path:
    if storage.is_url(folder):
        raise InputError(f"A run's working folder must be local, but it is {quote(folder)}.")
    return Path(folder)
