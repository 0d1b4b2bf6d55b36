"""A stored cohort as a list of parts, each of which is one job. A file is a single part."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import PurePath
from typing import NamedTuple, Protocol

import pandas as pd

from ccn_tasks import storage
from ccn_tasks.cohorts.folders import Folder
from ccn_tasks.cohorts.spilling import Spill, TemporaryFiles
from ccn_tasks.cohorts.staging import Staging
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.files.reading import Reading, TableReader, open_table
from ccn_tasks.decision.executor import HERE, Executor, on_threads
from ccn_tasks.storage import Location


class Cohort(Protocol):
    """The interface of a cohort that is read part by part. `names` are the columns to read, or None for all."""

    def __len__(self) -> int:
        """Return the number of parts."""

    @property
    def known_rows(self) -> int:
        """Return the number of rows if it is known before they are read, and otherwise 0."""

    def whole(self) -> TableReader:
        """Return a reader of all the parts as one table."""

    def first_batch(self, names: list[str] | None) -> tuple[pd.DataFrame, Spelling]:
        """Return the cohort's first batch of rows, and the `Spelling` of numbers that was inferred from it."""

    def batches(self, at: int, names: list[str] | None) -> Iterator[pd.DataFrame]:
        """Yield the batches of part number `at`, indexed by their row numbers in the whole cohort."""


class OneTable:
    """A `Cohort` of one part: a file, or a folder that is read from end to end."""

    known_rows = 0

    def __init__(self, table: TableReader) -> None:
        self._table = table
        self._begun: Iterator[pd.DataFrame] | None = None

    def __len__(self) -> int:
        return 1

    def whole(self) -> TableReader:
        return self._table

    def first_batch(self, names: list[str] | None) -> tuple[pd.DataFrame, Spelling]:
        """Return the first batch and its `Spelling`. The next `batches` call reuses it, and needs the same `names`."""
        source = self._table.batches(names)
        first = next(source)
        self._begun = chain([first], source)
        return first, self._table.spelling

    def batches(self, at: int, names: list[str] | None) -> Iterator[pd.DataFrame]:
        source = self._begun or self._table.batches(names)
        self._begun = None
        return source


class Opened(NamedTuple):
    """An open cohort, the executor that runs its parts, and the temporary files that they keep for a later pass."""

    cohort: Cohort
    executor: Executor
    spill: Spill


def in_parts(cohort: Location, output: Location) -> bool:
    """Return whether to score part by part: `cohort` is a folder, and `output` has no extension or ends in a slash."""
    if storage.is_database(cohort) or storage.is_database(output):
        return False
    if PurePath(output).suffix and not str(output).endswith("/"):
        return False
    fs, path = storage.filesystem(cohort)
    return bool(fs.isdir(path))


@contextmanager
def open_file(location: Location, reading: Reading, covariates: list[str]) -> Iterator[Opened]:
    """Open any table as a cohort of one part, which is processed in the calling thread."""
    with open_table(location, reading, covariates) as table, ExitStack() as files:
        yield Opened(OneTable(table), HERE, TemporaryFiles(files))


@contextmanager
def open_folder(location: Location, reading: Reading, staging: Staging, executor: Executor | None) -> Iterator[Opened]:
    """Open a folder of Parquet parts as a cohort. Without an `executor`, the parts run on local threads."""
    with ExitStack() as stack:
        executor = executor or stack.enter_context(on_threads())
        yield Opened(Folder.survey(location, reading, executor), executor, staging)
