"""Serving a study's two scheduled deployments from one process."""

import re
from pathlib import Path, PurePath
from typing import Any

from prefect import Flow, serve
from prefect.deployments import run_deployment
from prefect.schedules import Cron, Interval, Schedule
from prefect.types.entrypoint import EntrypointType

from ccn_tasks import storage
from ccn_tasks.errors import InputError, quote
from ccn_tasks.operations.limits import seconds_in
from ccn_tasks.operations.store import Store
from ccn_tasks.study import Study

MOST_RUNS = 3  # at once, which bounds memory when runs fall behind their schedule


def schedule(text: str) -> Schedule:
    """Return a Prefect schedule from an interval such as `30s`, `5m`, `2h` or `1d`, or from a cron line in UTC."""
    if seconds := seconds_in(text):
        return Interval(seconds)
    try:
        return Cron(text)
    except ValueError:
        raise InputError(
            f"A schedule is an interval such as 5m or a cron line, but {quote(text)} is neither."
        ) from None


def serve_study(location: str, study: Study, retrain: Flow, score: Flow) -> None:
    """Run the study's retraining and scoring flows on schedule until stopped. If it has no bundle, train at once."""
    location = location if storage.is_url(location) else str(Path(location).absolute())
    # Two studies may both be called study.yaml.
    name = f"{re.sub('[^A-Za-z0-9]+', '-', PurePath(location).stem)}-{storage.fingerprint(location)[:6]}"
    if not storage.is_url(study.operations.inbox):
        Path(study.operations.inbox).mkdir(parents=True, exist_ok=True)
    deployments: list[Any] = [
        each.to_deployment(
            name, schedule=schedule(when), parameters={"study": location}, entrypoint_type=EntrypointType.MODULE_PATH
        )
        for each, when in ((retrain, study.operations.retrain_every), (score, study.operations.score_every))
    ]
    if Store(study.operations.store).head() is None:
        run_deployment(deployments[0].apply(), timeout=0)
    serve(*deployments, print_starting_message=False, limit=MOST_RUNS)
