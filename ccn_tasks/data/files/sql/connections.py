"""Connecting to a database: finding its password, and turning the driver's errors into ours."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import sqlalchemy as sa

from ccn_tasks import storage
from ccn_tasks.data.files.sql.backends import Backend, backend_of
from ccn_tasks.data.files.sql.locations import WITHHELD, Database, Query, mistyped
from ccn_tasks.errors import SetupError, private, quote
from ccn_tasks.storage import Location

BLOCK = "block:"
SQLITE_WAIT = 60  # seconds, for another process's lock
_VARIABLE = re.compile(r"\$\{(\w+)\}")


@contextmanager
def connect(database: Database, source: Location | None = None) -> Iterator[Backend]:
    """Open a connection, whose work is undone unless it is committed.

    A new database file gets no wider permissions than `source` has. A connection that fails or is lost raises
    `ConnectionError`, which the flows retry. A statement that the database refuses raises `SetupError`.
    """
    url = resolved(database)
    engine = _engine(url, database)
    new_file = _prepare_file(url, database)
    connected = False
    try:
        with engine.connect() as connection:
            connected = True
            if new_file:  # restrict it while it is still empty, since the driver lets everybody read it
                storage.restrict(new_file, source)
            backend = backend_of(connection)
            try:
                yield backend
            except BaseException as error:
                # After an interruption, such as a time limit's, a rollback would fail and look like a lost connection.
                if not isinstance(error, Exception):
                    backend.cancel()
                    connection.invalidate()
                raise
    except (sa.exc.DBAPIError, engine.dialect.loaded_dbapi.Error) as error:
        cause = getattr(error, "orig", error)
        reason = str(cause).strip().partition("\n")[0]  # later lines quote the statement or the row
        after_user = (url.username or "").partition("@")[2]  # a password, if mistyped as user@password@host
        for secret in filter(None, (url.password, after_user)):
            reason = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", reason)
        if not connected or getattr(error, "connection_invalidated", False) or _is_lost(cause):
            raise ConnectionError(errno.ECONNABORTED, f"The connection to {quote(database)} failed: {reason}") from None
        work = "the query" if isinstance(database, Query) else "the scores"
        raise SetupError(f"The database {quote(database)} refused {work}: {private(reason)}") from None
    finally:
        engine.dispose()


def _is_lost(error: BaseException) -> bool:
    """Whether psycopg's SQLSTATE code shows a lost connection. SQLAlchemy does not notice one during a COPY."""
    state = getattr(error, "sqlstate", "")
    return type(error).__name__ == "OperationalError" if state is None else state.startswith(("08", "57P"))


def resolved(database: Database) -> sa.URL:
    """The URL with its real password."""
    if database.endswith(WITHHELD):  # the driver might take part of the password for a host, and repeat it
        raise mistyped()
    try:
        url = sa.make_url(database.url)
    except (sa.exc.ArgumentError, ValueError):
        raise mistyped() from None
    if url.drivername == "postgres":  # as libpq and hosting services spell it
        url = url.set(drivername="postgresql")
    return url.set(password=_password(url.password)) if url.password else url


def _password(given: str) -> str:
    """`${NAME}` stands for an environment variable, and `block:NAME` for one of Prefect's Secret blocks."""
    if variable := _VARIABLE.fullmatch(given):
        if variable[1] not in os.environ:
            raise SetupError(f"The database's password must be in the variable {variable[1]}, but that is not set.")
        return os.environ[variable[1]]
    if given.startswith(BLOCK):  # imported by name, since nothing else in reading a table depends on Prefect
        return import_module("ccn_tasks.blocks").read_secret(given.removeprefix(BLOCK))
    return given


def _engine(url: sa.URL, database: Database) -> sa.Engine:
    is_sqlite = url.get_backend_name() == "sqlite"
    arguments = {"timeout": SQLITE_WAIT} if is_sqlite and "timeout" not in url.query else {}
    try:
        return sa.create_engine(url, poolclass=sa.NullPool, hide_parameters=True, connect_args=arguments)
    except sa.exc.NoSuchModuleError:
        raise SetupError(
            f"{quote(database)} names neither a file system nor a SQLAlchemy dialect that is installed."
        ) from None
    except sa.exc.ArgumentError:  # its text would show the URL's options
        raise SetupError(f"{quote(database)} is no URL of its dialect. One for SQLite is sqlite:///shop.db.") from None
    except ImportError as error:
        advice = 'Install the "postgres" extra of ccn-tasks' if error.name == "psycopg" else "Install it"
        raise SetupError(f"The database {quote(database)} needs the driver {quote(error.name)}. {advice}.") from None


def _prepare_file(url: sa.URL, database: Database) -> Path | None:
    """Return the file that connecting will create, if any. Refuse to query a missing one, which would create it."""
    name = url.database or ":memory:"
    is_file = {"sqlite": "uri" not in url.query, "duckdb": not re.match(r"(\w\w+)?:", name)}  # not as in :memory:
    if not is_file.get(url.get_backend_name()) or (path := Path(name)).is_file():
        return None
    if isinstance(database, Query) or name == ":memory:" or path.exists():
        raise SetupError(f"The database {quote(database)} must be a file, but there is no such file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
