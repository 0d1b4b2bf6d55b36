"""Running work as Prefect tasks, locally or on a Dask cluster, without sending any row's data to the server."""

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
    """An error that replaces another, whose message might reveal the data in a row."""


def redact_errors(function: Callable[P, R]) -> Callable[P, R]:
    """Wrap a function so that its errors carry no row data, since Prefect sends an error's text to its server."""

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
        """Return the parameters to send to the server, with passwords removed. The run itself gets the originals."""
        told = super().serialize_parameters(parameters)
        return {name: without_password(value) if isinstance(value, str) else value for name, value in told.items()}

    def with_options(self, **options: Any) -> Flow:
        return privately_served(super().with_options(**options))


def privately_served(flow: Flow[P, R]) -> Flow[P, R]:
    """Decorate a flow, above `@flow`, so that with no API configured it starts a password-protected local server."""
    flow.__class__ = _PrivateFlow  # neither `@flow` nor `with_options` can be asked for a subclass
    return flow


def local_task(function: Callable[P, R]) -> Task[P, R]:
    """Make a Prefect task whose inputs, results and row data stay off the server. Transient I/O errors are retried."""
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
    """Return a task runner with a process for each core. They start on demand, and none outlives the flow."""
    return ProcessPoolTaskRunner(cpu_count(), initializer=end_with_parent)


@contextmanager
def task_runner(dask: str | None) -> Iterator[TaskRunner]:
    """Provide a task runner: the Dask cluster at address `dask`, else the current flow's, else local processes."""
    if not dask and (flow := FlowRunContext.get()):
        yield flow.task_runner
        return
    with _cluster(dask) if dask else local_workers() as runner:
        yield runner


@contextmanager
def cluster_executor(dask: str | None) -> Iterator[Executor | None]:
    """Provide an executor on the Dask cluster at `dask`, or None. Batches are too small to be Prefect tasks."""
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
