"""The schemas of Parquet and Feather files, and the common schema of a folder's parts."""

import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from ccn_tasks.errors import InputError, listing, quote

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


def open_parquet(source: Any, dictionaries: list[str] | None = None) -> "ParquetFile":
    """Open a Parquet path or binary file for reading in batches. Columns in `dictionaries` stay dictionary-encoded."""
    from pyarrow import parquet

    # Spark writes times as INT96. In Arrow's default of nanoseconds, a year past 2262 would wrap round.
    return parquet.ParquetFile(
        source, pre_buffer=False, buffer_size=1 << 16, coerce_int96_timestamp_unit="us", read_dictionary=dictionaries
    )


def range_indexes(schema: pa.Schema, rows: int) -> dict[str, range]:
    """Return the values of each named pandas RangeIndex, such as an id, that a file stores only in its metadata."""
    indexes = [each for each in (schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(each, dict)]
    named = {str(each["name"]): range(each["start"], each["stop"], each["step"]) for each in indexes if each["name"]}
    return {name: steps for name, steps in named.items() if len(steps) == rows and name not in schema.names}


def table_schema(stored: pa.Schema, rows: int) -> pa.Schema:
    """Return a file's schema with named pandas indexes included as columns, and unnamed indexes left out."""
    own = [field for field in stored if not _UNNAMED_INDEX.fullmatch(field.name)]
    return pa.schema([*own, *((name, pa.int64()) for name in range_indexes(stored, rows))])


def part_schema(file: "ParquetFile") -> pa.Schema:
    """Return a Parquet file's `table_schema`, with all-null columns given the null type, as their type was a guess."""
    empty = set(_empty_columns(file.metadata))
    schema = table_schema(file.schema_arrow, file.metadata.num_rows)
    return pa.schema([(field.name, pa.null()) if field.name in empty else field for field in schema])


def common_schema(schemas: Mapping[str, pa.Schema], folder: str) -> pa.Schema:
    """Return a schema that every part can be cast to. Raise InputError if the parts' columns or types conflict.

    `schemas` maps each part's path to its schema, and `folder` is the name that errors cite.
    """
    first, *others = schemas.values()
    for part, schema in schemas.items():
        if odd := set(schema.names) ^ set(first.names):
            raise InputError(
                f"The parts of {quote(folder)} must have the same columns, but {quote(PurePath(part).name)} "
                f"differs from the first in {listing(sorted(odd))}."
            )
    if all(schema == first for schema in others):
        return first
    return pa.schema(
        (name, _common_type({schema.field(name).type for schema in schemas.values()}, name, folder))
        for name in first.names
    )


def conformed(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Return a part's column cast to `kind`, the type that `common_schema` chose for it."""
    if column.type == kind:
        return column
    return pa.nulls(len(column), kind) if column.null_count == len(column) else column.cast(kind)


def _empty_columns(metadata: Any) -> Iterator[str]:
    groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
    for at in range(metadata.num_columns if metadata.num_rows else 0):
        if all(getattr(group.column(at).statistics, "null_count", None) == group.num_rows for group in groups):
            yield groups[0].column(at).path_in_schema


def _common_type(kinds: set[pa.DataType], name: str, folder: str) -> pa.DataType:
    kinds = kinds - {pa.null()} or kinds
    if len(kinds) > 1:
        kinds = {kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds}
    try:
        return pa.unify_schemas([pa.schema({name: kind}) for kind in kinds], promote_options="permissive")[0].type
    except pa.ArrowException:
        raise InputError(
            f"The parts of {quote(folder)} must agree in their types, but the column {quote(name)} is stored "
            f"as {' and as '.join(sorted(map(str, kinds)))}."
        ) from None
