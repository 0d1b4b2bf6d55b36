"""A time limit for a scheduled run. Without one, a run that hung would hold up every later one."""

import errno
import faulthandler
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from prefect import runtime
from prefect.utilities.timeout import timeout

from ccn_tasks.study import DURATION

GRACE = 60  # seconds for a deployment's run to clear up, after which its process is ended
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def seconds_in(text: str) -> int | None:
    """Return the number of seconds in a duration such as `30s`, `5m`, `2h` or `1d`, or None for other text."""
    duration = re.fullmatch(DURATION, text.strip())
    return int(duration[1]) * _SECONDS[duration[2]] if duration else None


@contextmanager
def time_limit(limit: str, name: str) -> Iterator[None]:
    """Raise `TimeoutError` if the block takes longer than `limit`. `name` says which limit that is.

    A flow's own `timeout_seconds` is fixed before the flow can read its study, so this uses the same means directly.
    """
    seconds = seconds_in(limit)
    assert seconds
    deadline = time.monotonic() + seconds
    # An exception cannot stop native code, or a thread that the run waits for. A deployment has a process to itself.
    if is_deployed := bool(runtime.deployment.id):
        faulthandler.dump_traceback_later(seconds + GRACE, exit=True, file=sys.__stderr__ or 2)
    try:
        with timeout(seconds):
            yield
    except Exception:
        if time.monotonic() < deadline:  # after it, a driver may report the interruption as an error of its own
            raise
        raise TimeoutError(errno.ETIMEDOUT, f"The run was stopped after {limit}, which is {name}.") from None
    finally:
        if is_deployed:
            faulthandler.cancel_dump_traceback_later()
