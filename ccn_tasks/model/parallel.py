"""Fitting the folds side by side."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa

R = TypeVar("R")


def in_threads(jobs: Sequence[Callable[[], R]]) -> list[R]:
    """Run the jobs in threads, and return their results in order. Each must use one thread and its own random state."""
    workers = min(len(jobs), pa.cpu_count())  # which obeys OMP_NUM_THREADS, as a worker process sets it
    if workers < 2:
        return [job() for job in jobs]
    pool = ThreadPoolExecutor(workers)
    try:
        return list(pool.map(lambda job: job(), jobs))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl+C should not wait for the jobs still queued
