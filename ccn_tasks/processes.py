"""Jobs in a process for each core, none of which outlives the one that started it."""

import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

Job = Callable[[], Any]


def in_processes(jobs: Sequence[Job]) -> Iterator[tuple[int, Any]]:
    """Each job's position and result, as it finishes."""
    from joblib import Parallel, cpu_count, delayed

    workers = max(1, min(len(jobs), cpu_count()))
    pool = Parallel(workers, return_as="generator_unordered", max_nbytes=None, initializer=end_with_parent)
    return pool(delayed(_numbered)(at, job) for at, job in enumerate(jobs))


def end_with_parent() -> None:
    """Have this worker end when the process that started it does, even if that one is killed."""
    parent = multiprocessing.parent_process()

    def watch() -> None:
        while parent and os.getppid() == parent.pid:  # joblib's workers have no handle on their parent to wait for
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _numbered(at: int, job: Job) -> tuple[int, Any]:
    return at, job()
