"""Running work as Prefect tasks: in local processes or on Dask, and without telling the server about anyone's rows."""

import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from joblib import cpu_count
from prefect import Task, runtime, task
from prefect.cache_policies import NO_CACHE
from prefect.futures import as_completed
from prefect.task_runners import ProcessPoolTaskRunner

from ccn_tasks.decision.scores import Submit
from ccn_tasks.errors import InputError
from ccn_tasks.stages import Job, Run

P = ParamSpec("P")
R = TypeVar("R")


def discreet(function: Callable[P, R]) -> Callable[P, R]:
    """Prefect sends an error's text to its server. This swaps it for one that shows no rows."""

    @wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except InputError as error:
            failure: Exception = error.withheld()
            local = error.detail
        except OSError as error:
            failure, local = OSError(error.errno, error.strerror or type(error).__name__, error.filename), str(error)
        except Exception as error:
            where = "".join(traceback.format_tb(error.__traceback__))
            failure, local = RuntimeError(f"{type(error).__name__}, with its text withheld, at:\n{where}"), repr(error)
        if runtime.deployment.id or isinstance(failure, RuntimeError):
            print(local, file=sys.stderr)
        raise failure

    return guarded


def local_task(function: Callable[P, R]) -> Task[P, R]:
    """A task whose inputs, results and errors stay off the server. The stages keep their own finished work."""
    return task(cache_policy=NO_CACHE, persist_result=False, log_prints=False)(discreet(function))


@local_task
def run_job(job: Job) -> Any:
    return job()


@contextmanager
def _runner(dask: str | None, jobs: int) -> Iterator[Any]:
    if not dask:
        with ProcessPoolTaskRunner(min(jobs, cpu_count()), initializer=_die_with_parent) as pool:
            yield pool
        return
    try:
        from prefect_dask import DaskTaskRunner
    except ImportError:
        raise InputError('A Dask cluster needs the "dask" extra of ccn-tasks, which is not installed.') from None
    with DaskTaskRunner(address=dask) as cluster:
        try:
            cluster.client  # noqa: B018  (connects)
        except OSError:
            raise InputError(f"There is no answer from the Dask scheduler at {dask}.") from None
        yield cluster


def as_tasks(name: str, dask: str | None) -> Run:
    """Runs jobs side by side, each as a task of this name."""
    named = run_job.with_options(name=name)

    def run(jobs: list[Job]) -> Iterator[tuple[int, Any]]:
        if len(jobs) < 2 and not dask:
            yield from enumerate(map(named, jobs))
            return
        with _runner(dask, len(jobs)) as runner:
            positions = {runner.submit(named, {"job": job}): at for at, job in enumerate(jobs)}
            for future in as_completed(list(positions)):
                yield positions[future], future.result()

    return run


@contextmanager
def partitions(dask: str | None) -> Iterator[Submit | None]:
    """A way to send a cohort's batches to the cluster, if there is one."""
    if not dask:
        yield None
        return
    with _runner(dask, 0) as runner:
        named = run_job.with_options(name="score_partition")
        yield lambda job: runner.submit(named, {"job": job})


def _die_with_parent() -> None:
    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
