"""PostgreSQL's COPY, through psycopg. It moves rows several times faster than SELECT and INSERT do."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import sqlalchemy as sa
from pyarrow import csv

from ccn_tasks.data.files.sql import binary_copy
from ccn_tasks.data.files.sql.binary_copy import FIXED, HEADER, TEXT, TRAILER

BATCH_BYTES = 1 << 20
BATCH_ROWS = 8192  # to write. They stay in the processor's cache, and the server works on one while the next is made
_END = re.compile(r";(\s|;|--[^\n]*)*$")
# Numbers that are read as their digits. Each takes the first type that holds it, so that no id is rounded.
_DECIMAL = {"numeric": (pa.int64(), pa.decimal128(38, 0), pa.float64()), "float4": (pa.float64(),)}
_ENCODED = {TEXT, "bool", "int8", "float8"}


def can_copy(connection: sa.Connection) -> bool:
    """Whether the connection is to PostgreSQL itself, through psycopg."""
    return (connection.dialect.name, connection.dialect.driver) == ("postgresql", "psycopg")


def copy_out(connection: sa.Connection, query: str) -> Iterator[pa.Table]:
    """The rows of a query, in batches, of which the first is empty. A type that Arrow lacks comes as text."""
    subquery = f"(\n{_END.sub('', query)}\n) AS query"
    connection.exec_driver_sql("SET LOCAL client_encoding = 'UTF8'")
    with _driver(connection).cursor() as cursor:
        names, kinds = _describe(cursor, f"SELECT * FROM {subquery}")
        yield pa.table([pa.nulls(0)] * len(names), names)
        sent = [kind if kind in FIXED else TEXT for kind in kinds]
        places = ", ".join(f"c{at}" for at in range(len(names)))
        casts = ", ".join(f"c{at}::{kind}" for at, kind in enumerate(sent))
        with cursor.copy(f"COPY (SELECT {casts} FROM {subquery} ({places})) TO STDOUT (FORMAT binary)") as copy:
            for content, sizes in _batches(copy):
                columns = zip(binary_copy.decode(content, sizes, sent), kinds, strict=True)
                yield pa.table([_first_fit(column, _DECIMAL.get(kind, ())) for column, kind in columns], names)


def copy_in(connection: sa.Connection, table: sa.Table, rows: pa.Table) -> None:
    """Add rows to a table. They go as CSV if it has types that the server must parse, such as a UUID."""
    from psycopg import sql

    name = sql.Identifier(*filter(None, (table.schema, table.name)))
    columns = sql.SQL(", ").join(map(sql.Identifier, rows.column_names))
    connection.exec_driver_sql("SET LOCAL client_encoding = 'UTF8'")
    with _driver(connection).cursor() as cursor:
        _, kinds = _describe(cursor, sql.SQL("SELECT {} FROM {}").format(columns, name).as_string(cursor))
        is_binary = _ENCODED.issuperset(kinds)
        form = sql.SQL("binary" if is_binary else "csv")
        with cursor.copy(sql.SQL("COPY {} ({}) FROM STDIN (FORMAT {})").format(name, columns, form)) as copy:
            for block in _as_binary(rows, kinds) if is_binary else [_as_csv(rows)]:
                copy.write(memoryview(block))


def _driver(connection: sa.Connection) -> Any:
    return connection.connection.driver_connection


def _describe(cursor: Any, select: str) -> tuple[list[str], list[str]]:
    """The names and types of a query's columns. Asked for binary rows, the server takes only one statement."""
    columns = cursor.execute(f"{select} LIMIT 0", binary=True).description
    known = {kind.oid: kind.name for kind in cursor.adapters.types}
    return [column.name for column in columns], [known.get(column.type_code, "") for column in columns]


def _batches(copy: Any) -> Iterator[tuple[bytearray, list[int]]]:
    """About `BATCH_BYTES` at a time, and the size of each row in them.

    The server sends a message for each row. `copy.read` would take most of the time, so it is used only to wait.
    """
    from psycopg.errors import error_from_result

    libpq = copy.connection.pgconn
    poll = libpq.get_copy_data
    row = copy.read()[len(HEADER) :]
    size = len(row)
    while size > len(TRAILER):
        content = bytearray()
        sizes = []
        while size > len(TRAILER) and len(content) < BATCH_BYTES:
            content += row
            sizes.append(size)
            size, row = poll(1)
            if not size:
                size = len(row := copy.read())
        if size < 0:  # the query failed part of the way
            failure, *_ = iter(libpq.get_result, None)
            raise error_from_result(failure)
        yield content, sizes
    copy.read()


def _first_fit(column: pa.Array, kinds: tuple[pa.DataType, ...]) -> pa.Array:
    for kind in kinds:
        with suppress(pa.ArrowInvalid):
            column[:20].cast(kind)  # Arrow is slow to fail, since it words an error for each cell
            return column.cast(kind)
    return column


def _as_binary(rows: pa.Table, kinds: list[str]) -> Iterator[bytes | pa.Buffer]:
    yield HEADER
    for batch in filter(len, rows.to_batches(BATCH_ROWS)):
        yield binary_copy.encode(batch.columns, kinds)
    yield TRAILER


def _as_csv(rows: pa.Table) -> pa.Buffer:
    text = pa.BufferOutputStream()
    csv.write_csv(rows, text, csv.WriteOptions(include_header=False))  # it quotes all text, so only NULL is bare
    return text.getvalue()
