"""Running jobs side by side and taking their results in order, with only a few under way at once."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

R = TypeVar("R")
Submit = Callable[[Callable[[], Any]], Any]  # starts a job, and returns something with a `result` method


def run_now(job: Callable[[], Any]) -> Future:
    """The `Submit` that runs a job in the calling thread."""
    future: Future = Future()
    future.set_result(job())
    return future


class BatchRunner(NamedTuple):
    """Where the model is run on each batch, and how many batches may be read ahead of the one that is awaited."""

    submit: Submit
    ahead: int


ONE_BY_ONE = BatchRunner(run_now, 0)


def in_order(started: Iterable[Callable[[], R]], ahead: int) -> Generator[R, None, None]:
    """The results of jobs, with at most `ahead` more under way than the one that is awaited.

    Taking an item of `started` starts a job, and calling the item waits for its result. After an error, or if the
    caller stops early, the jobs under way are waited for, so that none is still writing when the caller clears up.
    """
    waiting: deque[Callable[[], R]] = deque()
    try:
        for wait in started:
            waiting.append(wait)
            if len(waiting) > ahead:
                yield waiting.popleft()()
        while waiting:
            yield waiting.popleft()()
    except (Exception, GeneratorExit):
        for wait in waiting:
            with suppress(Exception):
                wait()
        raise
