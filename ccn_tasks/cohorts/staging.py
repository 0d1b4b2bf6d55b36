"""Writing a folder of scores from many workers, so that a reader never sees a half-written result."""

import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import pandas as pd

from ccn_tasks import scratch, storage
from ccn_tasks.cohorts.folders import absolute
from ccn_tasks.data.files.writing import table_writer
from ccn_tasks.decision.executor import Executor
from ccn_tasks.errors import SetupError, quote
from ccn_tasks.storage import Location

MARK = "_CCN_SCORES"  # only a folder that has this is ever replaced
SUCCESS = "_SUCCESS"  # the marker file that Spark and similar tools wait for
UNFINISHED = "UNFINISHED.parquet"  # deliberately invalid Parquet, so that reading an unfinished folder fails
_OURS = re.compile(rf"part-\d+\.parquet|{MARK}|{SUCCESS}|{UNFINISHED}|\.DS_Store")


@dataclass(frozen=True)
class Staging:
    """A hidden folder beside the output, which every worker can reach and no other account can.

    The parts of the scores wait there until they are published. It is also the run's `Spill`.
    """

    folder: str
    output: str

    def path(self, name: str) -> str:
        """Return a file's path in the staging folder. Raise SetupError if this worker cannot see the shared folder."""
        if not storage.exists(storage.join(self.folder, MARK)):
            raise SetupError(
                f"Every worker must be able to write beside {quote(self.output)}, but one cannot see the run's files "
                "there. Use a shared disk or an object store, and one run at a time for each output."
            )
        return storage.join(self.folder, name)

    def part(self, at: int) -> str:
        """Return the path at which part number `at` of the scores is staged."""
        return self.path(_part_name(at))

    def scores_writer(self, at: int) -> AbstractContextManager[Callable[[pd.DataFrame], None]]:
        """Return a context manager that yields a function for writing batches of scores to staged part number `at`."""
        return table_writer(self.part(at), marks=())

    @contextmanager
    def writer(self, name: str) -> Iterator[IO[bytes]]:
        with storage.atomic_file(self.path(name)) as unfinished, unfinished.open("wb") as file:
            yield file

    def reader(self, name: str) -> AbstractContextManager[IO[bytes]]:
        fs, path = storage.filesystem(storage.join(self.folder, name))
        return fs.open(path, "rb")

    def publish(self, parts: int, executor: Executor, source: Location) -> None:
        """Move the staged parts to the output folder, replacing any earlier scores there."""
        _check_replaceable(self.output, source)
        if target := storage.local_path(self.output):
            self._rename(parts, target, source)
        else:
            self._copy(parts, executor)

    def _rename(self, parts: int, target: Path, source: Location) -> None:
        (finished := Path(self.folder, "finished")).mkdir()
        for name in map(_part_name, range(parts)):
            Path(self.folder, name).rename(finished / name)
        for name in (MARK, SUCCESS):
            (finished / name).touch()
        if target.exists():
            shutil.copymode(target, finished)
        storage.restrict(finished, source)
        if target.exists():
            target.rename(Path(self.folder, "replaced"))
        finished.rename(target)

    def _copy(self, parts: int, executor: Executor) -> None:
        """Copy the parts to the output on an object store, which cannot rename. Deleting `UNFINISHED` commits them."""

        def copy_part(at: int) -> None:
            fs, origin = storage.filesystem(self.part(at))
            fs.cp_file(origin, storage.filesystem(storage.join(self.output, _part_name(at)))[1])

        storage.write_text(storage.join(self.output, UNFINISHED), "These scores are still being written.\n")
        storage.write_text(storage.join(self.output, MARK), "")
        for name in set(storage.names_in(self.output)) - {UNFINISHED, MARK, *map(_part_name, range(parts))}:
            storage.remove(storage.join(self.output, name))
        list(executor.map(copy_part, range(parts)))
        storage.remove(storage.join(self.output, UNFINISHED))
        storage.write_text(storage.join(self.output, SUCCESS), "")


@contextmanager
def open_staging(output: Location, cohort: Location) -> Iterator[Staging]:
    """Yield a `Staging` in a new hidden folder beside `output`, after removing what a killed run left there."""
    target = absolute(output)
    _check_replaceable(target, cohort)
    with ExitStack() as stack:
        if local := storage.local_path(target):
            folder = str(stack.enter_context(scratch.folder(local.parent)))
        else:
            parent, _, name = target.rpartition("/")
            storage.remove(hidden := storage.join(parent, f".{name}.partial"))
            folder = storage.join(hidden, uuid.uuid4().hex)
            stack.callback(storage.remove, folder)
        storage.write_text(storage.join(folder, MARK), "")
        yield Staging(folder, target)


def _check_replaceable(output: str, cohort: Location) -> None:
    if f"{output}/".startswith(f"{absolute(cohort)}/"):
        raise SetupError(f"The scores must lie outside the cohort's folder, but {quote(output)} is inside it.")
    if output.rpartition("/")[0].endswith(":/"):
        raise SetupError(f"The scores must be a folder within a bucket, but {quote(output)} is the bucket itself.")
    fs, path = storage.filesystem(output)
    if not fs.exists(path):
        return
    names = {entry.rstrip("/").rpartition("/")[2] for entry in fs.ls(path, detail=False) if entry.rstrip("/") != path}
    if not fs.isdir(path) or (names and not (names & {MARK, UNFINISHED} and all(map(_OURS.fullmatch, names)))):
        raise SetupError(
            f"The output {quote(output)} would replace something other than a folder of scores. Choose another name, "
            "or delete it first."
        )


def _part_name(at: int) -> str:
    return f"part-{at:06}.parquet"
