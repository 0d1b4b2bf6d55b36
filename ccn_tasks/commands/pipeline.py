"""The commands that run flows, DVC stages and stores."""

import logging
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ccn_tasks.commands.console import describe, picked, print_outcomes, print_table, unsupported_lines

if TYPE_CHECKING:
    from ccn_tasks.operations.store import Store


def run(options: Namespace) -> None:
    """Run the training flow, and print its metrics."""
    from ccn_tasks.pipeline.plans import make_plan
    from ccn_tasks.settings import Settings

    given = {"table": options.table, "repetitions": options.repetitions, "settings": picked(options, Settings)}
    given |= {"first_seed": options.first_seed, "dask": options.dask, "query": options.query}
    if not options.source.startswith("block:"):
        make_plan(options.source, **given)  # report a mistake in the study file before a server is started
    output = options.output or str(Path("runs", Path(options.source).stem.replace(":", "-")))
    with _prefect("ccn_tasks.flows.training", "ccn_tasks.pipeline.evaluators", "great_expectations"):
        from ccn_tasks.flows.training import train
        from ccn_tasks.pipeline.evaluators import metrics_table

        metrics = train(options.source, output, **given)
    if "benchmark" in metrics:
        print(
            f"{metrics['benchmark'].upper()}, {metrics['data']} data, {metrics['repetitions']} repetitions, test rows"
        )
    else:
        describe(metrics["study"], metrics["study"]["covariates"])
        print_outcomes(metrics["study"]["outcome_types"])
        print(*metrics["verdict"]["lines"], sep="\n")
    print_table(metrics_table(metrics))
    print(f"Wrote {'' if 'benchmark' in metrics else 'report.html, '}metrics.json, bundle/ and scores.csv to {output}")


def data(options: Namespace) -> None:
    """Write the raw IHDP and EDU benchmark tables, which data.dvc pins, to the folder `data`."""
    from ccn_tasks.datasets.raw_tables import write_raw

    ihdp, edu = write_raw(Path("data"))
    print(f"Wrote {ihdp} (real covariates) and {edu} (stand-in data)")


def stage(options: Namespace) -> None:
    """Run one stage of dvc.yaml."""
    from ccn_tasks.pipeline.versioning import run_stage

    run_stage(options.stage, options.dataset)


def serve(options: Namespace) -> None:
    """Retrain and score on the study's schedules, until stopped."""
    from ccn_tasks.operations.deployments import serve_study
    from ccn_tasks.pipeline.server import prefect_api, secret_file
    from ccn_tasks.study import read_study

    study = read_study(options.study)
    with prefect_api(options.port) as url:
        from ccn_tasks.flows.unattended import retrain, score_inbox

        print(f"Serving {options.study} through {url}. Press Ctrl+C to stop.", flush=True)
        if (kept := secret_file(url)) and kept.exists():
            print(f"The server's password is in {kept}", flush=True)
        serve_study(options.study, study, retrain, score_inbox)


def retrain(options: Namespace) -> None:
    """Run one retraining now."""
    with _prefect("ccn_tasks.flows.unattended"):
        from ccn_tasks.flows import unattended

        result = unattended.retrain(options.study)
    print(f"{result['outcome'].capitalize()} {result.get('bundle', 'retraining')}: {result['reason']}.")
    if result.get("report"):
        print(f"Its report is {result['report']}")
    for note in result.get("notes", ()):
        print(f"Note: {note}")


def inbox(options: Namespace) -> None:
    """Score the inbox's new files now."""
    with _prefect("ccn_tasks.flows.unattended"):
        from ccn_tasks.flows.unattended import score_inbox

        results = score_inbox(options.study)
    for result in results:
        lines = [f"Following the study's policy: {result['policy']}"] if result.get("policy") else []
        lines += unsupported_lines(result.get("totals", {})) + result.get("notes", [])
        print(f"{result['file']}: {result['status']}", *lines, sep="\n  ")
    if not results:
        print("No new files.")


def review(options: Namespace) -> None:
    """Compare the predictions and decisions for scored cohorts with their real outcomes, and print a summary."""
    with _prefect("ccn_tasks.flows.unattended"):
        from ccn_tasks.flows import unattended
        from ccn_tasks.operations.monitoring import summary

        print_table(summary(unattended.review(options.study, options.outcomes, options.query)))


def history(options: Namespace) -> None:
    """List each retraining, and each switch of the current bundle."""
    store = _store(options.study)
    events = [
        (entry["time"], entry["bundle"], f"made current ({entry['action']})") for entry in store.records("history")
    ]
    events += [
        (entry["time"], entry["bundle"], f"{entry['outcome']}: {entry['reason']}")
        for entry in store.records("attempts")
    ]
    print_table([{"time": time[:19], "bundle": bundle, "event": event} for time, bundle, event in sorted(events)])


def rollback(options: Namespace) -> None:
    """Make an earlier bundle current, in the study's MLflow registry too."""
    from ccn_tasks.operations.store import is_store
    from ccn_tasks.operations.tracking import track
    from ccn_tasks.study import read_study

    print(f"The current bundle is now {_store(options.study).roll_back(options.to)}")
    if not is_store(options.study) and (registered := track(read_study(options.study))):
        print(registered.get("skipped") or "In MLflow it is version {version} of {model}".format(**registered))


def _store(location: str) -> "Store":
    from ccn_tasks.operations.store import Store, is_store
    from ccn_tasks.study import read_study

    return Store(location if is_store(location) else read_study(location).operations.store)


@contextmanager
def _prefect(*modules: str) -> Iterator[None]:
    """Provide a Prefect API for one flow, and keep Prefect's tracebacks off the console: the command reports errors."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    from ccn_tasks.pipeline.server import prefect_api

    print("Starting the flow", file=sys.stderr)
    with prefect_api(preload=modules):
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        yield
