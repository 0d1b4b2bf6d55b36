"""Snapshots: local copies of a file or of a query's rows. A database is always read through one."""

import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import pyarrow as pa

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


def saved(location: Location, path: Path) -> Location:
    """Save a query's rows in a Parquet file that only the owner can read. Any other location is returned as it is."""
    if not isinstance(location, Query):
        return location
    from ccn_tasks.data.files.sql.fetching import fetch

    with storage.atomic_file(path, source=location) as unfinished:
        fetch(location, unfinished)
    return path


def unordered_digest(path: Path) -> str | None:
    """A hash of a snapshot that its rows' order does not change, or None if it has no rows."""
    from pyarrow import compute, parquet

    with parquet.ParquetFile(path) as file:
        total = 0
        for batch in file.iter_batches():
            cells = map(as_text, batch.columns)
            rows = compute.binary_join_element_wise(*cells, "\x1f", null_handling="replace", null_replacement="\0")
            total += sum(int.from_bytes(hashlib.sha256(row.encode()).digest()) for row in rows.to_pylist())
        return storage.fingerprint(file.schema_arrow.names, total) if file.metadata.num_rows else None


def as_text(column: pa.Array) -> pa.Array:
    """A column of any type as text, to be hashed."""
    try:
        return column.cast(pa.string())
    except pa.ArrowException:  # such as bytes and lists
        return pa.array(map(repr, column.to_pylist()), pa.string())


def is_there(location: Location) -> bool:
    """Whether a table exists. A query is assumed to exist, since only running it can tell."""
    return storage.is_database(location) or storage.exists(location)
