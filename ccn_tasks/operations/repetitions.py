"""The tasks that are mapped over a run's repetitions, and Prefect's cache of their fits."""

import base64
import json
from collections.abc import Iterator, Mapping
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
from ccn_tasks.operations.dispatch import discreet, local_task, task_runner
from ccn_tasks.pipeline import stages, staleness
from ccn_tasks.pipeline.prepared import Prepared
from ccn_tasks.pipeline.stages import Plan, Repetition
from ccn_tasks.settings import Settings

PLAIN_JSON: JSONSerializer = JSONSerializer(object_encoder=None, object_decoder=None)


class ByKey(CachePolicy):
    """Caches a task by its argument `key`."""

    def compute_key(self, task_ctx: Any, inputs: dict[str, Any], flow_parameters: Any, **kwargs: Any) -> str:
        return inputs["key"]


@task(cache_policy=ByKey(), result_serializer=PLAIN_JSON, task_run_name="train-{repetition}", log_prints=False)
@discreet
def train_repetition(repetition: Repetition, sample: Sample, settings: Settings, key: str) -> str:
    """The fit's bytes, in Base64."""
    return base64.b64encode(stages.fit(sample, settings)).decode()


@local_task
def evaluate_repetition(plan: Plan, repetition: int, model: bytes, rows: Any) -> Any:
    return stages.judge(plan, repetition, model, rows)


def train(plan: Plan, data: Prepared, samples: Mapping[Repetition, Sample], folder: Path) -> Path:
    """Map `train_repetition` over the samples that the run's cache has no fit of. Returns the folder of models.

    A worker may be on another machine, so it only hands its fit back. The cache is read and written here.
    """
    cache, models = folder.absolute() / "cache", folder / "models"
    cache.mkdir(mode=0o700, exist_ok=True)
    stages.guard(models, data.folder)
    store = ResultStore(result_storage=LocalFileSystem(basepath=str(cache)), serializer=PLAIN_JSON)
    basis = staleness.basis("train", plan)
    keys = {at: f"{at}-{storage.fingerprint(basis, data.facts)}" for at in samples}
    wanted = [at for at, key in keys.items() if not _holds(cache / key)]

    cached = train_repetition.with_options(result_storage=cache)
    for at in (at for at in samples if at not in wanted):
        stages.keep_model(base64.b64decode(cached(at, samples[at], plan.settings, keys[at])), models, at, data)
    fits = _mapped(
        train_repetition.with_options(cache_policy=NO_CACHE, persist_result=False),
        plan,
        repetition=wanted,
        sample=[samples[at] for at in wanted],
        settings=unmapped(plan.settings),
        key=[keys[at] for at in wanted],
    )
    for at, fit in stages.progress(fits, "Training", len(samples), len(samples) - len(wanted)):
        for stale in cache.glob(f"{at}-*"):
            stale.unlink()
        store.write(fit, keys[at])
        (cache / keys[at]).chmod(0o600)
        stages.keep_model(base64.b64decode(fit), models, at, data)
    return models


def evaluate(plan: Plan, data: Prepared, models: Path) -> dict[int, Any]:
    """Map `evaluate_repetition` over the repetitions."""
    rows = stages.judged_rows(plan, data)
    judged = _mapped(
        evaluate_repetition.with_options(task_run_name="evaluate-{repetition}"),
        plan,
        plan=unmapped(plan),
        repetition=list(rows),
        model=[stages.model_path(models, at).read_bytes() for at in rows],
        rows=list(rows.values()),
    )
    return dict(stages.progress(judged, "Evaluating", len(rows)))


def _mapped(work: Task, plan: Plan, /, **parameters: Any) -> Iterator[tuple[Any, Any]]:
    """Each repetition and its result, as it finishes."""
    with task_runner(plan.dask) as runner:
        # If the API is Prefect's temporary server, a worker that is not told of it starts another.
        api = PREFECT_API_URL.value() or str(get_client(sync_client=True).api_url)
        with temporary_settings({PREFECT_API_URL: api}):
            repetitions = dict(zip(runner.map(work, parameters), parameters["repetition"], strict=True))
        for future in as_completed(list(repetitions)):
            yield repetitions[future], future.result()


def _holds(entry: Path) -> bool:
    """Whether an entry is whole, and plain JSON. Prefect would use any serializer that it names, even pickle."""
    try:
        return json.loads(entry.read_bytes())["metadata"]["serializer"] == PLAIN_JSON.model_dump()
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return False
