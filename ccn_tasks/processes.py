"""Running jobs in worker processes, one for each core, which end when their parent process does."""

import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

R = TypeVar("R")


def in_processes(jobs: Sequence[Callable[[], R]]) -> Iterator[tuple[int, R]]:
    """Run the jobs in worker processes, and yield each job's position and result in the order that they finish."""
    from joblib import Parallel, cpu_count, delayed

    workers = max(1, min(len(jobs), cpu_count()))
    pool = Parallel(workers, return_as="generator_unordered", max_nbytes=None, initializer=end_with_parent)
    return pool(delayed(_numbered)(position, job) for position, job in enumerate(jobs))


def progress(results: Iterable[R], label: str, total: int, reused: int = 0) -> Iterable[R]:
    """Wrap the results in a progress bar that counts models. The bar starts at `reused`, the number already trained."""
    from tqdm import tqdm

    label = f"{label} ({reused} reused)" if reused else label
    return tqdm(results, label, total, initial=reused, unit="model", file=sys.stderr, mininterval=1)


def end_with_parent() -> None:
    """Have this worker end when the process that started it does, even if that one is killed."""
    parent = multiprocessing.parent_process()

    def watch() -> None:
        while parent and os.getppid() == parent.pid:  # joblib's workers have no handle on their parent to wait for
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _numbered(position: int, job: Callable[[], R]) -> tuple[int, R]:
    return position, job()
