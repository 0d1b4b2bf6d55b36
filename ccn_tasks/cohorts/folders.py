"""A folder of Parquet parts as one table, of which any worker can read any part."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pyarrow as pa

from ccn_tasks import scratch, storage
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.files.columnar import Columnar, Parquet
from ccn_tasks.data.files.reading import Reading, TableReader
from ccn_tasks.data.files.schemas import open_parquet, part_schema
from ccn_tasks.decision.executor import Executor
from ccn_tasks.errors import InputError, SetupError, cell, private, quote
from ccn_tasks.storage import Location

FOOTERS = 16  # Parquet footers read by one job, since reading one takes less time than starting a job


class _Footer(NamedTuple):
    rows: int
    size: int
    schema: pa.Schema


class _Part(NamedTuple):
    name: str  # within the folder. It may show a column's value, as in `region=North/0.parquet`
    keys: dict[str, str]
    start: int  # the number of rows in earlier parts
    rows: int
    size: int


@dataclass(frozen=True)
class Folder:
    """A `Cohort` that is a folder of Parquet parts. It is small, so that it can be sent to any worker."""

    folder: str
    reading: Reading
    parts: list[_Part]
    outline: Parquet  # has the columns and types of all the parts, and no rows

    @classmethod
    def survey(cls, location: Location, reading: Reading, executor: Executor) -> "Folder":
        """Return a `Folder` for `location`, reading the Parquet footers on the `executor`. Empty parts are skipped.

        If every part is empty, the first is kept.
        """
        from pyarrow import parquet

        folder = absolute(location)
        listed = _files(folder)
        names = [path.as_posix() for path in listed if not any(step[0] in "._" for step in path.parts)]

        def read_footers(at: int) -> list[_Footer]:
            return [_footer(folder, name) for name in names[at * FOOTERS : (at + 1) * FOOTERS]]

        in_order = (footer for some in executor.map(read_footers, range(-(-len(names) // FOOTERS))) for footer in some)
        footers = dict(zip(names, in_order, strict=True))
        parts = []
        start = 0
        # Let the `Parquet` reader settle the order, types and partition keys, from a copy of the folder with no rows.
        with scratch.folder() as private_folder:
            (empty := private_folder / Path(folder).name).mkdir()
            if any(path.parts[0] == "_delta_log" for path in listed):
                (empty / "_delta_log").mkdir()
            for name, footer in footers.items():
                (empty / name).parent.mkdir(parents=True, exist_ok=True)
                parquet.ParquetWriter(empty / name, footer.schema).close()
            outline = Parquet(empty)
        for path, keys in outline.parts.items():
            footer = footers[name := Path(path).relative_to(empty).as_posix()]
            parts.append(_Part(name, keys, start, footer.rows, footer.size))
            start += footer.rows
        outline.parts = {}
        return cls(folder, reading, [part for part in parts if part.rows] or parts[:1], outline)

    def __len__(self) -> int:
        return len(self.parts)

    @property
    def known_rows(self) -> int:
        """Return the total number of rows, as the parts' Parquet footers state it."""
        return sum(part.rows for part in self.parts)

    def whole(self) -> TableReader:
        """Return a reader of all the parts as one table. Each part is fetched only when its rows are reached."""
        return TableReader(Path(self.folder), _Fetching(self, self.parts), self.reading)

    def first_batch(self, names: list[str] | None) -> tuple[pd.DataFrame, Spelling]:
        table = self.whole()
        return next(table.batches(names)), table.spelling

    def batches(self, at: int, names: list[str] | None = None) -> Iterator[pd.DataFrame]:
        """Yield the batches of part number `at`, indexed by their row numbers in the whole cohort."""
        part = self.parts[at]
        for batch in TableReader(Path(self.folder), _Fetching(self, [part]), self.reading).batches(names):
            batch.index += part.start
            yield batch


class _Fetching(Columnar):
    def __init__(self, cohort: Folder, parts: list[_Part]) -> None:
        super().__init__(cohort.outline.schema)
        self.cohort = cohort
        self.parts = parts

    def records(self, stored: list[str], size: int) -> Iterator[pa.RecordBatch]:
        folder = self.cohort.folder
        reader = copy(self.cohort.outline)
        schema = pa.schema([self.schema.field(name) for name in stored])
        for part in self.parts:
            with _reading(folder, part.name), storage.fetched(storage.join(folder, part.name)) as path:
                reader.parts = {str(path): part.keys}
                if _footer(str(path.parent), path.name)[:2] != (part.rows, part.size):
                    raise InputError(f"The part {cell(part.name)} changed while the cohort was being read.")
                for batch in reader.records(stored, size):
                    yield batch.select(stored).cast(schema)


def absolute(location: Location) -> str:
    """Return a location as an absolute path or a URL, so that it is valid in a worker with another working folder."""
    local = storage.local_path(location)
    return str(local.resolve()) if local else str(location).rstrip("/")


def _files(folder: str) -> list[Path]:
    from pyarrow.fs import FileSelector, LocalFileSystem

    fs, root = storage.filesystem(folder)
    if storage.local_path(folder):  # fsspec would not follow a link to a folder
        entries = LocalFileSystem().get_file_info(FileSelector(root, recursive=True))
        paths = [entry.path for entry in entries if entry.is_file]
    else:
        paths = [path for path in fs.find(root) if not path.endswith("/")]
    return [Path(path).relative_to(root) for path in paths]


def _footer(folder: str, name: str) -> _Footer:
    fs, path = storage.filesystem(storage.join(folder, name))
    with _reading(folder, name), fs.open(path, cache_type="none") as file:
        opened = open_parquet(file)
        return _Footer(opened.metadata.num_rows, file.size, part_schema(opened))


@contextmanager
def _reading(folder: str, name: str) -> Iterator[None]:
    """Re-raise errors in reading a part so that its name, which may hold a column's value, stays out of the logs."""
    try:
        yield
    except FileNotFoundError:
        raise SetupError(
            f"Every worker must be able to read {quote(folder)}, but one finds no part {cell(name)} there."
        ) from None
    except (pa.ArrowInvalid, OSError) as error:
        if isinstance(error, OSError) and (error.errno or type(error) is not OSError):  # Arrow's own have no number
            code = error.errno or (errno.EACCES if isinstance(error, PermissionError) else errno.EIO)
            raise OSError(code, os.strerror(code), folder) from None
        raise InputError(f"The part {cell(name)} cannot be read as Parquet: {private(error)}") from None
