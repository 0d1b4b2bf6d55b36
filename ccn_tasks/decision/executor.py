"""Running a job on each batch or part of a cohort: in this thread, on several, or on a cluster."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
Wait = Callable[[], Any]  # waits for a job, and returns its result


@dataclass(frozen=True)
class Executor:
    """Runs a job on many items concurrently, with a bounded number in progress at once.

    `share` sends a job to the workers, once. It returns a function that starts the job on an item.
    """

    share: Callable[[Callable[[Any], Any]], Callable[[Any], Wait]]
    ahead: int  # the items that may be under way besides the one that is awaited

    def map(self, job: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
        """Yield the job's result for each item, in order. A job may be run twice, if its worker dies.

        After an error, or if the caller stops early, the jobs under way are waited for, so that none is still writing
        when the caller clears up.
        """
        start = self.share(job)
        waiting: deque[Wait] = deque()
        try:
            for item in items:
                waiting.append(start(item))
                if len(waiting) > self.ahead:
                    yield waiting.popleft()()
            while waiting:
                yield waiting.popleft()()
        except (Exception, GeneratorExit):
            for wait in waiting:
                with suppress(Exception):
                    wait()
            raise

    def run(self, job: Callable[[], R]) -> R:
        """Run a single job on a worker, and return its result."""
        (result,) = self.map(lambda _: job(), [None])
        return result


HERE = Executor(lambda job: lambda item: partial(job, item), 0)  # the calling thread


@contextmanager
def on_threads() -> Iterator[Executor]:
    """Provide, as a context manager, an executor that runs jobs on a pool with one thread for each core."""
    with ThreadPoolExecutor(threads := os.cpu_count() or 1) as pool:
        yield Executor(lambda job: lambda item: pool.submit(job, item).result, 2 * threads - 1)
