import asyncio
import gc
import os
import sys
import tempfile
from pathlib import Path

import pytest
import yaml
from databases import Database, mariadb_server, new_mariadb_database, new_postgresql_database, postgresql_server
from hypothesis import settings
from processes import free_port
from studies import shop

from ccn_tasks import FCCN
from ccn_tasks.cli import main

gc.set_threshold(50_000)  # by default Python searches the large libraries for rubbish so often that it slows the tests
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
# Tests never touch the developer's own Prefect server or database.
_PREFECT_HOME = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
os.environ["PREFECT_HOME"] = _PREFECT_HOME.name
os.environ["PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS"] = "2"
os.environ.pop("PREFECT_API_URL", None)


@pytest.fixture(scope="session")
def shop_model():
    return FCCN(steps=200).fit(shop(), "arm", "spend", id="id")


@pytest.fixture(scope="session")
def shop_bundle(shop_model, tmp_path_factory):
    shop_model.export(folder := tmp_path_factory.mktemp("shop") / "bundle")
    return folder


@pytest.fixture(scope="session")
def stand_ins(pytestconfig):
    """The benchmarks' linear models, which take no time to fit."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(pytestconfig.rootpath)
        from benchmarks import stand_in
    return stand_in


@pytest.fixture
def ccn(capsys):
    """Runs a command in this process, and returns what it printed. `fails` expects an error, and returns that."""

    def run(*arguments, fails=False):
        code = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert code == fails, printed.err
        assert "Traceback" not in printed.err
        return printed.err if fails else printed.out

    return run


@pytest.fixture(scope="session")
def session_server():
    from ccn_tasks.pipeline.server import prefect_api

    with prefect_api(free_port()) as url:
        yield url


@pytest.fixture
def prefect_server(session_server):
    """A real server with its scheduler, which this process and its children all use.

    Prefect sends events over a websocket, from a thread of its own. Left open, that would send a ping every 20 seconds
    during later tests, and each ping draws on Python's global random state.
    """
    from prefect._internal.concurrency.threads import get_global_loop

    from ccn_tasks.pipeline.server import drain_workers

    yield session_server
    drain_workers()
    assert not [task for task in asyncio.all_tasks(get_global_loop().loop) if "keepalive" in repr(task.get_coro())]


@pytest.fixture(scope="session")
def session_postgresql():
    with postgresql_server() as url:
        yield url


@pytest.fixture
def postgresql(session_postgresql):
    """An empty database on a real server."""
    return new_postgresql_database(session_postgresql)


@pytest.fixture
def sqlite(tmp_path):
    (tmp_path / "shop.db").touch()
    return Database(f"sqlite:///{tmp_path}/shop.db")


@pytest.fixture(scope="session")
def session_mariadb():
    with mariadb_server() as url:
        yield url


@pytest.fixture
def mariadb(session_mariadb):
    """An empty database on a real server."""
    return new_mariadb_database(session_mariadb)


@pytest.fixture
def duckdb(tmp_path):
    (database := Database(f"duckdb:///{tmp_path}/shop.duckdb")).run("SELECT 1")
    return database


_SERVERS = [pytest.param(name, marks=pytest.mark.xdist_group("prefect")) for name in ("postgresql", "mariadb")]


@pytest.fixture(params=["sqlite", "duckdb", *_SERVERS])
def database(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def study_file(tmp_path):
    """Writes a study of the shop table, and returns the file."""

    def write(table=None, **keys):
        (shop() if table is None else table).to_csv(tmp_path / "shop.csv", index=False)
        content = {"table": "shop.csv", "treatment": "arm", "outcome": "spend", "id": "id"}
        content |= {"settings": {"steps": 80, "members": 2}} | keys
        content["operations"] = {"settle_seconds": 0} | content.get("operations", {})
        (tmp_path / "study.yaml").write_text(yaml.safe_dump(content))
        return tmp_path / "study.yaml"

    return write
