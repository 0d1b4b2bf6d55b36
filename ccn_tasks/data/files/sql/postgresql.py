"""PostgreSQL's COPY, through psycopg. Arrow reads and writes the CSV format, and psycopg the binary one."""

import re
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
from pyarrow import compute, csv

BATCH_BYTES = 1 << 20
BATCH_ROWS = 8192  # the server parses one batch while the next is written
_SESSION = "SET LOCAL client_encoding = 'UTF8'; SET LOCAL DateStyle = 'ISO'; SET LOCAL extra_float_digits = 3"
_PARSED = {"bool": pa.bool_()} | dict.fromkeys(("int2", "int4", "int8"), pa.int64())
_PARSED |= dict.fromkeys(("float4", "float8"), pa.float64())
_WRITTEN = {pa.bool_(): "bool", pa.int64(): "int8", pa.float64(): "float8", pa.string(): "text"}
_WRITTEN |= {pa.timestamp("us", "UTC"): "timestamptz"}
_TIMES = {"date": None, "timestamp": None, "timestamptz": "UTC"}  # and their zones
_OPEN_ENDS = {"infinity": "9999-12-31", "-infinity": "0001-01-01"}
_DIGITS = 38  # the most that Arrow's decimal holds. A longer number would overflow with no error
# What can hide a semicolon: comments, strings with and without escapes, quoted names, and dollar quotes.
_TOKEN = re.compile(
    r"""--[^\n\r]*|/\*|[eE]'(?:[^'\\]|\\.|'')*+'|'[^']*'|"[^"]*"|(\$\w*\$).*?\1|\w[\w$]*|;""",
    re.DOTALL,
)
_IN_COMMENT = re.compile(r"/\*|\*/")


def copy_out(driver: Any, query: str) -> Generator[pa.Table, None, None]:
    """The rows of a query, in batches, of which the first is empty. A type that Arrow lacks comes as text."""
    driver.execute(_SESSION)
    driver.execute(f"EXPLAIN {query}", binary=True)  # in binary mode, the server refuses several statements
    subquery = f"(\n{_statement(query)}\n) AS query"
    names, kinds = _describe(driver, subquery)
    if not names:
        return
    yield pa.table([pa.nulls(0)] * len(names), names)
    places = [f"c{at}" for at in range(len(names))]
    sent = ", ".join(map(_sent, places, kinds))
    select = f"SELECT {sent} FROM {subquery} ({', '.join(places)})"
    parsing = csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False)
    converting = csv.ConvertOptions(
        column_types={place: _PARSED.get(kind, pa.string()) for place, kind in zip(places, kinds, strict=True)},
        null_values=[""],
        true_values=["t"],
        false_values=["f"],
        strings_can_be_null=True,
        quoted_strings_can_be_null=False,
    )
    with driver.cursor() as cursor, cursor.copy(f"COPY ({select}) TO STDOUT (FORMAT csv)") as copy:
        for block in _blocks(copy):
            reading = csv.ReadOptions(column_names=places, skip_rows=1, use_threads=False, block_size=len(block))
            rows = csv.read_csv(pa.py_buffer(block), reading, parsing, converting)
            yield pa.table(list(map(_typed, rows.columns, kinds)), names)


def copy_in(driver: Any, target: str, kinds: list[str], rows: pa.Table) -> None:
    """Add rows to `target`, which is a table's quoted name followed by its columns in brackets.

    The binary format is twice as fast, but converts nothing. So CSV is sent if the columns' stored types, `kinds`, are
    not those of the rows.
    """
    driver.execute(_SESSION)
    is_binary = kinds == [_WRITTEN.get(kind) for kind in rows.schema.types]
    statement = f"COPY {target} FROM STDIN (FORMAT {'binary' if is_binary else 'csv'})"
    with driver.cursor() as cursor, cursor.copy(statement) as copy:
        if is_binary:
            copy.set_types(kinds)
        for batch in rows.to_batches(BATCH_ROWS):
            if is_binary:
                for row in zip(*map(_cells, batch.columns), strict=True):
                    copy.write_row(row)
            else:
                csv.write_csv(batch, text := pa.BufferOutputStream(), csv.WriteOptions(include_header=False))
                copy.write(memoryview(text.getvalue()))


def _cells(column: pa.Array) -> list:
    """A column's values in Python. Making a datetime is slow, so each distinct time is made once."""
    if not pa.types.is_timestamp(column.type):
        return column.to_pylist()
    encoded = column.dictionary_encode(null_encoding="encode")
    times = encoded.dictionary.to_pylist()
    return [times[at] for at in encoded.indices.to_pylist()]


def _describe(driver: Any, subquery: str) -> tuple[list[str], list[str]]:
    """The names and types of a query's columns."""
    columns = driver.execute(f"SELECT * FROM {subquery} LIMIT 0").description or []
    known = {kind.oid: kind.name for kind in driver.adapters.types}
    return [column.name for column in columns], [known.get(column.type_code, "") for column in columns]


def _statement(query: str) -> str:
    """Remove a valid statement's closing semicolon, which a subquery cannot have."""
    at = 0
    depth = 0  # comments nest
    while token := (_IN_COMMENT if depth else _TOKEN).search(query, at):
        if token[0] == ";":
            return query[: token.start()]
        depth += {"/*": 1, "*/": -1}.get(token[0], 0)
        at = token.end()
    return query


def _sent(column: str, kind: str) -> str:
    if kind == "timestamptz":
        return f"{column} AT TIME ZONE 'UTC'"
    return column if kind in (*_PARSED, *_TIMES, "numeric") else f"{column}::text"


def _blocks(copy: Any) -> Iterator[bytearray]:
    """Yield blocks of whole rows. Each starts with a blank line, or Arrow would drop a value's byte order mark."""
    block = bytearray(b"\n")
    for row in copy:
        block += row
        if len(block) >= BATCH_BYTES:
            yield block
            block = bytearray(b"\n")
    if len(block) > 1:
        yield block


def _typed(column: pa.ChunkedArray, kind: str) -> pa.ChunkedArray:
    if kind in _TIMES:
        for word, date in _OPEN_ENDS.items():
            column = compute.if_else(compute.equal(column, word), date, column)
        with suppress(pa.ArrowInvalid):  # a year outside 1 to 9999 leaves the column as text
            return column.cast(pa.timestamp("us")).cast(pa.timestamp("us", _TIMES[kind]))
    if kind != "numeric":
        return column
    is_short = (compute.max(compute.utf8_length(compute.ascii_ltrim(column, "-"))).as_py() or 0) <= _DIGITS
    for exact in (pa.int64(), pa.decimal128(_DIGITS, 0)) if is_short else ():  # so that no id is rounded
        with suppress(pa.ArrowInvalid):
            column[:20].cast(exact)  # Arrow is slow to fail, since it builds a message for each bad cell
            return column.cast(exact)
    return column.cast(pa.float64())
