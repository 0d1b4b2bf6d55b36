"""What each `ccn` command does. Each imports only what it needs, so that scoring starts quickly."""

import logging
import os
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ccn_tasks import storage
from ccn_tasks.data.reading import Reading

if TYPE_CHECKING:
    from ccn_tasks.bundle.scorer import Bundle
    from ccn_tasks.data.sample import Sample
    from ccn_tasks.operations.store import Store


def run(options: Namespace) -> None:
    from ccn_tasks.model.settings import Settings
    from ccn_tasks.stages import Plan

    given = {"table": options.table, "repetitions": options.repetitions, "settings": _pick(options, Settings)}
    given |= {"first_seed": options.first_seed, "dask": options.dask}
    if not options.source.startswith("block:"):
        Plan.of(options.source, **given)  # a slip in the study file should not wait for a server
    output = options.output or str(Path("runs", Path(options.source).stem.replace(":", "-")))
    with _prefect():
        from ccn_tasks.evaluation.repetitions import headline
        from ccn_tasks.flows.training import train

        metrics = train(options.source, output, **given)
    if "benchmark" in metrics:
        print(
            f"{metrics['benchmark'].upper()}, {metrics['data']} data, {metrics['repetitions']} repetitions, test rows"
        )
    else:
        _describe(metrics["study"], metrics["study"]["covariates"])
        print(f"Outcome: {metrics['study']['outcome_type']}")
        print(metrics["verdict"]["headline"], *metrics["verdict"]["details"], sep="\n")
    _print_table(headline(metrics))
    print(f"Wrote {'' if 'benchmark' in metrics else 'report.html, '}metrics.json, bundle/ and scores.csv to {output}")


def fit(options: Namespace) -> None:
    from ccn_tasks.model.settings import Settings

    settings, sample = Settings(**_pick(options, Settings)), _sample(options)
    from ccn_tasks.bundle.export import earlier_manifest, export
    from ccn_tasks.model import fitting

    earlier_manifest(options.output)
    with _progress("Training", "steps") as advance:
        model = fitting.fit(sample, settings, advance)
    print(f"Outcome: {model.support.describe()}")
    export(model, options.output)
    print(f"Wrote the bundle {options.output}")


def evaluate(options: Namespace) -> None:
    from ccn_tasks.decision.goal import Goal, columns_used
    from ccn_tasks.model.settings import Settings

    settings, sample = (
        Settings(**_pick(options, Settings)),
        _sample(options, columns_used(options.utility, options.cost)),
    )
    goal = Goal.of(sample.arms, options.utility, options.cost, options.budget)
    from ccn_tasks import stages
    from ccn_tasks.evaluation import cross_fitting

    def run_folds(jobs: list) -> list:
        return [fold for _, fold in sorted(stages.progress(stages.in_processes(jobs), "Cross-fitting", len(jobs)))]

    evaluation = cross_fitting.evaluate(sample, goal, settings, options.subgroup, run_folds)
    evaluation.save(options.output)
    print(f"Outcome: {evaluation.metrics['study']['outcome_type']}\n{evaluation}")
    print(f"Wrote metrics.json and report.html to {options.output}")


def score(options: Namespace) -> None:
    from ccn_tasks.bundle.cohorts import score_file
    from ccn_tasks.decision.scores import Request

    request, reading = (
        Request(quantiles=options.quantile, **_pick(options, Request)),
        Reading(**_pick(options, Reading)),
    )
    with _progress("Scoring", "rows") as advance:
        counts = score_file(_bundle(options.bundle), options.cohort, options.output, request, reading, progress=advance)
    decisions = ", ".join(f"{arm}: {count:,}" for arm, count in counts["decisions"].items())
    print(f"Scored {counts['rows']:,} rows ({decisions}), {counts['unsupported']:,} unsupported, to {options.output}")


def compile(options: Namespace) -> None:
    _bundle(options.bundle).compile(options.output, options.utility)
    print(f"Wrote {options.output}")


def data(options: Namespace) -> None:
    from ccn_tasks.data.prepared import write_raw

    ihdp, edu = write_raw(Path("data"))
    print(f"Wrote {ihdp} (real covariates) and {edu} (stand-in data)")


def stage(options: Namespace) -> None:
    from ccn_tasks.operations.versioning import run_stage

    run_stage(options.stage, options.dataset)


def serve(options: Namespace) -> None:
    from ccn_tasks.operations.deployments import serve_study
    from ccn_tasks.operations.server import prefect_api
    from ccn_tasks.study import read_study

    study = read_study(options.study)
    with prefect_api(options.port) as url:
        from ccn_tasks.flows.unattended import retrain, score_inbox

        print(f"Serving {options.study} through {url}. Press Ctrl+C to stop.", flush=True)
        serve_study(options.study, study, retrain, score_inbox)


def retrain(options: Namespace) -> None:
    with _prefect():
        from ccn_tasks.flows import unattended

        found = unattended.retrain(options.study)
    print(f"{found['outcome'].capitalize()} {found.get('bundle', 'retraining')}: {found['reason']}.")


def inbox(options: Namespace) -> None:
    with _prefect():
        from ccn_tasks.flows.unattended import score_inbox

        results = score_inbox(options.study)
    print("\n".join(f"{result['file']}: {result['status']}" for result in results) or "No new files.")


def review(options: Namespace) -> None:
    with _prefect():
        from ccn_tasks.flows import unattended
        from ccn_tasks.operations.monitoring import summary

        _print_table(summary(unattended.review(options.study, options.outcomes)))


def history(options: Namespace) -> None:
    store = _store(options.study)
    events = [
        (entry["time"], entry["bundle"], f"made current ({entry['action']})") for entry in store.records("history")
    ]
    events += [
        (entry["time"], entry["bundle"], f"{entry['outcome']}: {entry['reason']}")
        for entry in store.records("attempts")
    ]
    _print_table([{"time": time[:19], "bundle": bundle, "event": event} for time, bundle, event in sorted(events)])


def rollback(options: Namespace) -> None:
    print(f"The current bundle is now {_store(options.study).roll_back(options.to)}")


def _pick(options: Namespace, kind: type) -> dict[str, Any]:
    """The options that were given, of those that are fields of a dataclass."""
    return {field.name: value for field in fields(kind) if (value := getattr(options, field.name, None)) is not None}


def _sample(options: Namespace, personal: list[str] | None = None) -> "Sample":
    from ccn_tasks.data.sample import Roles, read_sample

    sample = read_sample(
        options.table, Roles(**_pick(options, Roles)), Reading(**_pick(options, Reading)), personal or ()
    )
    counts = ", ".join(f"{name}: {(sample.arm == at).sum():,}" for at, name in enumerate(sample.arms.names))
    reference = "none" if sample.arms.reference is None else sample.arms.names[sample.arms.reference]
    print(f"Rows: {len(sample):,} ({counts}). Reference arm: {reference}")
    _describe(sample.notes, list(sample.covariates))
    return sample


def _describe(notes: dict[str, Any], covariates: list[str]) -> None:
    left = notes["left_out"]
    if left["no_treatment"] or left["zero_weight"] or any(left["no_outcome"].values()):
        by_arm = ", ".join(f"{arm}: {count:,}" for arm, count in left["no_outcome"].items())
        weightless = f", {left['zero_weight']:,} with no weight" if left["zero_weight"] else ""
        print(
            f"Left out: {left['no_treatment']:,} with no treatment, "
            f"{sum(left['no_outcome'].values()):,} with no outcome ({by_arm}){weightless}"
        )
    if notes["unused"]:
        print("Not used:", ", ".join(f"{name} ({why})" for name, why in notes["unused"].items()))
    print("Covariates:", ", ".join(covariates), flush=True)


def _is_store(location: str) -> bool:
    return storage.exists(storage.join(location, "history"))


def _store(location: str) -> "Store":
    from ccn_tasks.operations.store import Store
    from ccn_tasks.study import read_study

    return Store(location if _is_store(location) else read_study(location).operations.store)


def _bundle(location: str) -> "Bundle":
    from ccn_tasks.bundle.scorer import load

    if not _is_store(location):
        return load(location)
    from ccn_tasks.operations.store import Store

    return Store(location).load()


@contextmanager
def _prefect() -> Iterator[None]:
    """A server for one flow. The command reports a failure itself, so Prefect's tracebacks go only to the server."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    from ccn_tasks.operations.server import prefect_api

    print("Starting the flow", file=sys.stderr)
    with prefect_api():
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        yield


@contextmanager
def _progress(what: str, unit: str) -> Iterator[Any]:
    """A counter on stderr. Work that ends within a second shows none, and does not pay for importing one."""
    start, done, bar = time.monotonic(), 0, None

    def advance(count: int) -> None:
        nonlocal done, bar
        done += count
        if bar is not None:
            bar.update(count)
        elif time.monotonic() > start + 1:
            from tqdm import tqdm

            pause = 0.2 if sys.stderr.isatty() else 5
            bar = stack.enter_context(
                tqdm(desc=what, unit=f" {unit}", unit_scale=True, initial=done, mininterval=pause)
            )

    with ExitStack() as stack:
        yield advance


def _print_table(rows: list[dict[str, Any]]) -> None:
    import pandas as pd

    print(pd.DataFrame(rows).to_string(index=False) if rows else "Nothing yet.")
