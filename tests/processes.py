"""Starting, watching and stopping the servers that tests use, all on loopback."""

import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return found


@contextmanager
def running(*command, **options):
    process = subprocess.Popen([str(part) for part in command], start_new_session=True, **options)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def listed(api, kind, **filters):
    """What a Prefect server holds of one kind, such as "artifacts" or "logs"."""
    found = []
    while page := httpx.post(
        f"{api}/{kind}/filter", json=filters | {"offset": len(found)}, timeout=60, trust_env=False
    ).json():
        found += page
    return found
