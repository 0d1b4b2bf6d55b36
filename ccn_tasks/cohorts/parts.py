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
    """Rows that are read part by part. `names` are the columns to read, or None for all."""

    def __len__(self) -> int:
        """The number of parts."""

    @property
    def known_rows(self) -> int:
        """The number of rows, if it is known before they are read, and otherwise 0."""

    def whole(self) -> TableReader:
        """All the parts as one table."""

    def first_batch(self, names: list[str] | None) -> tuple[pd.DataFrame, Spelling]:
        """The cohort's first rows, and what they show of how it spells numbers."""

    def batches(self, at: int, names: list[str] | None) -> Iterator[pd.DataFrame]:
        """One part's rows, numbered as in the whole cohort."""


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
        """The next pass, which must be over the same columns, carries on from this batch and need not read it again."""
        source = self._table.batches(names)
        first = next(source)
        self._begun = chain([first], source)
        return first, self._table.spelling

    def batches(self, at: int, names: list[str] | None) -> Iterator[pd.DataFrame]:
        source = self._begun or self._table.batches(names)
        self._begun = None
        return source


class Opened(NamedTuple):
    """A cohort, the executor that runs its parts, and where they keep what a later round needs."""

    cohort: Cohort
    executor: Executor
    spill: Spill


def in_parts(cohort: Location, output: Location) -> bool:
    """Whether the cohort is a folder, and the output is named as one: with no ending, or with a closing slash."""
    if storage.is_database(cohort) or storage.is_database(output):
        return False
    if PurePath(output).suffix and not str(output).endswith("/"):
        return False
    fs, path = storage.filesystem(cohort)
    return bool(fs.isdir(path))


@contextmanager
def open_file(location: Location, reading: Reading, covariates: list[str]) -> Iterator[Opened]:
    """Open any table as one part, which runs in the calling thread."""
    with open_table(location, reading, covariates) as table, ExitStack() as files:
        yield Opened(OneTable(table), HERE, TemporaryFiles(files))


@contextmanager
def open_folder(location: Location, reading: Reading, staging: Staging, executor: Executor | None) -> Iterator[Opened]:
    """Open a folder of Parquet parts. With no `executor`, this machine's threads run them."""
    with ExitStack() as stack:
        executor = executor or stack.enter_context(on_threads())
        yield Opened(Folder.survey(location, reading, executor), executor, staging)
