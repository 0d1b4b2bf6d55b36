"""Files in which a job leaves numbers for a later round, so that they need not stay in memory."""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import IO, Protocol


class Spill(Protocol):
    """Named files that last as long as the run, and that each of its workers can read."""

    def writer(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Open a file to write, in place of any that has this name."""

    def reader(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Open a file to read from its start."""


class TemporaryFiles:
    """A `Spill` for one thread. Its files have no name on the disk, and go when `files` closes or the process dies."""

    def __init__(self, files: ExitStack) -> None:
        self._stack = files
        self._files: dict[str, IO[bytes]] = {}

    @contextmanager
    def writer(self, name: str) -> Iterator[IO[bytes]]:
        self._files[name] = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        yield self._files[name]

    @contextmanager
    def reader(self, name: str) -> Iterator[IO[bytes]]:
        self._files[name].seek(0)
        yield self._files[name]
