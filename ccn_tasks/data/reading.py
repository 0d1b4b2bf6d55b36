"""One way in for every kind of table."""

import errno
import os
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ccn_tasks.data.columns import typed
from ccn_tasks.data.delimited import Delimited
from ccn_tasks.data.layout import HEAD, check_last_row, drop_blank_rows, find_header
from ccn_tasks.data.names import Header, check_header, label
from ccn_tasks.data.values import Spelling
from ccn_tasks.errors import InputError, listing, private, quote
from ccn_tasks.storage import Location, fetched

PARQUET = (".parquet", ".pq")
EXCEL = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
BATCH_CELLS = 1_700_000


@dataclass(frozen=True)
class Reading:
    """What a file may leave unclear about itself."""

    encoding: str = "utf-8"
    decimal: str | None = None
    dates: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        for name, choices in (("decimal", (".", ",")), ("dates", ("day-first", "month-first"))):
            if getattr(self, name) not in (None, *choices):
                raise InputError(f"{name} must be one of {listing(choices)}, but it is {quote(getattr(self, name))}.")


class Table:
    """A table's header, and its rows in batches. Text files give text cells; the others keep their types."""

    def __init__(self, path: Path, reading: Reading, wanted: Collection[str]) -> None:
        if not path.is_file():
            raise InputError(f"The table {quote(path)} must be a file, but there is no such file.")
        if not path.stat().st_size:
            raise InputError(f"The file {quote(path.name)} must hold a table, but it is empty.")
        self.path, self.suffix = path, path.suffix.lower()
        self.spelling = Spelling(reading.decimal, reading.dates)
        self._text: Delimited | None = None
        self.rows: int | None = None
        with self._damage():
            if self.suffix in PARQUET:
                from pyarrow import parquet

                self._parquet = parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 16)
                stored, self.rows = self._parquet.schema_arrow.names, self._parquet.metadata.num_rows
                check_header(names := [label(name) for name in stored])
                self._stored = dict(zip(names, stored, strict=True))
            elif self.suffix in (*EXCEL, ".dta"):
                self._whole = _stata(path) if self.suffix == ".dta" else _worksheet(path, reading.sheet, wanted)
                names, self.rows = list(self._whole), len(self._whole)
            else:
                self._text = Delimited(path, reading.encoding, wanted)
                names, self.spelling.point_is_safe = self._text.names, self._text.separator != ";"
        self.header = Header(name for name in names if name and not name.startswith("__index_level_"))

    def batches(self, columns: Collection[str] | None = None) -> Iterator[pd.DataFrame]:
        names, last = list(dict.fromkeys(self.header.names if columns is None else columns)), None
        size = min(65_536, max(1024, BATCH_CELLS // max(len(names), 1)))
        with self._damage():
            if self.suffix in PARQUET:
                source = self._parquet_batches(names, size)
            elif self._text:
                source = self._text.batches()
            else:
                source = (self._whole.iloc[start : start + size] for start in range(0, len(self._whole), size))
            for batch in source:
                if len(batch):
                    if last is None:
                        self.spelling.learn_decimal(batch)
                    else:
                        yield last if self.suffix in PARQUET else last[names]
                    last = batch
        if last is None:
            raise InputError(f"The file {quote(self.path.name)} must hold rows, but it is empty below its header.")
        if self.suffix not in PARQUET:
            check_last_row(last)
        yield last[names]

    def read(self) -> pd.DataFrame:
        return pd.concat(self.batches())

    def _parquet_batches(self, names: list[str], size: int) -> Iterator[pd.DataFrame]:
        stored, start = [self._stored[name] for name in names], 1
        header = pd.Index(names, dtype=object)  # much faster to look up in than pandas' own strings
        source = self._parquet.iter_batches(size, columns=stored, use_threads=False)
        with ThreadPoolExecutor(1) as pool:  # one batch is decoded while the last is used
            coming = pool.submit(next, source, None)
            while (batch := coming.result()) is not None:
                coming = pool.submit(next, source, None)
                batch = batch.select(stored)
                frame = batch.to_pandas(ignore_metadata=True, split_blocks=True, types_mapper=_keep_integers(batch))
                frame.columns, frame.index = header, pd.RangeIndex(start, start + len(frame))
                start += len(frame)
                yield frame

    @contextmanager
    def _damage(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each format's library has errors of its own for a damaged file
            if isinstance(error, InputError | MemoryError) or getattr(error, "errno", None) not in (None, errno.EINVAL):
                raise
            raise InputError(
                f"The file {quote(self.path.name)} cannot be read as a {self.suffix} table: {private(error)}"
            ) from error


@contextmanager
def open_table(location: Location, reading: Reading, wanted: Collection[str] = ()) -> Iterator[Table]:
    """`wanted` names columns that the table should have, which tells its header from any notes above it."""
    with fetched(location) as path:
        yield Table(path, reading, wanted)


def read_table(location: Location, **reading: Any) -> pd.DataFrame:
    """Read a CSV, TSV, Parquet, Excel or Stata file as the commands do, with numbers and dates typed.

    Digits with leading zeros stay text. The options are `encoding`, `decimal`, `dates` and `sheet`.
    """
    with open_table(os.fspath(location), Reading(**reading)) as table:
        frame = table.read()
        return pd.DataFrame({name: typed(column, table.spelling) for name, column in frame.items()})


def as_frame(data: Any) -> pd.DataFrame:
    """A DataFrame with text for column names. An array's columns are x0, x1 and so on."""
    if not isinstance(data, pd.DataFrame):
        if hasattr(data, "to_pandas"):
            return as_frame(data.to_pandas())
        if np.ndim(data) != 2:
            raise InputError(f"X must be a DataFrame or a 2-D array, but it has {np.ndim(data)} dimensions.")
        data = pd.DataFrame(data, copy=False).add_prefix("x").infer_objects()
    names = [f"x{name}" if isinstance(name, int) else label(name) for name in data.columns]
    check_header(names)
    return data.set_axis(names, axis=1)


def _keep_integers(batch: pa.RecordBatch) -> Any:
    """Whole numbers with gaps would otherwise become floats, and long ids would lose digits."""
    gappy = {column.type for column in batch.columns if pa.types.is_integer(column.type) and column.null_count}
    return {kind: pd.ArrowDtype(kind) for kind in gappy}.get


def _stata(path: Path) -> pd.DataFrame:
    table = pd.read_stata(path, order_categoricals=False)
    return table.set_axis(range(1, len(table) + 1))


def _worksheet(path: Path, sheet: str | None, wanted: Collection[str]) -> pd.DataFrame:
    """The named sheet, or the one that best holds the wanted columns."""
    from python_calamine import CalamineWorkbook

    with CalamineWorkbook.from_path(path) as book:
        if sheet is not None and sheet not in book.sheet_names:
            raise InputError(f"The workbook has no sheet {quote(sheet)}. Its sheets are {listing(book.sheet_names)}.")
        names = [sheet] if sheet else book.sheet_names
        sheets = {n: book.get_sheet_by_name(n, load_merged_cells=False).to_python(skip_empty_area=False) for n in names}
    fits = {name: find_header([list(map(label, row)) for row in rows[:HEAD]], wanted) for name, rows in sheets.items()}
    best = max(names, key=lambda name: fits[name][0])
    if len(rivals := [name for name in names if fits[name][0][0] == fits[best][0][0] > 0]) > 1:
        full = [name for name in rivals if 2 * fits[name][0][2] > fits[best][0][2]]
        if len(full) > 1:
            raise InputError(f"The sheets {listing(full)} all hold the columns. Name one with the sheet option.")
    if not sheets[best]:
        raise InputError(f"The file {quote(path.name)} must hold a table, but it is empty.")
    at = fits[best][1]
    header, rows = [label(name) for name in sheets[best][at]], sheets[best][at + 1 :]
    check_header(header)
    table = pd.DataFrame(rows, columns=header, index=range(at + 2, at + 2 + len(rows)), dtype=object)
    table = drop_blank_rows(table.loc[:, table.columns != ""])
    return pd.DataFrame({name: _cells(column) for name, column in table.items()})


def _cells(column: pd.Series) -> pd.Series:
    """A worksheet column as numbers if all its cells are, else as the text that they show."""
    filled = column.mask(column == "")
    if all(isinstance(value, int | float) and not isinstance(value, bool) for value in filled):
        return filled.astype(float).convert_dtypes()
    return column.map(lambda value: value if isinstance(value, str) else label(value)).astype("str")
