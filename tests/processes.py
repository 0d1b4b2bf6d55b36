"""Starting, watching and stopping the servers that tests use, all on loopback."""

import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import fsspec
import httpx

# As in the commands, which cannot set this once a test has imported Prefect.
os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"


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


@contextmanager
def object_store(monkeypatch):
    """S3, as moto serves it from a thread of this process."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "test", "secret": "test"}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server.start()
    try:
        yield fsspec.filesystem("s3")
    finally:
        server.stop()


def listed(api, kind, secret=None, **filters):
    """What a Prefect server holds of one kind, such as "artifacts" or "logs"."""
    login = tuple((secret or os.environ["PREFECT_API_AUTH_STRING"]).split(":"))
    found = []
    with httpx.Client(auth=login, timeout=60, trust_env=False) as client:
        while (
            page := client.post(f"{api}/{kind}/filter", json=filters | {"offset": len(found)}).raise_for_status().json()
        ):
            found += page
    return found


def train_in_threads(monkeypatch):
    """Gives the training flow a task runner with no processes to start."""
    from ccn_tasks.flows.training import train
    from prefect.task_runners import ThreadPoolTaskRunner

    monkeypatch.setattr(train, "task_runner", ThreadPoolTaskRunner(1))


def without_data_docs(monkeypatch):
    """Great Expectations still gates the tables, but writes no pages, which take most of its time."""
    from ccn_tasks.data.validation import checkpoint

    run = checkpoint.run
    monkeypatch.setattr(checkpoint, "run", lambda checks, *_report: run(checks))


def ungate(monkeypatch):
    """Saves all the time of Great Expectations, where a test is about something else."""
    monkeypatch.setattr("ccn_tasks.data.validation.checkpoint.run", lambda checks, *_report: [[] for _ in checks])


def without_reports(monkeypatch):
    """Saves the time of evaluating each retraining's bundle, where a test is about something else."""
    monkeypatch.setattr("ccn_tasks.operations.promotion.Attempt.write_report", lambda attempt, models: None)


def open_to_others(folder):
    """The files in a folder that another account could reach and read."""
    found = []
    for path in folder.iterdir() if folder.stat().st_mode & 0o011 else ():
        if path.is_dir():
            found += open_to_others(path)
        elif path.stat().st_mode & 0o044 and path.stat().st_size:
            found.append(path)
    return found
