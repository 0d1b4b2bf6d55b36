"""The databases that tests use: SQLite files, and a PostgreSQL server that listens only on a socket of its own."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest
import sqlalchemy as sa
from processes import running, wait_for

PASSWORD = "tr0ub4dor-3"


@dataclass
class Database:
    url: str

    def __post_init__(self):
        self.engine = sa.create_engine(self.url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")

    def run(self, *statements):
        with self.engine.connect() as connection:
            for statement in statements:
                connection.exec_driver_sql(statement, execution_options={"no_parameters": True})

    def put(self, name, table, **options):
        table.to_sql(name, self.engine, index=False, **options)

    def get(self, name):
        return pd.read_sql_table(name, self.engine)

    def tables(self):
        return sorted(sa.inspect(self.engine).get_table_names())


@contextmanager
def postgresql_server():
    """The URL of a new server, which asks for a password."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not initdb:
        (pytest.fail if os.environ.get("CCN_TESTS_NEED_POSTGRESQL") else pytest.skip)("PostgreSQL is not installed")
    account = {"user": "nobody"} if os.geteuid() == 0 else {}  # it refuses to run as root
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        Path(folder, "password").write_text(PASSWORD)
        if account:
            shutil.chown(folder, **account)
        options = ["--username=ccn", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-locale"]
        subprocess.run([initdb, *options, "--no-sync", "data"], cwd=folder, check=True, capture_output=True, **account)
        command = [Path(initdb).resolve().with_name("postgres"), "-D", "data", "-h", "", "-k", folder, "-p", 5432, "-F"]
        url = f"postgresql://ccn:{PASSWORD}@/postgres?host={folder}&port=5432"
        with running(*command, cwd=folder, stderr=subprocess.DEVNULL, **account) as server:
            wait_for(lambda: _answers(url), 60)
            yield url
            server.send_signal(signal.SIGQUIT)
            server.wait()


def new_postgresql_database(url):
    database = Database(url)
    database.run("DROP SCHEMA public CASCADE", "CREATE SCHEMA public")
    return database


def _answers(url):
    with suppress(sa.exc.OperationalError):
        Database(url).run("SELECT 1")
        return True
    return False
