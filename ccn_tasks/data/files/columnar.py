"""Reading Parquet and Feather files, which Arrow reads with their column types."""

from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ccn_tasks.data.cells.names import check_header, label, natural
from ccn_tasks.data.files.schemas import (
    common_schema,
    conformed,
    open_parquet,
    part_schema,
    range_indexes,
    table_schema,
)
from ccn_tasks.errors import InputError, quote

PARQUET = (".parquet", ".pq")
FEATHER = (".feather", ".arrow")
_LABELS = pa.dictionary(pa.int32(), pa.string())


class Columnar:
    """Base class of table sources that read Arrow record batches and convert them to DataFrames."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema
        self.names = [label(name) for name in schema.names]
        check_header(self.names)

    def records(self, stored: list[str], size: int) -> Iterable[pa.RecordBatch]:
        """Yield Arrow batches of up to `size` rows. `stored` names the columns to read, as the file spells them."""
        raise NotImplementedError

    def batches(self, names: list[str], size: int) -> Iterator[pd.DataFrame]:
        """Yield DataFrames of up to `size` rows, numbered from 1. A table with no rows yields one empty DataFrame."""
        spelt = dict(zip(self.names, self.schema.names, strict=True))
        stored = [spelt[name] for name in names]
        header = pd.Index(names, dtype=object)  # much faster to look up in than pandas' own strings
        source = _filled(self.records(stored, size), size)
        start = 1
        with ThreadPoolExecutor(1) as pool:  # decodes the next batch while the caller uses this one
            batch = next(source, self.schema.empty_table())
            while batch is not None:
                coming = pool.submit(next, source, None)
                batch = batch.select(stored)
                frame = batch.to_pandas(ignore_metadata=True, split_blocks=True, types_mapper=_kept_types(batch))
                frame.columns = header
                frame.index = pd.RangeIndex(start, start + len(frame))
                start += len(frame)
                yield frame
                batch = coming.result()


class Parquet(Columnar):
    """A reader of a Parquet file or a folder of parts. Subfolders named `column=value` add that column, as text."""

    def __init__(self, path: Path) -> None:
        self.parts: dict[str, dict[str, str]] = _parts(path) if path.is_dir() else {str(path): {}}
        schemas = {}
        for part in self.parts:
            with open_parquet(part) as file:
                schemas[part] = part_schema(file)
        schema = common_schema(schemas, path.name)
        self.keys = sorted({name for keys in self.parts.values() for name in keys} - set(schema.names))
        # As NaN, a column that is empty throughout is much quicker to read.
        own = [(field.name, pa.float64()) if field.type == pa.null() else field for field in schema]
        super().__init__(pa.schema([*own, *((name, pa.string()) for name in self.keys)]))

    def keep_dictionaries(self, names: Collection[str]) -> None:
        """Read those of these columns that are text as dictionary-encoded (categorical), without expanding them."""
        for at, (name, field) in enumerate(zip(self.names, self.schema, strict=True)):
            if name in names and field.name not in self.keys and field.type in (pa.string(), pa.large_string()):
                self.schema = self.schema.set(at, field.with_type(_LABELS))

    def records(self, stored: list[str], size: int) -> Iterator[pa.RecordBatch]:
        schema = pa.schema([self.schema.field(name) for name in stored])
        dictionaries = [field.name for field in schema if field.type == _LABELS]
        for part, keys in self.parts.items():
            constants = {name: keys.get(name) for name in self.keys}
            with open_parquet(part, dictionaries) as file:
                indexes = range_indexes(file.schema_arrow, file.metadata.num_rows)
                inside = [name for name in stored if name not in constants and name not in indexes]
                batches = file.iter_batches(size, columns=inside, use_threads=False)
                yield from _completed(batches, schema, indexes, constants)


class Feather(Columnar):
    """A reader of one Feather (Arrow IPC) file."""

    def __init__(self, path: Path) -> None:
        from pyarrow import dataset

        self.file = pa.ipc.open_file(pa.OSFile(str(path)))
        rows = dataset.dataset(path, format="feather").count_rows()
        self.indexes = range_indexes(self.file.schema, rows)
        super().__init__(table_schema(self.file.schema, rows))

    def records(self, stored: list[str], size: int) -> Iterator[pa.RecordBatch]:
        schema = pa.schema([self.schema.field(name) for name in stored])
        batches = map(self.file.get_batch, range(self.file.num_record_batches))
        for batch in _completed(batches, schema, self.indexes, {}):
            yield from pa.table(batch).to_batches(size)


def _completed(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, indexes: dict[str, range], constants: dict[str, str | None]
) -> Iterator[pa.RecordBatch]:
    """Yield one file's batches cast to `schema`, adding its pandas range `indexes` and partition `constants`."""
    start = 0
    for batch in batches:
        for name in indexes.keys() & schema.names:
            steps = indexes[name][start : start + len(batch)]
            batch = batch.append_column(name, pa.array(np.arange(steps.start, steps.stop, steps.step)))
        for name in constants.keys() & schema.names:
            batch = batch.append_column(name, pa.repeat(pa.scalar(constants[name], pa.string()), len(batch)))
        start += len(batch)
        batch = batch.select(schema.names)
        if batch.schema != schema:
            columns = [conformed(column, kind) for column, kind in zip(batch.columns, schema.types, strict=True)]
            batch = pa.record_batch(columns, schema=schema)
        yield batch


def _parts(folder: Path) -> dict[str, dict[str, str]]:
    """Return the path of each Parquet file in a folder, with the partition values (`column=value`) in that path."""
    from pyarrow import dataset

    if (folder / "_delta_log").exists():
        raise InputError(f"{quote(folder.name)} is a Delta table, whose parts include deleted rows. Export it first.")
    # Left to infer the types, Arrow would take the code 007 for the number 7.
    files = dataset.dataset(folder, pa.schema([]), "parquet").files
    if not files:
        raise InputError(f"The folder {quote(folder.name)} must hold Parquet files, but it is empty.")
    paths = {part: Path(part).relative_to(folder) for part in sorted(files, key=natural)}
    names = {step.partition("=")[0] for path in paths.values() for step in path.parent.parts if "=" in step}
    hive = dataset.HivePartitioning(pa.schema(dict.fromkeys(names, pa.string())))
    return {part: dataset.get_partition_keys(hive.parse(path.as_posix())) for part, path in paths.items()}


def _filled(batches: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.Table]:
    """Yield tables of up to `size` rows by joining small batches, since each batch has a fixed cost."""
    waiting: list[pa.RecordBatch] = []
    rows = 0
    for batch in batches:
        if waiting and rows + len(batch) > size:
            yield pa.Table.from_batches(waiting)
            waiting = []
            rows = 0
        waiting.append(batch)
        rows += len(batch)
    if waiting:
        yield pa.Table.from_batches(waiting)


def _kept_types(batch: pa.Table) -> Any:
    """Return a `types_mapper` that keeps the Arrow types with which pandas would alter an id.

    Those are integers with nulls, decimals and bytes.
    """
    kept = {
        column.type
        for column in batch.columns
        if (pa.types.is_integer(column.type) and column.null_count)
        or pa.types.is_decimal(column.type)
        or is_binary(column.type)
    }
    return {kind: pd.ArrowDtype(kind) for kind in kept}.get


def is_binary(kind: pa.DataType) -> bool:
    """Return whether an Arrow type holds bytes."""
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_fixed_size_binary(kind)
