"""A password-protected Prefect server on loopback, for users who have none. It ends with the process that began it."""

import atexit
import gc
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from importlib import import_module
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import getproxies_environment

from filelock import FileLock

from ccn_tasks import storage
from ccn_tasks.errors import InputError, quote

HOST = "127.0.0.1"
START_SECONDS = 300
_LOOPBACK = (HOST, "localhost")
_STARTING = threading.Lock()


@contextmanager
def prefect_api(port: int | None = None, *, preload: Sequence[str] = ()) -> Iterator[str]:
    """Provide the URL of the configured Prefect API, or start a local server for the block and provide its URL.

    With a `port`, the local server also runs the scheduler and the UI. The modules in `preload` are imported while it
    starts.
    """
    from prefect import settings

    with ExitStack() as stack:
        stack.enter_context(_environment(_without_proxy()))
        if url := settings.PREFECT_API_URL.value():
            secret = settings.PREFECT_API_AUTH_STRING.value() or _served_secret(url)
        else:
            secret = f"ccn:{secrets.token_urlsafe(32)}"
            url = stack.enter_context(_server(port, secret, preload))
        if secret:
            stack.enter_context(_environment({"PREFECT_API_URL": url, "PREFECT_API_AUTH_STRING": secret}))
        yield url


@contextmanager
def in_place_of_the_temporary_server() -> Iterator[None]:
    """If no Prefect API is configured, start a password-protected local server, which runs until the process exits.

    Prefect would otherwise start its own temporary server, which is open to every local account.
    """
    from prefect import settings
    from prefect.context import FlowRunContext

    with _STARTING:
        needed = not settings.PREFECT_API_URL.value() and not FlowRunContext.get()
        if needed and not os.environ.get("PREFECT_API_URL"):
            atexit.register((stack := ExitStack()).close)
            stack.enter_context(prefect_api())
    # Settings that the caller has made temporary hide the global ones.
    names = ("PREFECT_API_URL", "PREFECT_API_AUTH_STRING") if needed else ()
    with settings.temporary_settings({getattr(settings, name): os.environ.get(name) for name in names}):
        yield


def secret_file(url: str) -> Path | None:
    """Return the path of the file where `ccn serve` keeps the password for this URL, or None if it is not loopback."""
    from prefect import settings

    address = urlsplit(url)
    if address.hostname not in _LOOPBACK:
        return None
    return settings.PREFECT_HOME.value() / f"ccn-server-{address.port}.secret"


def _served_secret(url: str) -> str | None:
    kept = secret_file(url)
    return kept.read_text() if kept and kept.exists() else None


@contextmanager
def _server(port: int | None, secret: str, preload: Sequence[str]) -> Iterator[str]:
    from prefect import settings

    chosen = _free_port(port)
    url = f"http://{HOST}:{chosen}/api"
    home = settings.PREFECT_HOME.value()
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    environment = os.environ | {
        "PREFECT_API_URL": url,
        "PREFECT_API_AUTH_STRING": secret,
        "PREFECT_SERVER_API_AUTH_STRING": secret,
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": url.removesuffix("/api"),
    }
    command = [sys.executable, "-m", __name__, str(chosen), "full" if port else "brief"]
    with (
        (log := home / "ccn-server.log").open("ab") as output,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
            umask=0o077,  # for its database
        ) as server,
        ExitStack() as stack,
    ):
        with FileLock(home / "ccn-server.lock"):  # the first start migrates the database, which two must not do at once
            assert server.stdin
            server.stdin.write(b"go\n")
            server.stdin.flush()
            for module in preload:
                import_module(module)
            deadline = time.monotonic() + START_SECONDS
            while not _answers(chosen):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise InputError(f"The local Prefect server did not start. See {quote(log)}.")
                time.sleep(0.05)
        if port and (kept := secret_file(url)):
            kept.unlink(missing_ok=True)  # or the new file would take its mode
            with storage.atomic_file(kept) as unfinished:
                unfinished.touch(0o600)
                unfinished.write_text(secret)
            stack.callback(kept.unlink, missing_ok=True)
        stack.callback(drain_workers)
        yield url


def _free_port(port: int | None) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port or 0))
        except OSError as error:
            raise InputError(
                f"Port {port} is not free ({error.strerror}). Give --port, or set PREFECT_API_URL."
            ) from None
        return probe.getsockname()[1]


def _without_proxy() -> dict[str, str]:
    """Return the environment variables that keep loopback requests, and the password in them, away from any proxy."""
    direct = getproxies_environment().get("no", "")
    if direct == "*":
        return {}
    return dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(filter(None, [direct, *_LOOPBACK])))


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Set environment variables for a block, and reload Prefect's global settings from them.

    Prefect's own threads see only the global settings, and without these would start a server that has no password.
    """
    from prefect.context import refresh_global_settings_context

    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    refresh_global_settings_context()
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
        refresh_global_settings_context()


def _answers(port: int) -> bool:
    connection = HTTPConnection(HOST, port, timeout=5)
    try:
        connection.request("GET", "/api/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


def drain_workers() -> None:
    """Send the events and logs that Prefect still has queued, and close its connections for them."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    for worker in (EventsWorker, APILogWorker):
        worker.drain_all(timeout=10)


def _serve(port: int, full: bool) -> None:
    gc.disable()  # what the imports build stays for good, so looking through it for rubbish is time lost
    import uvicorn
    from prefect.server.api.server import create_app

    app = create_app(ephemeral=not full)
    gc.freeze()
    gc.enable()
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
