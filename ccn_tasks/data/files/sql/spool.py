"""Batches of rows that wait on the disk, since their columns' types are known only after the last one."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import pyarrow as pa

from ccn_tasks.data.cells.values import text_array


class Spool:
    """Batches with the same columns. They are read back in the types that hold them all."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.schemas: list[pa.Schema] = []
        self.rows = 0

    def add(self, batch: pa.Table) -> None:
        """Append a batch. Each is an Arrow stream of its own, so its types may differ from the last one's."""
        self.schemas.append(batch.schema)
        self.rows += len(batch)
        with pa.ipc.new_stream(self._file, batch.schema) as stream:
            stream.write_table(batch)

    @property
    def schema(self) -> pa.Schema:
        """Each column's widest type."""
        columns = zip(*(schema.types for schema in self.schemas), strict=True)
        return pa.schema(zip(self.schemas[0].names, (_widest(set(kinds)) for kinds in columns), strict=True))

    def __iter__(self) -> Iterator[pa.Table]:
        """The batches that have rows."""
        schema = self.schema
        self._file.seek(0)
        for _ in self.schemas:
            if len(batch := pa.ipc.open_stream(self._file).read_all()):
                yield pa.table(list(map(_widened, batch.columns, schema.types)), schema=schema)


@contextmanager
def open_spool() -> Iterator[Spool]:
    """An empty spool, in a temporary file that has no name."""
    with tempfile.TemporaryFile() as file:
        yield Spool(file)


def _widest(kinds: set[pa.DataType]) -> pa.DataType:
    try:
        return pa.unify_schemas([pa.schema({"": kind}) for kind in kinds], promote_options="permissive")[0].type
    except pa.ArrowException:
        return pa.string()


def _widened(column: pa.ChunkedArray, kind: pa.DataType) -> pa.Array | pa.ChunkedArray:
    if column.type == kind:
        return column
    return text_array(column.to_pylist()) if kind == pa.string() else column.cast(kind, safe=False)
