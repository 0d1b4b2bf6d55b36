"""Files that are either whole or absent, on local disks and at fsspec URLs."""

import hashlib
import json
import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from ccn_tasks.errors import InputError, quote

Location = str | os.PathLike[str]


def is_url(location: Location) -> bool:
    return "://" in str(location)


def filesystem(location: Location) -> tuple[Any, str]:
    import fsspec

    # Another process may have written since the last listing.
    options = {"use_listings_cache": False} if str(location).startswith(("s3", "gs", "gcs")) else {}
    return fsspec.url_to_fs(str(location), **options)


def join(location: Location, *names: str) -> str:
    return "/".join([str(location).rstrip("/"), *names])


def exists(location: Location) -> bool:
    if not is_url(location):
        return Path(location).exists()
    fs, path = filesystem(location)
    return bool(fs.exists(path))


def names_in(folder: Location) -> list[str]:
    """The sorted names in a folder, less any work in progress. A missing folder has none."""
    fs, path = filesystem(folder)
    entries = fs.ls(path, detail=False) if fs.exists(path) else []
    names = (entry.rstrip("/").rpartition("/")[2] for entry in entries if entry.rstrip("/") != path)
    return sorted(name for name in names if not name.startswith("."))


def remove(location: Location) -> None:
    fs, path = filesystem(location)
    with suppress(FileNotFoundError):
        fs.rm_file(path)


def read_bytes(location: Location) -> bytes:
    if not is_url(location):
        return Path(location).read_bytes()
    fs, path = filesystem(location)
    return bytes(fs.cat_file(path))


def read_json(location: Location) -> Any:
    return json.loads(read_bytes(location))


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


@contextmanager
def fetched(location: Location) -> Iterator[Path]:
    """A local path with the content of `location`."""
    with snapshot(location) if is_url(location) else nullcontext(Path(location).expanduser()) as path:
        yield path


@contextmanager
def snapshot(location: Location) -> Iterator[Path]:
    """A local copy, which stays the same whatever happens to the original."""
    fs, path = filesystem(location)
    with tempfile.TemporaryDirectory() as folder:
        local = Path(folder, path.rpartition("/")[2])
        fs.get_file(path, str(local))
        yield local


@contextmanager
def atomic_file(location: Location, *, exclusive: bool = False) -> Iterator[Path]:
    """A scratch path that becomes `location` if the block succeeds.

    With `exclusive`, the first writer wins and the others get `FileExistsError`.
    """
    if is_url(location):
        fs, path = filesystem(location)
        if "file" not in fs.protocol:
            with tempfile.TemporaryDirectory() as folder:
                yield (scratch := Path(folder, path.rpartition("/")[2]))
                fs.put_file(str(scratch), path, mode="create" if exclusive else "overwrite")
            return
        location = path
    target = Path(location).resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"The output must be a file, but {quote(location)} is a folder or a device.")
    with _beside(target) as scratch:
        yield scratch
        _flush(scratch)
        if exclusive:
            os.link(scratch, target)
        else:
            if target.exists():
                shutil.copymode(target, scratch)
            scratch.replace(target)


@contextmanager
def atomic_folder(location: Location, marker: str) -> Iterator[Path]:
    """A scratch folder whose files go to `location` if the block succeeds. `marker` names the file that goes last.

    Files of the user's own in the folder are kept. A reader must check the others against the marker, since a
    crash can fall between the renames.
    """
    if is_url(location):
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
            for file in sorted(Path(folder).iterdir(), key=lambda file: file.name == marker):
                copy(file, join(location, file.name))
        return
    target = Path(location).resolve()
    if target.is_file():
        raise InputError(f"The output must be a folder, but {quote(location)} is a file.")
    with _beside(target / marker if target.exists() else target) as scratch:
        scratch.mkdir()
        yield scratch
        files = sorted(scratch.iterdir(), key=lambda file: file.name == marker)
        for file in files:
            _flush(file)
        if not target.exists():
            scratch.replace(target)
            return
        for file in files:
            file.replace(target / file.name)


def copy(source: Path, location: Location) -> None:
    with atomic_file(location) as scratch:
        shutil.copyfile(source, scratch)


def write_text(location: Location, text: str, *, exclusive: bool = False) -> None:
    with atomic_file(location, exclusive=exclusive) as scratch:
        scratch.write_bytes(text.encode())


def to_json(content: Any) -> str:
    """Strict JSON: NumPy values become plain ones, and numbers that are not finite become null."""
    loose = json.dumps(content, default=lambda value: value.tolist())
    return json.dumps(json.loads(loose, parse_constant=lambda _: None), indent=2, ensure_ascii=False) + "\n"


def write_json(location: Location, content: Any, *, exclusive: bool = False) -> None:
    write_text(location, to_json(content), exclusive=exclusive)


@contextmanager
def _beside(target: Path) -> Iterator[Path]:
    """A hidden path on the target's file system, so that a rename is atomic."""
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".partial-{fingerprint(platform.node())[:8]}-"
    for left in target.parent.glob(f"{prefix}[0-9]*"):  # by a process of this machine that may have been killed
        import psutil

        if not psutil.pid_exists(int(left.name.split("-")[2])):
            shutil.rmtree(left, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"{prefix}{os.getpid()}-", dir=target.parent) as folder:
        yield Path(folder, "unfinished")


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
