"""Running one job for each part of a cohort, on threads or on a cluster."""

import os
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from ccn_tasks.decision.jobs import in_order, run_now

R = TypeVar("R")


@dataclass(frozen=True)
class Workers:
    """Runs numbered jobs side by side.

    `hand_out` gives the workers a job, once. It returns a function that starts it for a number, as a future.
    """

    hand_out: Callable[[Callable[[int], Any]], Callable[[int], Any]]
    ahead: int  # jobs under way at once

    def each(self, job: Callable[[int], R], count: int) -> Generator[R, None, None]:
        """The job's result for each number below `count`, in order. A job may be run twice, if its worker dies."""
        start = self.hand_out(job)
        return in_order((start(at).result for at in range(count)), self.ahead - 1)

    def one(self, job: Callable[[], R]) -> R:
        """Run a single job on a worker, and return its result."""
        (result,) = self.each(lambda _: job(), 1)
        return result


HERE = Workers(lambda job: lambda at: run_now(partial(job, at)), 1)  # the calling thread


@contextmanager
def on_threads() -> Iterator[Workers]:
    """Workers that are threads of this process, one for each core."""
    with ThreadPoolExecutor(threads := os.cpu_count() or 1) as pool:
        yield Workers(lambda job: lambda at: pool.submit(job, at), 2 * threads)
