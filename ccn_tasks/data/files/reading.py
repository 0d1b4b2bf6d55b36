"""Reading a table of any supported format through one interface."""

import errno
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from ccn_tasks.data.cells.columns import as_read, is_id, is_named_as_id
from ccn_tasks.data.cells.names import Header, check_header, label
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.files import columnar
from ccn_tasks.data.files.compressed import COMPRESSED, unpacked
from ccn_tasks.data.files.delimited import Delimited
from ccn_tasks.data.files.json_lines import JSON_LINES, read_json_lines
from ccn_tasks.data.files.options import Reading
from ccn_tasks.data.files.sql.locations import to_read
from ccn_tasks.data.files.sql.snapshots import NAME, fetched
from ccn_tasks.data.files.statistical import STATISTICAL, read_statistical
from ccn_tasks.data.files.summaries import check_summaries
from ccn_tasks.data.files.workbooks import EXCEL, read_worksheet
from ccn_tasks.errors import InputError, private, quote
from ccn_tasks.storage import Location

Result = TypeVar("Result")
BATCH_CELLS = 1_700_000
_UNREAD = {
    (".json",): "one JSON document. Save it as CSV, or with one object on each line and the ending .jsonl",
    (".tar", ".tgz", ".7z", ".rar"): "an archive of a kind that is not read. Unpack it first",
    (".rds", ".rda", ".rdata", ".pkl", ".pickle"): "a saved object of R or Python. Save it as CSV or Parquet",
}


class Source(Protocol):
    """The interface of a reader for one file format. Its batches hold at least the columns that were asked for."""

    names: list[str]

    def batches(self, names: list[str], size: int) -> Iterator[pd.DataFrame]:
        """Yield DataFrames of about `size` rows, indexed by the row numbers that error messages cite."""


class Whole:
    """A `Source` for a table that is already in memory, because its format cannot be read in batches.

    `codes` holds the stored numbers of the columns that have value labels, and `labels` each column's description.
    """

    def __init__(
        self, table: pd.DataFrame, codes: dict[str, pd.Series] | None = None, labels: dict[str, str] | None = None
    ) -> None:
        self.table = table
        self.codes = codes or {}
        self.labels = labels or {}
        self.names = list(table)

    def batches(self, names: list[str], size: int) -> Iterator[pd.DataFrame]:
        return (self.table.iloc[start : start + size] for start in range(0, max(len(self.table), 1), size))


class TableReader:
    """A reader of a table's header and of its rows in batches. Text files give text, and other formats keep types."""

    def __init__(self, path: Path, source: Source, reading: Reading) -> None:
        self.path = path
        self._source = source
        self.header = Header(filter(None, source.names))
        self.labels = source.labels if isinstance(source, Whole) else {}
        semicolons = isinstance(source, Delimited) and source.separator == ";"
        self.spelling = Spelling(reading.decimal, reading.dates, reading.first_year, point_is_safe=not semicolons)

    def take_as_id(self, name: str | None) -> None:
        """Treat column `name` as the id: read its stored numbers, not its Stata, SPSS or SAS value labels."""
        if isinstance(source := self._source, Whole) and name and (column := self.header.get(name)) in source.codes:
            source.table[column] = source.codes[str(column)]

    def take_as_categories(self, names: Collection[str]) -> None:
        """Read these Parquet text columns as categoricals, which is faster. It has no effect on other formats."""
        if isinstance(self._source, columnar.Parquet):
            self._source.keep_dictionaries(names)

    def guess_ids(self) -> None:
        """Apply `take_as_id` to each value-labelled column that looks like an id. For use when no id was named."""
        for name, codes in self._source.codes.items() if isinstance(self._source, Whole) else ():
            if codes.is_unique and (is_named_as_id(codes) or is_id(codes)):
                self.take_as_id(name)

    def batches(self, columns: Collection[str] | None = None) -> Iterator[pd.DataFrame]:
        """Yield the rows of `columns` (default: all) in DataFrames. A table with no rows yields one empty DataFrame."""
        names = list(dict.fromkeys(self.header.names if columns is None else columns))
        size = min(65_536, max(1024, BATCH_CELLS // max(len(names), 1)))
        is_columnar = isinstance(self._source, columnar.Columnar)
        with _damage(self.path):
            source = self._source.batches(names, size)
            # Text may open with a block of empty rows.
            first = next(source)
            while not len(first) and (batch := next(source, None)) is not None:
                first = batch
            self.spelling.learn(first)
            before = None
            for batch in chain([first], filter(len, source)):
                if not is_columnar:
                    check_summaries(batch, before, self.spelling)
                yield batch if is_columnar and before is not None else batch[names]
                before = batch

    def read(self, columns: Collection[str] | None = None) -> pd.DataFrame:
        """Return all the rows of `columns` (default: all) as one DataFrame. Raise InputError if there are no rows."""
        table = pd.concat(self.batches(columns))
        if not len(table) and self.path.name == NAME:
            raise InputError("The query must select rows, but it selects none.")
        if not len(table):
            raise InputError(f"The file {quote(self.path.name)} must hold rows, but it is empty below its header.")
        return table


@contextmanager
def open_table(location: Location, reading: Reading, wanted: Collection[str] = ()) -> Iterator[TableReader]:
    """Open a file of any format, or a database `Query`, and yield a `TableReader` for it.

    `wanted` names columns that the table should have. They help to tell its header from any notes above it.
    """
    with fetched(location) as path, ExitStack() as stack:
        if not (path.is_file() or path.is_dir()):
            raise InputError(f"The table {quote(path)} must be a file or a folder, but there is no such file.")
        with _damage(path):
            packed = path.is_file() and path.suffix.lower() in COMPRESSED
            source = _source(stack.enter_context(unpacked(path)) if packed else path, reading, wanted)
        yield TableReader(path, source, reading)


def _source(path: Path, reading: Reading, wanted: Collection[str]) -> Source:
    suffix = path.suffix.lower()
    if path.is_file() and not path.stat().st_size:
        raise InputError(f"The file {quote(path.name)} must hold a table, but it is empty.")
    if path.is_dir() or suffix in columnar.PARQUET:
        return columnar.Parquet(path)
    for endings, what in _UNREAD.items():
        if suffix in endings:
            raise InputError(f"The file {quote(path.name)} must be a table, but it is {what}.")
    if suffix in columnar.FEATHER:
        return columnar.Feather(path)
    if suffix in JSON_LINES:
        return Whole(read_json_lines(path, reading.encoding))
    if suffix in EXCEL:
        return Whole(read_worksheet(path, reading.sheet, wanted))
    if suffix in STATISTICAL:
        return Whole(*read_statistical(path, reading.encoding))
    return Delimited(path, reading.encoding, wanted)


@contextmanager
def _damage(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each format's library has errors of its own for a damaged file
        ours = isinstance(error, InputError | MemoryError | ImportError)
        if ours or getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise
        kind = "folder of Parquet parts" if path.is_dir() else f"{path.suffix.lower()} table"
        raise InputError(f"{quote(path.name)} cannot be read as a {kind}: {private(error)}") from None


def read_table(location: Location, *, query: str | None = None, **reading: Any) -> pd.DataFrame:
    """Read a file, a folder of Parquet parts or a URL as the commands do. Its ending gives its format.

    With a `query`, the location is a database's SQLAlchemy URL. docs/databases.md says where its password comes from.

    Numbers, booleans and dates are typed however they are spelt, and other text becomes categories. Whole numbers stay
    whole, and digits with leading zeros stay text. The index holds the row numbers that messages cite. What is
    ambiguous raises an `InputError` that names the option to give: `encoding`, `decimal`, `dates`, `first_year` or
    `sheet`. docs/studies.md has the formats and the rules.

    >>> import pathlib, tempfile
    >>> from ccn_tasks import read_table
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "people.csv")
    ...     _ = path.write_text("Spring campaign\\nid;balance;joined\\n007;1.250,50;01/02/2024\\n008;(12,25);\\n")
    ...     read_table(path, dates="day-first")
        id  balance     joined
    3  007  1250.50 2024-02-01
    4  008   -12.25        NaT
    """
    with open_table(to_read(location, query), Reading(**reading)) as table:
        table.guess_ids()
        frame = table.read()
        return pd.DataFrame({name: as_read(column, table.spelling) for name, column in frame.items()})


def frame_of(cells: list[dict] | dict) -> pd.DataFrame:
    """Return a DataFrame from records or a dict of columns. Integers with gaps stay integers, to keep ids exact."""
    table = pd.DataFrame(cells)
    if len(table) > 1 and (gappy := [name for name, each in table.items() if each.dtype == float and each.hasnans]):
        given = pd.DataFrame(cells, dtype=object)
        for name in gappy:
            if pd.api.types.infer_dtype(given[name].dropna()) == "integer":
                table[name] = pd.array([None if pd.isna(cell) else cell for cell in given[name]])
    return table


def like(given: Any, result: Result) -> Result:
    """Return `result` as a Polars frame, with its `attrs`, if it is a DataFrame and `given` is Polars data.

    Otherwise return `result` unchanged.
    """
    if not (isinstance(result, pd.DataFrame) and _is_polars(given)):
        return result
    frame = sys.modules["polars"].from_pandas(result.rename(columns=str))
    frame.attrs = result.attrs
    return frame


def _is_polars(data: Any) -> bool:
    return type(data).__module__.startswith("polars.")


def as_frame(data: Any) -> pd.DataFrame:
    """Return tabular data as a DataFrame with string column names. An array's columns become x0, x1 and so on."""
    if not isinstance(data, pd.DataFrame):
        if _is_polars(data) and hasattr(data, "collect"):
            return as_frame(data.collect())
        if isinstance(data, pa.Table | pa.RecordBatch) or _is_polars(data):
            return as_frame(data.to_pandas(integer_object_nulls=True))  # a float may round an id
        if hasattr(data, "to_pandas"):
            return as_frame(data.to_pandas())
        if np.ndim(data) != 2:
            raise InputError(f"X must be a DataFrame or a 2-D array, but it has {np.ndim(data)} dimensions.")
        data = pd.DataFrame(data, copy=False).add_prefix("x").infer_objects()
    given = data.columns.tolist()
    names = [f"x{name}" if isinstance(name, int) else label(name) for name in given]
    check_header(names)
    return data.copy(deep=False) if names == given else data.set_axis(names, axis=1)
