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
    """Yield a hidden temporary folder in `parent` or the system's temporary folder, and remove it afterwards.

    Any such folders that dead processes of this machine left there are removed first.
    """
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
    """Create an empty temporary file at `path`, which should be in a scratch folder, and yield the path.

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
    """On Linux, raise the limit on open files if needed, so that `count` scratch files can be open at once."""
    if sys.platform == "linux":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 2 * count > soft:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + count, hard), hard))
