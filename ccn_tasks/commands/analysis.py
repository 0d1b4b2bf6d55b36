"""The commands that work on one table, with no Prefect."""

import warnings
from argparse import Namespace
from collections.abc import Collection
from typing import TYPE_CHECKING

from ccn_tasks.commands.console import describe, picked, print_outcomes, print_policy, print_totals, progress_bar
from ccn_tasks.data.cells.names import Header
from ccn_tasks.data.files.options import Reading
from ccn_tasks.data.files.sql.locations import Table, to_read, to_write
from ccn_tasks.data.study.disagreeing import disagreement_warnings
from ccn_tasks.data.study.dropped import poor_overlap
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.decision.goal import by_arm
from ccn_tasks.decision.policy import Policy
from ccn_tasks.errors import InputError, listing, quote
from ccn_tasks.settings import Settings

if TYPE_CHECKING:
    from ccn_tasks.bundle.scorer import Bundle
    from ccn_tasks.data.study.sample import Sample
    from ccn_tasks.evaluation.report.page import Evaluation


def fit(options: Namespace) -> None:
    """Train on a table, and export the bundle."""
    settings = Settings(**picked(options, Settings))
    policy = _policy(options)
    policy.columns()  # parse the policy first, so that a typing error is reported before the table is read
    sample = _sample(options)
    goal, notes = policy.for_training(sample, evaluated=False)
    covariates = Header(sample.covariates.columns)
    if further := [name for name in goal.columns if not covariates.get(name)]:
        notes.append(f"Besides the covariates, the policy needs cohorts to have {listing(further)}.")
    print(sample.notes["design"]["assumption"])
    _print_notes(notes)
    from ccn_tasks.bundle.export import earlier_manifest, export
    from ccn_tasks.fitting.fit import fit

    earlier_manifest(options.output)
    with progress_bar("Training", "steps") as advance:
        model = fit(sample, settings, advance)
    print_outcomes({name: support.describe() for name, support in zip(model.outcomes, model.supports, strict=True)})
    for doubt in poor_overlap(model.study) + disagreement_warnings(sample.notes):
        print(f"Warning: {doubt}.")
    export(model, options.output, policy=policy.to_json(), source=options.table)
    if kept := _bundle(options.output).policy:
        print(f"Policy: {kept}")
    print(f"Wrote the bundle {options.output}")


def evaluate(options: Namespace) -> None:
    """Evaluate a study or a bundle on a table, and write the metrics and the report."""
    evaluation = _on_new_rows(options) if options.bundle else _cross_fitted(options)
    evaluation.save(options.output, source=options.table)
    print_outcomes(evaluation.metrics["study"].get("outcome_types", {}))
    print(evaluation.details() if options.details else evaluation)
    print(
        f"Wrote metrics.json and report.html to {options.output}" + ". --details prints more." * (not options.details)
    )


def _on_new_rows(options: Namespace) -> "Evaluation":
    from ccn_tasks.data.files.reading import open_table

    bundle = _bundle(options.bundle)
    roles = {role: given for role, given in picked(options, Roles).items() if given is not False}
    location = to_read(options.table, options.query, "--query")
    with open_table(location, Reading(**picked(options, Reading)), bundle.encoder.names) as source:
        source.take_as_id(bundle.id)
        table = source.read()
    asked = options.rule, options.subgroup, options.title, options.label
    return bundle.evaluation(table, source.spelling, _policy(options), roles, *asked)


def _cross_fitted(options: Namespace) -> "Evaluation":
    if not (options.treatment and options.outcome):
        raise InputError("An evaluation needs --treatment and --outcome, or a --bundle that has them.")
    settings = Settings(**picked(options, Settings))
    policy = _policy(options)
    sample = _sample(options, policy.columns(options.rule))
    goal, notes = policy.for_training(sample, options.rule)
    policy.check_cost(goal)
    from ccn_tasks.evaluation.report.names import naming, unnamed_reference

    words = naming(sample, options.title, options.label)
    _print_notes([*notes, *unnamed_reference(sample)])
    from ccn_tasks.evaluation import cross_fitting
    from ccn_tasks.processes import in_processes, progress

    def run_folds(jobs: list) -> list:
        return [fold for _, fold in sorted(progress(in_processes(jobs), "Cross-fitting", len(jobs)))]

    return cross_fitting.evaluate(sample, goal, settings, options.subgroup, run_folds).with_study(words)


def score(options: Namespace) -> None:
    """Score a cohort, and print the totals."""
    from ccn_tasks.cohorts.scoring import score_file
    from ccn_tasks.decision.request import Request

    request = Request(quantiles=options.quantile, **picked(options, Request))
    reading = Reading(**picked(options, Reading))
    cohort = to_read(options.cohort, options.query, "--query")
    output = to_write(options.output, options.into, "--into")
    bundle = _bundle(options.bundle)
    with progress_bar("Scoring", "rows") as advance:
        counts = score_file(bundle, cohort, output, request, reading, progress=advance)
    outcome = bundle.outcomes[0]
    decisions = ", ".join(f"{arm}: {count:,}" for arm, count in counts["decisions"].items())
    place = f"the table {quote(output.name)} of {output}" if isinstance(output, Table) else output
    print(f"Scored {counts['rows']:,} rows ({decisions}), {counts['unsupported']:,} unsupported, to {place}")
    print_policy(bundle.policy, _policy(options))
    if by_arm(bundle.policy.overridden_by(_policy(options)).utility):
        print("A higher utility is taken to be better.")
    else:
        print(f'A higher outcome ({outcome}) is taken to be better. If lower is better, give --utility "-y".')
    for sentence in bundle.study.get("meaning", ()):
        print(sentence)
    if (horizon := bundle.support.horizon) is not None:
        every = "Every mean" if len(bundle.outcomes) == 1 else f"Every mean of {outcome}"
        print(f"{every} is of the time up to {horizon:.15g}, and a quantile that lies beyond that is left empty.")
    _print_notes(counts["notes"])
    print_totals(counts["totals"], outcome)


def compile(options: Namespace) -> None:
    """Compile a bundle and its policy into one ONNX graph, which maps raw columns to the decision."""
    from ccn_tasks.decision.request import Request

    bundle = _bundle(options.bundle)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        bundle.compile(options.output, **picked(options, Request))
    print_policy(bundle.policy, _policy(options))
    _print_notes([str(each.message) for each in caught if each.category is UserWarning])
    print(f"Wrote {options.output}")


def _policy(options: Namespace) -> Policy:
    return Policy(**picked(options, Policy))


def _print_notes(notes: list[str]) -> None:
    for note in notes:
        print(f"Note: {note}")


def _sample(options: Namespace, personal: Collection[str] = ()) -> "Sample":
    from ccn_tasks.designs.from_table import read_sample
    from ccn_tasks.designs.treatments.choosing import treatment_for

    roles = Roles(**picked(options, Roles))
    reading = Reading(**picked(options, Reading))
    sample = read_sample(to_read(options.table, options.query, "--query"), roles, reading, personal)
    print(treatment_for(roles).describe(sample))
    describe(sample.notes, list(sample.covariates))
    return sample


def _bundle(location: str) -> "Bundle":
    from ccn_tasks.operations.store import load

    return load(location)
