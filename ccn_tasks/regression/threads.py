"""Using several cores without changing any result."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from joblib import cpu_count

T = TypeVar("T")


def side_by_side(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """The jobs' results, in order. Each must keep to one thread and share no random state with another."""
    if len(jobs) < 2 or cpu_count() < 2:
        return [job() for job in jobs]
    pool = ThreadPoolExecutor(min(len(jobs), cpu_count()))
    try:
        return list(pool.map(lambda job: job(), jobs))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl+C should not wait for the jobs still queued
