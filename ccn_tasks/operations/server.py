"""A Prefect server on loopback, for users who have none. It ends with the process that started it."""

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection

from filelock import FileLock

from ccn_tasks.errors import InputError, quote

HOST, START_SECONDS = "127.0.0.1", 300


@contextmanager
def prefect_api(port: int | None = None) -> Iterator[str]:
    """The configured API's address, or else a local server's. With a `port`, that has a scheduler and the UI."""
    from prefect import settings

    if url := settings.PREFECT_API_URL.value():
        yield url
        return
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port or 0))
        except OSError as error:
            raise InputError(
                f"Port {port} is not free ({error.strerror}). Give --port, or set PREFECT_API_URL."
            ) from None
        chosen = probe.getsockname()[1]
    url, home = f"http://{HOST}:{chosen}/api", settings.PREFECT_HOME.value()
    home.mkdir(parents=True, exist_ok=True)
    # By default any web page may call a Prefect API, and through it have a served deployment run.
    environment = os.environ | {
        "PREFECT_API_URL": url,
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": url.removesuffix("/api"),
    }
    command = [sys.executable, "-m", __name__, str(chosen), "full" if port else "brief"]
    with (
        (log := home / "ccn-server.log").open("ab") as output,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment, start_new_session=True
        ) as server,
    ):
        with FileLock(home / "ccn-server.lock"):  # the first start migrates the database, which two must not do at once
            assert server.stdin
            server.stdin.write(b"go\n")
            server.stdin.flush()
            deadline = time.monotonic() + START_SECONDS
            while not _answers(chosen):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise InputError(f"The local Prefect server did not start. See {quote(log)}.")
                time.sleep(0.2)
        os.environ["PREFECT_API_URL"] = url
        try:
            with settings.temporary_settings({settings.PREFECT_API_URL: url}):
                yield url
        finally:
            _drain()
            del os.environ["PREFECT_API_URL"]


def _answers(port: int) -> bool:
    connection = HTTPConnection(HOST, port, timeout=5)
    try:
        connection.request("GET", "/api/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


def _drain() -> None:
    """Send what is still queued, while there is a server to take it."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    for worker in (EventsWorker, APILogWorker):
        worker.drain_all(timeout=10)


def _serve(port: int, full: bool) -> None:
    import uvicorn
    from prefect.server.api.server import create_app

    app = create_app(ephemeral=not full)
    server = uvicorn.Server(uvicorn.Config(app, HOST, port, log_level="warning", timeout_graceful_shutdown=3))

    def watch() -> None:
        sys.stdin.read()
        server.should_exit = True
        time.sleep(10)
        os._exit(0)

    if sys.stdin.readline():
        threading.Thread(target=watch, daemon=True).start()
        server.run()


if __name__ == "__main__":
    _serve(int(sys.argv[1]), sys.argv[2] == "full")
    os._exit(0)
