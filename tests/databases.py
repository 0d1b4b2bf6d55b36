"""The databases that tests use: SQLite and DuckDB files, and servers that listen only on sockets of their own."""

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
        self.engine = sa.create_engine(self.url, poolclass=sa.NullPool)
        self.name = self.engine.name

    def run(self, *statements):
        with self.engine.begin() as connection:
            for statement in statements:
                connection.exec_driver_sql(statement, execution_options={"no_parameters": True})

    def put(self, name, table, if_exists="fail"):
        if if_exists == "replace":
            self.run(f"DROP TABLE IF EXISTS {name}")
        # pandas would give DuckDB a FLOAT, which has single precision there.
        doubles = dict.fromkeys(table.select_dtypes(float), sa.Double())
        table.to_sql(name, self.engine, index=False, dtype=doubles, method="multi")

    def get(self, name):
        if self.name == "duckdb":  # whose dialect cannot reflect a table
            with self.engine.connect() as connection:
                return connection.connection.driver_connection.table(name).df()
        table = pd.read_sql_table(name, self.engine)
        return table.astype({"supported": bool}) if "supported" in table else table  # MariaDB's booleans are integers

    def quoted(self, name):
        mark = "`" if self.name == "mysql" else '"'
        return mark + name.replace(mark, 2 * mark) + mark

    def tables(self):
        return sorted(sa.inspect(self.engine).get_table_names())


@contextmanager
def postgresql_server():
    """The URL of a new server, which asks for a password."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not initdb:
        _not_installed("PostgreSQL")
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


@contextmanager
def mariadb_server():
    """The URL of a new server with no settings of its own, so that its text is Latin-1."""
    path = f"{os.environ['PATH']}{os.pathsep}/usr/sbin"
    if not (install := shutil.which("mariadb-install-db", path=path)):
        _not_installed("MariaDB")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        options = ["--no-defaults", f"--datadir={folder}/data", "--innodb-log-file-size=4M"]
        options += ["--innodb-flush-log-at-trx-commit=0", *(["--user=root"] if os.geteuid() == 0 else [])]
        subprocess.run([install, *options, "--skip-test-db", "--skip-name-resolve"], check=True, capture_output=True)
        grant = f"GRANT ALL ON *.* TO ccn@localhost IDENTIFIED BY '{PASSWORD}' WITH GRANT OPTION"
        Path(folder, "setup.sql").write_text(f"CREATE DATABASE shop;\n{grant};\n")
        options += ["--skip-networking", f"--socket={folder}/socket", f"--init-file={folder}/setup.sql"]
        url = f"mysql+pymysql://ccn:{PASSWORD}@/shop?unix_socket={folder}/socket"
        with running(shutil.which("mariadbd", path=path), *options, stderr=subprocess.DEVNULL):
            wait_for(lambda: _answers(url), 60)
            yield url


def new_mariadb_database(url):
    database = Database(url)
    database.run("DROP DATABASE shop", "CREATE DATABASE shop")
    return database


def _not_installed(server):
    (pytest.fail if os.environ.get("CCN_TESTS_NEED_SERVERS") else pytest.skip)(f"{server} is not installed")


def _answers(url):
    with suppress(sa.exc.OperationalError):
        Database(url).run("SELECT 1")
        return True
    return False
