"""Temporary files in which a job stores numbers for a later pass, so that they need not stay in memory."""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import IO, Protocol


class Spill(Protocol):
    """The interface of named temporary files that last for one run, and that every worker of the run can read."""

    def writer(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Open the named file for writing, replacing any file of that name."""

    def reader(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Open the named file for reading from its start."""


class TemporaryFiles:
    """A `Spill` for one thread, in anonymous temporary files that vanish when `files` closes or the process dies."""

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
