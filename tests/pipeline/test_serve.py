"""The server that we start."""

import json
import os
import select
import signal
import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import httpx
import psutil
import pytest
from processes import free_port, listed, listening, running, wait_for
from studies import shop
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from ccn_tasks.operations.store import Store

pytestmark = pytest.mark.slow


def test_serve_trains_and_scores_on_schedule_and_calls_no_proxy(study_file, tmp_path):
    study = study_file(shop(300), settings={"steps": 20, "members": 2}, operations={"score_every": "15s"})
    port = free_port()
    store = Store(tmp_path / "store")
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("PREFECT_API") and not name.lower().endswith("_proxy")
    }
    environment |= {"PREFECT_HOME": str(tmp_path / "prefect"), "PREFECT_RUNNER_POLL_FREQUENCY": "2"}
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        environment |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://127.0.0.1:{proxy.getsockname()[1]}")

        def without_proxy(condition):
            assert not select.select([proxy], [], [], 0)[0]
            return condition

        with running("ccn", "serve", study, "--port", port, env=environment) as serving:
            wait_for(lambda: without_proxy((tmp_path / "inbox").exists()))
            shop(30).to_csv(tmp_path / "inbox" / "a.csv", index=False)
            wait_for(lambda: without_proxy(store.records("scored")))
            api = f"http://127.0.0.1:{port}/api"
            kept = tmp_path / "prefect" / f"ccn-server-{port}.secret"
            assert stat.S_IMODE(kept.stat().st_mode) == 0o600
            assert [len(each["schedules"]) for each in listed(api, "deployments", kept.read_text())] == [1, 1]
            completed = {"state": {"type": {"any_": ["COMPLETED"]}}, "tags": {"all_": ["auto-scheduled"]}}
            wait_for(lambda: listed(api, "flow_runs", kept.read_text(), flow_runs=completed))
            listeners = [each for each in psutil.net_connections() if each.status == "LISTEN"]
            assert {each.laddr.ip for each in listeners if each.laddr.port == port} == {"127.0.0.1"}
            serving.send_signal(signal.SIGKILL)
            wait_for(lambda: not listening(port))


@pytest.mark.xdist_group("prefect")
def test_the_api_lets_in_only_those_who_have_the_secret(prefect_server):
    for login in (None, ("ccn", "guess")):
        assert httpx.post(f"{prefect_server}/deployments/filter", auth=login, trust_env=False).status_code == 401


@pytest.mark.xdist_group("prefect")
@pytest.mark.parametrize("path", ["events/in", "events/out", "logs/out", "task_runs/subscriptions/scheduled"])
def test_so_do_the_websockets(prefect_server, path):
    def answer(token, subprotocols=("prefect",)):
        with connect(f"ws{prefect_server.removeprefix('http')}/{path}", subprotocols=subprotocols, proxy=None) as line:
            line.send(json.dumps({"type": "auth", "token": token}))
            return json.loads(line.recv(60))["type"]

    assert answer(os.environ["PREFECT_API_AUTH_STRING"]) == "auth_success"
    for token in (None, "ccn:guess"):
        with pytest.raises(ConnectionClosed):
            answer(token)
    with pytest.raises(InvalidStatus):
        answer(None, None)


@pytest.mark.xdist_group("prefect")
def test_another_command_of_the_owner_finds_the_secret_in_every_thread(prefect_server):
    from prefect import settings
    from prefect.context import refresh_global_settings_context

    from ccn_tasks.pipeline.server import prefect_api

    secret = os.environ.pop("PREFECT_API_AUTH_STRING")
    try:
        with prefect_api(), ThreadPoolExecutor(1) as thread:
            assert thread.submit(settings.PREFECT_API_AUTH_STRING.value).result() == secret
    finally:
        os.environ["PREFECT_API_AUTH_STRING"] = secret
        refresh_global_settings_context()


@pytest.mark.xdist_group("prefect")
def test_a_flow_that_is_called_with_no_api_gets_our_server(prefect_server, monkeypatch, shop_bundle, tmp_path):
    from ccn_tasks.flows.scoring import score
    from prefect import settings
    from prefect.context import refresh_global_settings_context
    from prefect.server.api.server import SubprocessASGIServer

    from ccn_tasks.pipeline import server

    secret = os.environ["PREFECT_API_AUTH_STRING"]
    started = []
    at_exit = []
    shop(30).to_csv(cohort := tmp_path / "cohort.csv", index=False)
    with monkeypatch.context() as patch:
        for name in ("PREFECT_API_URL", "PREFECT_API_AUTH_STRING"):
            patch.delenv(name)
        refresh_global_settings_context()
        patch.setattr(SubprocessASGIServer, "start", None)
        # The session's server stands for the one that would be started.
        patch.setattr(server.secrets, "token_urlsafe", lambda size: secret.removeprefix("ccn:"))
        patch.setattr(server, "_server", lambda port, given, _: started.append(given) or nullcontext(prefect_server))
        patch.setattr(server, "atexit", SimpleNamespace(register=at_exit.append))
        try:
            with settings.temporary_settings({settings.PREFECT_API_URL: None}):
                for flow in (score.with_options(name="renamed"), score):
                    assert flow(str(shop_bundle), str(cohort), str(tmp_path / "scores.csv"))["rows"] == 30
        finally:
            for close in at_exit:
                close()
    refresh_global_settings_context()
    assert started == [secret]
