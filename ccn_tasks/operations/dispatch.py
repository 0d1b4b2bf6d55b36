"""Running work as Prefect tasks, here or on a cluster, without telling the server about anyone's rows."""

import errno
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from joblib import cpu_count
from prefect import Flow, State, Task, runtime, task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.task_runners import ProcessPoolTaskRunner, TaskRunner

from ccn_tasks import storage
from ccn_tasks.data.files.sql.locations import without_password
from ccn_tasks.decision.executor import Executor, Wait
from ccn_tasks.errors import InputError, SetupError
from ccn_tasks.pipeline.server import in_place_of_the_temporary_server
from ccn_tasks.processes import end_with_parent

P = ParamSpec("P")
R = TypeVar("R")
RETRY_SECONDS = [1.0, 4.0, 15.0]
MIN_JOBS_AHEAD = 32  # jobs, so that a cluster which grows with its work has some to grow for
_PERMANENT_KINDS = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
_PERMANENT_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENAMETOOLONG, errno.EINVAL)


class RedactedError(RuntimeError):
    """Stands for an error whose text may show a row."""


def redact_errors(function: Callable[P, R]) -> Callable[P, R]:
    """Prefect sends an error's text to its server. This swaps it for one that shows no rows."""

    @wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            with storage.connection_errors():
                return function(*args, **kwargs)
        except RedactedError:
            raise
        except InputError as error:
            failure: Exception = error.withheld()
            whole = error.detail
        except OSError as error:
            builtin = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            failure = builtin(error.errno, error.strerror or type(error).__name__, error.filename)
            whole = str(error)
        except Exception as error:
            where = "".join(traceback.format_tb(error.__traceback__))
            failure = RedactedError(f"{type(error).__name__}, with its text withheld, at:\n{where}")
            whole = repr(error)
        if runtime.deployment.id or isinstance(failure, RedactedError):
            print(whole, file=sys.stderr)
        raise failure

    return guarded


class _PrivateFlow(Flow):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with in_place_of_the_temporary_server():
            return super().__call__(*args, **kwargs)

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """What the server is told of a run's parameters. The run itself gets them whole."""
        told = super().serialize_parameters(parameters)
        return {name: without_password(value) if isinstance(value, str) else value for name, value in told.items()}

    def with_options(self, **options: Any) -> Flow:
        return privately_served(super().with_options(**options))


def privately_served(flow: Flow[P, R]) -> Flow[P, R]:
    """A decorator, to go above `@flow`. Called with no API configured, the flow gets a server for its owner only."""
    flow.__class__ = _PrivateFlow  # neither `@flow` nor `with_options` can be asked for a subclass
    return flow


def local_task(function: Callable[P, R]) -> Task[P, R]:
    """A task whose inputs, results and errors stay off the server. It is retried after a transient fault of I/O."""
    return task(
        cache_policy=NO_CACHE,
        persist_result=False,
        log_prints=False,
        retries=len(RETRY_SECONDS),
        retry_delay_seconds=RETRY_SECONDS,
        retry_condition_fn=_is_transient,
    )(redact_errors(function))


def _is_transient(_task: Any, _run: Any, state: State) -> bool:
    error = state.data
    if not isinstance(error, OSError) or isinstance(error, _PERMANENT_KINDS):
        return False
    return error.errno not in _PERMANENT_CODES


def local_workers() -> ProcessPoolTaskRunner:
    """A process for each core, started when there is work for it. None outlives the flow."""
    return ProcessPoolTaskRunner(cpu_count(), initializer=end_with_parent)


@contextmanager
def task_runner(dask: str | None) -> Iterator[TaskRunner]:
    """The Dask cluster at this address, if there is one, and else the flow's own runner."""
    if not dask and (flow := FlowRunContext.get()):
        yield flow.task_runner
        return
    with _cluster(dask) if dask else local_workers() as runner:
        yield runner


@contextmanager
def cluster_executor(dask: str | None) -> Iterator[Executor | None]:
    """The Dask cluster at this address, if there is one. Batches and parts are too small to be Prefect tasks."""
    if not dask:
        yield None
        return
    with _cluster(dask) as cluster:
        client = cluster.client

        def share(job: Callable[[Any], Any]) -> Callable[[Any], Wait]:
            guarded = redact_errors(job)
            # Unlike what is scattered, the result of a task can be made again when the worker that held it dies.
            shared = client.submit(lambda: guarded, pure=False)
            # The item goes inside a function, or Dask would search it for futures and show it in its logs.
            return lambda item: client.submit(lambda job: job(item), shared, pure=False).result

        yield Executor(share, max(4 * sum(client.nthreads().values()), MIN_JOBS_AHEAD))


@contextmanager
def _cluster(address: str) -> Iterator[Any]:
    try:
        from prefect_dask import DaskTaskRunner
    except ImportError:
        raise SetupError('A Dask cluster needs the "dask" extra of ccn-tasks, which is not installed.') from None
    with DaskTaskRunner(address=address) as cluster:
        try:
            cluster.client  # noqa: B018  (connects)
        except OSError:
            raise SetupError(f"There is no answer from the Dask scheduler at {address}.") from None
        yield cluster
