"""Holding numerical libraries to one thread."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from threadpoolctl import threadpool_limits

_lock, _restore, _users = threading.Lock(), ExitStack(), 0


@contextmanager
def one_thread() -> Iterator[None]:
    """The tensors are too small to gain from threads, and sums then come out the same on any size of machine.

    The limits belong to the process, so they hold until the last of any concurrent fits has ended.
    """
    global _users
    with _lock:
        if not _users:
            _restore.callback(torch.set_num_threads, torch.get_num_threads())
            _restore.enter_context(threadpool_limits(1))
        torch.set_num_threads(1)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _restore.close()
