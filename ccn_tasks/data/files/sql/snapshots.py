"""A local copy of any table, be it a file or a query. Whatever reads a database reads such a copy."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from ccn_tasks import scratch, storage
from ccn_tasks.data.files.sql.locations import Query, to_read
from ccn_tasks.storage import Location

NAME = "query.parquet"


def fetched(location: Location) -> AbstractContextManager[Path]:
    """As `storage.fetched`, for a table that may be a query."""
    return snapshot(location) if storage.is_database(location) else storage.fetched(location)


@contextmanager
def snapshot(location: Location) -> Iterator[Path]:
    """As `storage.snapshot`, for a table that may be a query. Only the owner can read a query's rows."""
    if not isinstance(query := to_read(location), Query):
        with storage.snapshot(location) as path:
            yield path
        return
    from ccn_tasks.data.files.sql.fetching import fetch

    with scratch.folder() as folder, scratch.file(folder / NAME) as path:
        path.chmod(0o600)
        fetch(query, path)
        yield path


def save(query: Query, path: Path) -> None:
    """Keep a query's rows in a Parquet file that only the owner can read."""
    from ccn_tasks.data.files.sql.fetching import fetch

    with storage.atomic_file(path, source=query) as unfinished:
        fetch(query, unfinished)


def is_there(location: Location) -> bool:
    """Whether a table exists. A query is taken to, since only running it can tell."""
    return storage.is_database(location) or storage.exists(location)
