"""A folder of scores that many workers write, and that no reader can see half of."""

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
SUCCESS = "_SUCCESS"  # what Spark and its kin wait for
UNFINISHED = "UNFINISHED.parquet"  # not Parquet, so that reading the folder fails for as long as this is in it
_OURS = re.compile(rf"part-\d+\.parquet|{MARK}|{SUCCESS}|{UNFINISHED}|\.DS_Store")


@dataclass(frozen=True)
class Staging:
    """A hidden folder beside the output, which every worker can reach and no other account can.

    The parts of the scores wait there until they are published. It is also the run's `Spill`.
    """

    folder: str
    output: str

    def path(self, name: str) -> str:
        """Where a file goes. A worker that wrote to a folder of the same name on its own disk would lose the rows."""
        if not storage.exists(storage.join(self.folder, MARK)):
            raise SetupError(
                f"Every worker must be able to write beside {quote(self.output)}, but one cannot see the run's files "
                "there. Use a shared disk or an object store, and one run at a time for each output."
            )
        return storage.join(self.folder, name)

    def part(self, at: int) -> str:
        """Where one part of the scores waits."""
        return self.path(_part_name(at))

    def scores_writer(self, at: int) -> AbstractContextManager[Callable[[pd.DataFrame], None]]:
        """Write one part of the scores."""
        return table_writer(self.part(at), marks=())

    @contextmanager
    def writer(self, name: str) -> Iterator[IO[bytes]]:
        with storage.atomic_file(self.path(name)) as unfinished, unfinished.open("wb") as file:
            yield file

    def reader(self, name: str) -> AbstractContextManager[IO[bytes]]:
        fs, path = storage.filesystem(storage.join(self.folder, name))
        return fs.open(path, "rb")

    def publish(self, parts: int, executor: Executor, source: Location) -> None:
        """Put the parts in the place of any earlier scores."""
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
        """An object store cannot rename a folder, but it can delete one object, and that is what commits."""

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
    """Make the hidden folder for one run, and clear away whatever a killed run left for this output."""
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
        raise SetupError(f"The scores must lie outside the cohort's folder, but they are {quote(output)}.")
    if output.rpartition("/")[0].endswith(":/"):
        raise SetupError(f"The scores must be a folder within a bucket, but they are {quote(output)}.")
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
