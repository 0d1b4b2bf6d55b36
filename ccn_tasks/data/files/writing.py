"""Writing tables in batches, atomically, and with text that a spreadsheet would run as a formula escaped."""

from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute, csv

from ccn_tasks import storage
from ccn_tasks.data.cells.values import as_text, bytes_as_text
from ccn_tasks.data.files.columnar import PARQUET, is_binary
from ccn_tasks.data.files.reading import Reading, open_table
from ccn_tasks.data.files.sql.locations import Table, to_write
from ccn_tasks.errors import InputError, SetupError, listing, quote
from ccn_tasks.storage import Location

BATCH_ROWS = 65_536
_FORMULA = r"^(\s*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}]|[\t\r])"
_NUMBER = r"^\s*[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?$"
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_SCORES = ("decision", "supported")


def table_writer(
    location: Location, source: Location | None = None, marks: Collection[str] = _SCORES
) -> AbstractContextManager[Callable[[pd.DataFrame], None]]:
    """Return a context manager that yields a function for writing DataFrames to one table, batch by batch.

    The file gets no wider permissions than `source`. An existing table of several columns is replaced only if it has
    the columns in `marks`. A database's `Table` takes only scores, and replaces only scores.
    """
    if isinstance(target := to_write(location), Table):
        return _database_writer(target, source)
    return _file_writer(location, source, marks)


def write_scores(scores: pd.DataFrame, location: Location, *, into: str | None = None) -> None:
    """Write the result of `decide` as `ccn score` does: atomically, and replacing no table except earlier scores.

    `location` is a .csv, .tsv or .parquet file, or a database's SQLAlchemy URL with the table's name in `into`.

    >>> import pandas as pd, tempfile
    >>> from ccn_tasks import read_table, write_scores
    >>> scores = pd.DataFrame({"id": ["007"], "decision": ["E-Mail"], "gain": [1.5], "supported": [True]})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_scores(scores, f"sqlite:///{folder}/shop.db", into="scores")
    ...     read_table(f"sqlite:///{folder}/shop.db", query="SELECT id, decision FROM scores")
        id decision
    1  007   E-Mail
    """
    # A column of Python objects gets its type from all its rows, so that every batch has the same one.
    objects = {name: _array(column) for name, column in scores.items() if column.dtype == object}
    scores = scores.assign(**{str(name): pd.arrays.ArrowExtensionArray(cells) for name, cells in objects.items()})
    with table_writer(to_write(location, into)) as write:
        for start in range(0, max(len(scores), 1), BATCH_ROWS):
            write(scores.iloc[start : start + BATCH_ROWS])


@contextmanager
def _database_writer(target: Table, source: Location | None) -> Iterator[Callable[[pd.DataFrame], None]]:
    from ccn_tasks.data.files.sql.scores import scores_writer

    with scores_writer(target, source) as write:
        yield lambda frame: write(pa.table([_array(column) for _, column in frame.items()], list(frame.columns)))


@contextmanager
def _file_writer(
    location: Location, source: Location | None, marks: Collection[str]
) -> Iterator[Callable[[pd.DataFrame], None]]:
    suffix = PurePath(location).suffix.lower()
    if suffix not in (*PARQUET, *_SEPARATORS):
        raise SetupError(
            f"The output must end in .csv, .tsv or .parquet, but it is {quote(location)}. "
            "Only a folder of Parquet parts can be scored into a folder."
        )
    if marks:
        _check_replaceable(location, marks)
    with (
        storage.atomic_file(location, source=source) as scratch,
        pa.OSFile(str(scratch), "wb") as file,
        ExitStack() as stack,
    ):
        writer: Any = None
        writing: list[Future] = []

        def write(frame: pd.DataFrame) -> None:
            nonlocal writer
            arrays = [_array(column) for _, column in frame.items()]
            names = pa.array(list(frame.columns), pa.string())
            if suffix in _SEPARATORS:
                arrays = [_inert(array) for array in arrays]
                names = _inert(names)
            table = pa.table(arrays, names.to_pylist())
            writer = writer or stack.enter_context(_open(file, suffix, table.schema))
            if writing:
                writing.pop().result()
            writing.append(pool.submit(writer.write_table, table))

        # One batch is written while the next is made.
        with ThreadPoolExecutor(1) as pool:
            yield write
        for job in writing:
            job.result()


def write_table(frame: pd.DataFrame, location: Location, source: Location | None = None) -> None:
    """Write one DataFrame as CSV, TSV or Parquet, replacing any file that is there."""
    with table_writer(location, source, marks=()) as write:
        write(frame)


def _check_replaceable(location: Location, marks: Collection[str]) -> None:
    if not storage.exists(location):
        return
    storage.check_output(location, PurePath(location).suffix.lower())
    try:
        # Latin-1 takes any bytes, and the marks are ASCII.
        with open_table(location, Reading("latin-1"), marks) as table:
            names = table.header.names
    except InputError:  # no table at all
        return
    if len(names) > 1 and not set(marks) <= {name.removeprefix("\xef\xbb\xbf") for name in names}:
        raise SetupError(
            f"The output {quote(location)} would replace a table of another kind, which lacks the columns "
            f"{listing(marks)}. Choose another name, or delete it first."
        )


def _open(file: pa.OSFile, suffix: str, schema: pa.Schema) -> Any:
    if suffix in _SEPARATORS:
        return csv.CSVWriter(file, schema, write_options=csv.WriteOptions(delimiter=_SEPARATORS[suffix]))
    from pyarrow import parquet

    ids = [field for field in schema if pa.types.is_integer(field.type)]
    if ids and set(_SCORES) <= set(schema.names):  # unless told otherwise, pandas reads integers with a gap as floats
        nullable = pa.schema(ids).empty_table().to_pandas().convert_dtypes()
        schema = schema.with_metadata(pa.Schema.from_pandas(nullable, preserve_index=False).metadata)
    return parquet.ParquetWriter(file, schema, use_dictionary=["decision", "recommended"])


def _array(column: pd.Series) -> pa.Array:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":  # Arrow takes a bare array much sooner
        cells = column.to_numpy()
        return pa.array(cells, from_pandas=cells.dtype.kind == "f" and bool(np.isnan(cells).any()))
    try:
        array = pa.array(column, from_pandas=column.hasnans)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):  # numbers among text, or an integer beyond 64 bits
        array = pa.array(as_text(column))
    return array.cast(array.type.value_type) if pa.types.is_dictionary(array.type) else array


def _inert(array: pa.Array) -> pa.Array:
    """Return the array with an apostrophe put before any text that a spreadsheet would run as a formula."""
    if is_binary(array.type) or array.type == pa.uuid():
        array = pa.array(
            [None if value is None else str(bytes_as_text(value)) for value in array.to_pylist()], pa.string()
        )
    if not (pa.types.is_string(array.type) or pa.types.is_large_string(array.type)):
        return array
    risky = compute.and_not(
        compute.match_substring_regex(array, _FORMULA), compute.match_substring_regex(array, _NUMBER)
    )
    return compute.if_else(risky, compute.utf8_replace_slice(array, 0, 0, "'"), array)
