"""Holding numerical libraries to one thread, so that no result depends on the number of cores."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import threadpool_limits

_lock = threading.Lock()
_restore = ExitStack()
_users = 0


@contextmanager
def one_thread() -> Iterator[None]:
    """Hold numerical libraries to one thread, so that sums come out the same on any size of machine.

    The limits belong to the process, so they hold until the last of any concurrent fits has ended.
    """
    global _users
    with _lock:
        torch = sys.modules.get("torch")  # a machine that only scores lacks it
        if not _users:
            if torch:
                _restore.callback(torch.set_num_threads, torch.get_num_threads())
            _restore.enter_context(threadpool_limits(1))
        if torch:
            torch.set_num_threads(1)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _restore.close()
