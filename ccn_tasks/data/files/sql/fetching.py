"""Running a query, and saving its rows as Parquet."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import sqlalchemy as sa
from pyarrow import parquet

from ccn_tasks.data.cells.names import check_header
from ccn_tasks.data.cells.values import text_array
from ccn_tasks.data.files.sql import postgresql
from ccn_tasks.data.files.sql.connections import connect
from ccn_tasks.data.files.sql.locations import Query
from ccn_tasks.errors import SetupError, quote

BATCH_CELLS = 200_000
# No query is ever committed. These also stop the statements that a rollback would not undo.
_READ_ONLY = {
    "sqlite": "PRAGMA query_only = ON",
    **dict.fromkeys(("postgresql", "mysql", "mariadb"), "SET TRANSACTION READ ONLY"),
}


def fetch(query: Query, path: Path) -> None:
    """Write a query's rows to a Parquet file, in flat memory. The same rows in the same order give the same bytes.

    A column's type is known only after the last row, since SQLite types each cell. So batches wait in a file first.
    """
    with tempfile.TemporaryFile() as waiting:
        schemas = _spool(query, waiting)
        kinds = [_widest(set(column)) for column in zip(*(schema.types for schema in schemas), strict=True)]
        schema = pa.schema(zip(schemas[0].names, kinds, strict=True))
        waiting.seek(0)
        with (
            pa.OSFile(str(path), "wb") as file,
            parquet.ParquetWriter(file, schema, use_dictionary=False, write_statistics=False) as writer,
        ):
            for _ in schemas:
                batch = pa.ipc.open_stream(waiting).read_all()
                if len(batch):
                    writer.write_table(pa.table(list(map(_widened, batch.columns, kinds)), schema=schema))


def _spool(query: Query, file: IO[bytes]) -> list[pa.Schema]:
    """Write each batch as an Arrow stream of its own, and return their schemas."""
    schemas: list[pa.Schema] = []
    with connect(query) as connection:
        if statement := _READ_ONLY.get(connection.dialect.name):
            connection.exec_driver_sql(statement)
        read: Any = postgresql.copy_out if postgresql.can_copy(connection) else _select
        with closing(read(connection, query.sql)) as batches:
            for batch in batches:
                check_header(batch.column_names)
                schemas.append(batch.schema)
                with pa.ipc.new_stream(file, batch.schema) as stream:
                    stream.write_table(batch)
    if not schemas or not schemas[0].names:
        raise SetupError(f"The query of {quote(query)} must select columns, but it selects none.")
    return schemas


def _select(connection: sa.Connection, query: str) -> Iterator[pa.Table]:
    """The rows of a query, in batches, of which the first is empty. The driver gets the SQL just as it was typed."""
    result = connection.exec_driver_sql(query, execution_options={"stream_results": True, "no_parameters": True})
    if not result.returns_rows:
        return
    names = list(result.keys())
    yield pa.table([pa.nulls(0)] * len(names), names)
    for rows in result.partitions(1 + BATCH_CELLS // len(names)):
        yield pa.table([_array(cells) for cells in zip(*rows, strict=True)], names)


def _array(cells: Sequence[Any]) -> pa.Array:
    try:
        return pa.array(cells)
    except (pa.ArrowException, OverflowError):  # such as numbers and text in one column
        return text_array(cells)


def _widest(kinds: set[pa.DataType]) -> pa.DataType:
    try:
        return pa.unify_schemas([pa.schema({"": kind}) for kind in kinds], promote_options="permissive")[0].type
    except pa.ArrowException:
        return pa.string()


def _widened(column: pa.ChunkedArray, kind: pa.DataType) -> pa.Array | pa.ChunkedArray:
    if column.type == kind:
        return column
    return text_array(column.to_pylist()) if kind == pa.string() else column.cast(kind, safe=False)
