"""A folder of scores that many workers write, and that no reader can see half of."""

import io
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ccn_tasks import scratch, storage
from ccn_tasks.cohorts.parts import absolute
from ccn_tasks.cohorts.spreading import Workers
from ccn_tasks.errors import SetupError, quote
from ccn_tasks.storage import Location

MARK = "_CCN_SCORES"  # only a folder that has this is ever replaced
SUCCESS = "_SUCCESS"  # what Spark and its kin wait for
UNFINISHED = "UNFINISHED.parquet"  # not Parquet, so that reading the folder fails for as long as this is in it
_OURS = re.compile(rf"part-\d+\.parquet|{MARK}|{SUCCESS}|{UNFINISHED}|\.DS_Store")


@dataclass(frozen=True)
class Staging:
    """A hidden folder beside the output, which every worker can reach and no other account can."""

    folder: str
    output: str

    def path(self, name: str) -> str:
        """A worker that wrote to a folder of the same name on a disk of its own would lose the rows."""
        if not storage.exists(storage.join(self.folder, MARK)):
            raise SetupError(
                f"Every worker must be able to write beside {quote(self.output)}, but one cannot see the run's files "
                "there. Use a shared disk or an object store, and one run at a time for each output."
            )
        return storage.join(self.folder, name)

    def part(self, at: int) -> str:
        return self.path(_part_name(at))

    def save(self, name: str, array: np.ndarray) -> None:
        with storage.atomic_file(self.path(name)) as unfinished, unfinished.open("wb") as file:
            np.save(file, array)

    def load(self, name: str) -> np.ndarray:
        return np.load(io.BytesIO(storage.read_bytes(storage.join(self.folder, name))))

    def publish(self, parts: int, workers: Workers, source: Location) -> None:
        """Put the parts in the place of any earlier scores."""
        check_replaceable(self.output, source)
        if target := storage.local_path(self.output):
            self._rename(parts, target, source)
        else:
            self._copy(parts, workers)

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

    def _copy(self, parts: int, workers: Workers) -> None:
        """An object store cannot rename a folder, but it can delete one object, and that is what commits."""

        def copy_part(at: int) -> None:
            fs, origin = storage.filesystem(self.part(at))
            fs.cp_file(origin, storage.filesystem(storage.join(self.output, _part_name(at)))[1])

        storage.write_text(storage.join(self.output, UNFINISHED), "These scores are still being written.\n")
        storage.write_text(storage.join(self.output, MARK), "")
        for name in set(storage.names_in(self.output)) - {UNFINISHED, MARK, *map(_part_name, range(parts))}:
            storage.remove(storage.join(self.output, name))
        list(workers.each(copy_part, parts))
        storage.remove(storage.join(self.output, UNFINISHED))
        storage.write_text(storage.join(self.output, SUCCESS), "")


@contextmanager
def staging(output: Location, cohort: Location) -> Iterator[Staging]:
    """Whatever a killed run left for this output goes."""
    target = absolute(output)
    check_replaceable(target, cohort)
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


def check_replaceable(output: str, cohort: Location) -> None:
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
