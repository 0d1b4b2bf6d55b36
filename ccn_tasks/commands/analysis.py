"""The commands that work on one table, with no Prefect."""

from argparse import Namespace
from typing import TYPE_CHECKING

from ccn_tasks import storage
from ccn_tasks.commands.console import describe, is_store, picked, print_totals, progress_bar
from ccn_tasks.data.files.options import Reading
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.settings import Settings

if TYPE_CHECKING:
    from ccn_tasks.bundle.scorer import Bundle
    from ccn_tasks.data.study.sample import Sample


def fit(options: Namespace) -> None:
    """Train on a table, and export the bundle."""
    settings = Settings(**picked(options, Settings))
    sample = _sample(options)
    from ccn_tasks.bundle.export import earlier_manifest, export
    from ccn_tasks.model import fitting

    earlier_manifest(options.output)
    with progress_bar("Training", "steps") as advance:
        model = fitting.fit(sample, settings, advance)
    print(f"Outcome: {model.support.describe()}")
    export(model, options.output, source=options.table)
    print(f"Wrote the bundle {options.output}")


def evaluate(options: Namespace) -> None:
    """Cross-fit on a table, and write the metrics and the report."""
    from ccn_tasks.decision.goal import Goal, columns_used

    settings = Settings(**picked(options, Settings))
    sample = _sample(options, columns_used(options.utility, options.cost, options.eligible, rule=options.rule))
    goal = Goal.of(
        sample.arms, options.utility, options.cost, options.budget, eligible=options.eligible, rule=options.rule
    )
    from ccn_tasks.evaluation.crossfit import cross_fitting
    from ccn_tasks.processes import in_processes, progress

    def run_folds(jobs: list) -> list:
        return [fold for _, fold in sorted(progress(in_processes(jobs), "Cross-fitting", len(jobs)))]

    evaluation = cross_fitting.evaluate(sample, goal, settings, options.subgroup, run_folds)
    evaluation.save(options.output)
    for name in ("metrics.json", "report.html"):  # they show a few people's rows
        if written := storage.local_path(storage.join(options.output, name)):
            storage.restrict(written, options.table)
    print(f"Outcome: {evaluation.metrics['study']['outcome_type']}\n{evaluation}")
    print(f"Wrote metrics.json and report.html to {options.output}")


def score(options: Namespace) -> None:
    """Score a cohort, and print the totals."""
    from ccn_tasks.cohorts.scoring import score_file
    from ccn_tasks.decision.request import Request

    request = Request(quantiles=options.quantile, **picked(options, Request))
    reading = Reading(**picked(options, Reading))
    bundle = _bundle(options.bundle)
    with progress_bar("Scoring", "rows") as advance:
        counts = score_file(bundle, options.cohort, options.output, request, reading, progress=advance)
    outcome = bundle.study["roles"]["outcome"]
    decisions = ", ".join(f"{arm}: {count:,}" for arm, count in counts["decisions"].items())
    print(f"Scored {counts['rows']:,} rows ({decisions}), {counts['unsupported']:,} unsupported, to {options.output}")
    if options.utility:
        print("A higher utility is taken to be better.")
    else:
        print(f'A higher outcome ({outcome}) is taken to be better. If lower is better, give --utility "-y".')
    if (horizon := bundle.support.horizon) is not None:
        print(f"Every mean is of the time up to {horizon:.15g}, and a quantile that lies beyond that is left empty.")
    for note in counts["notes"]:
        print(f"Note: {note}")
    print_totals(counts["totals"], outcome)


def compile(options: Namespace) -> None:
    """Write one ONNX graph from raw columns to the decision."""
    more = {name: getattr(options, name) for name in ("eligible", "rule", "cost", "reference")}
    _bundle(options.bundle).compile(options.output, options.utility, **more)
    print(f"Wrote {options.output}")


def _sample(options: Namespace, personal: list[str] | None = None) -> "Sample":
    from ccn_tasks.data.study.sample import read_sample

    roles = Roles(**picked(options, Roles))
    reading = Reading(**picked(options, Reading))
    sample = read_sample(options.table, roles, reading, personal or ())
    counts = ", ".join(f"{name}: {(sample.arm == at).sum():,}" for at, name in enumerate(sample.arms.names))
    reference = "none" if sample.arms.reference is None else sample.arms.names[sample.arms.reference]
    print(f"Rows: {len(sample):,} ({counts}). Reference arm: {reference}")
    describe(sample.notes, list(sample.covariates))
    return sample


def _bundle(location: str) -> "Bundle":
    from ccn_tasks.bundle.scorer import load

    if not is_store(location):
        return load(location)
    from ccn_tasks.operations.store import Store

    return Store(location).load()
