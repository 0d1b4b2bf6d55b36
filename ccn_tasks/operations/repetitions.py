"""The tasks that are mapped over a run's repetitions, and Prefect's cache of their fits."""

import base64
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from prefect import Task, get_client, task, unmapped
from prefect.cache_policies import NO_CACHE, CachePolicy
from prefect.filesystems import LocalFileSystem
from prefect.futures import as_completed
from prefect.results import ResultStore
from prefect.serializers import JSONSerializer
from prefect.settings import PREFECT_API_URL, temporary_settings

from ccn_tasks import storage
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.operations.dispatch import local_task, redact_errors, task_runner
from ccn_tasks.pipeline import staleness
from ccn_tasks.pipeline.plans import Plan
from ccn_tasks.pipeline.prepared import Prepared, Repetition, model_path
from ccn_tasks.pipeline.stages import train
from ccn_tasks.processes import progress
from ccn_tasks.settings import Settings

PLAIN_JSON: JSONSerializer = JSONSerializer(object_encoder=None, object_decoder=None)


class ByKey(CachePolicy):
    """A Prefect cache policy that uses the task's argument `key` as the cache key."""

    def compute_key(self, task_ctx: Any, inputs: dict[str, Any], flow_parameters: Any, **kwargs: Any) -> str:
        return inputs["key"]


@task(cache_policy=ByKey(), result_serializer=PLAIN_JSON, task_run_name="train-{repetition}", log_prints=False)
@redact_errors
def train_repetition(repetition: Repetition, sample: Sample, settings: Settings, key: str) -> str:
    """Train one model, and return its bytes in Base64."""
    return base64.b64encode(train.fit(sample, settings)).decode()


@local_task
def evaluate_repetition(plan: Plan, repetition: int, model: bytes, rows: Any) -> Any:
    """Evaluate one model on its test rows."""
    from ccn_tasks.pipeline.stages.evaluate import evaluate_model  # a retraining has no use for its imports

    return evaluate_model(plan, repetition, model, rows)


def train_all(plan: Plan, data: Prepared, samples: Mapping[Repetition, Sample], folder: Path) -> Path:
    """Train a model for each sample, reusing any fit in the run's cache, and return the folder of saved models.

    A worker may be on another machine, so it only returns its fit. This process reads and writes the cache.
    """
    cache = folder.absolute() / "cache"
    cache.mkdir(mode=0o700, exist_ok=True)
    models = folder / "models"
    storage.make_folder(models, source=data.folder)
    store = ResultStore(result_storage=LocalFileSystem(basepath=str(cache)), serializer=PLAIN_JSON)
    version = storage.fingerprint(data.facts, asdict(plan.settings), staleness.code_version("train"))
    keys = {repetition: f"{repetition}-{version}" for repetition in samples}
    reused = [repetition for repetition in samples if _is_usable(cache / keys[repetition])]
    missing = [repetition for repetition in samples if repetition not in reused]

    from_cache = train_repetition.with_options(result_storage=cache)
    for repetition in reused:
        model = from_cache(repetition, samples[repetition], plan.settings, keys[repetition])
        train.save_model(base64.b64decode(model), models, repetition, data)
    fits = _map(
        train_repetition.with_options(cache_policy=NO_CACHE, persist_result=False),
        plan.dask,
        repetition=missing,
        sample=[samples[repetition] for repetition in missing],
        settings=unmapped(plan.settings),
        key=[keys[repetition] for repetition in missing],
    )
    for repetition, model in progress(fits, "Training", len(samples), len(reused)):
        for stale in cache.glob(f"{repetition}-*"):
            stale.unlink()
        store.write(model, keys[repetition])
        (cache / keys[repetition]).chmod(0o600)
        train.save_model(base64.b64decode(model), models, repetition, data)
    return models


def evaluate_all(plan: Plan, data: Prepared, models: Path) -> dict[int, Any]:
    """Map `evaluate_repetition` over the repetitions, and return each one's result."""
    tables = data.evaluation_rows(plan.repetitions, plan.settings.seed)
    results = _map(
        evaluate_repetition.with_options(task_run_name="evaluate-{repetition}"),
        plan.dask,
        plan=unmapped(plan),
        repetition=list(tables),
        model=[model_path(models, repetition).read_bytes() for repetition in tables],
        rows=list(tables.values()),
    )
    return dict(progress(results, "Evaluating", len(tables)))


def _map(work: Task, dask: str | None, /, **parameters: Any) -> Iterator[tuple[Any, Any]]:
    """Map a task over the repetitions, and yield each repetition with its result as it finishes."""
    with task_runner(dask) as runner:
        # If the API is Prefect's temporary server, a worker that is not told of it starts another.
        api = PREFECT_API_URL.value() or str(get_client(sync_client=True).api_url)
        with temporary_settings({PREFECT_API_URL: api}):
            repetitions = dict(zip(runner.map(work, parameters), parameters["repetition"], strict=True))
        for future in as_completed(list(repetitions)):
            yield repetitions[future], future.result()


def _is_usable(entry: Path) -> bool:
    """Return whether a cache entry is complete and plain JSON. Prefect would use any serializer named, even pickle."""
    try:
        return json.loads(entry.read_bytes())["metadata"]["serializer"] == PLAIN_JSON.model_dump()
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return False
