"""Working files that only their owner can read, and that do not outlive a killed process."""

import hashlib
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def folder(parent: Path | None = None) -> Iterator[Path]:
    """A hidden folder, by default in the temporary one. Any that a dead process of this machine left there goes."""
    parent = parent or Path(tempfile.gettempdir())
    parent.mkdir(parents=True, exist_ok=True)
    prefix = f".partial-{hashlib.sha256(platform.node().encode()).hexdigest()[:8]}-"
    for left in parent.glob(f"{prefix}[0-9]*"):
        import psutil

        if (owner := left.name.split("-")[2]).isdecimal() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(left, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"{prefix}{os.getpid()}-", dir=parent) as made:
        yield Path(made)


@contextmanager
def file(path: Path) -> Iterator[Path]:
    """An empty file at `path`, in a scratch folder.

    On Linux the path is only a link to an open file that has no name, so the content goes when the process does.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=path.parent) as unnamed:
        if (handle := Path(f"/proc/self/fd/{unnamed.fileno()}")).exists():
            path.symlink_to(handle.parent.resolve() / handle.name)  # by process number, which holds in other processes
        else:
            path.touch()
        yield path


def allow_open_files(count: int) -> None:
    """Make room for this many scratch files at once."""
    if sys.platform == "linux":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 2 * count > soft:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + count, hard), hard))
