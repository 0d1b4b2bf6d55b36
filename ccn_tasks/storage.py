"""Atomic reading and writing of files, on local disks and at fsspec URLs. A file is either whole or absent.

A file that is written from a `source` gives other accounts no more access than that source does.
"""

import errno
import hashlib
import json
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

from ccn_tasks import scratch
from ccn_tasks.errors import SetupError, quote

Location = str | os.PathLike[str]
_CACHES = re.compile(r"^((simplecache|filecache|blockcache|cached)::)+")
_EXCLUSIVE = {"s3", "gs", "abfs", "memory"}  # other file systems check and then write, so two writers can both win
_OBJECT_STORES = ("s3://", "s3a://", "gs://", "gcs://", "abfs://", "abfss://", "az://")
# What s3fs, gcsfs and adlfs let through when a connection fails. These go by name, since each library is optional.
_CONNECTION_ERRORS = {
    "aiohttp.client_exceptions.ClientConnectionError",
    "aiohttp.client_exceptions.ClientPayloadError",
    "azure.core.exceptions.IncompleteReadError",
    "azure.core.exceptions.ServiceRequestError",
    "azure.core.exceptions.ServiceResponseError",
    "botocore.exceptions.ConnectionError",
    "botocore.exceptions.HTTPClientError",
    "botocore.exceptions.IncompleteReadError",
}


def is_url(location: Location) -> bool:
    """Whether a location is for fsspec to open, and not a plain path."""
    return "://" in str(location) or bool(_CACHES.match(str(location)))


def is_database(location: Location) -> bool:
    """Whether a location is a database's URL, which is any URL whose scheme fsspec does not know."""
    if not (scheme := re.match(r"([a-z][\w+]+)://", str(location), re.IGNORECASE)):
        return False
    import fsspec

    return scheme[1] not in fsspec.registry and scheme[1] not in fsspec.available_protocols()


def filesystem(location: Location) -> tuple[Any, str]:
    """The fsspec file system of a location, with no cache, and the location's path in it."""
    import fsspec

    if not is_url(location):  # fsspec would take "::" in a name for a chain of file systems
        fs = fsspec.filesystem("file")
        return fs, fs._strip_protocol(os.fspath(location))
    if is_database(location):
        scheme = quote(str(location).partition(":")[0])  # the rest may hold a password
        raise SetupError(
            f"Only a table can be in a database, and no file system is called {scheme}. Give a path or an fsspec URL."
        )
    # Another process may have written since a file or a listing was cached.
    url = _CACHES.sub("", str(location))
    options = {"use_listings_cache": False} if url.startswith(_OBJECT_STORES) else {}  # others may refuse the option
    return fsspec.url_to_fs(url, **options)


@contextmanager
def connection_errors() -> Iterator[None]:
    """Re-raise an object store library's connection failure as `ConnectionError`, so that it is an `OSError`."""
    try:
        yield
    except Exception as error:
        if _CONNECTION_ERRORS.isdisjoint(f"{kind.__module__}.{kind.__name__}" for kind in type(error).__mro__):
            raise
        message = f"The connection to an object store failed ({type(error).__name__})"
        raise ConnectionError(errno.ECONNABORTED, message) from error


def local_path(location: Location) -> Path | None:
    """Return the local path of a location, or None if it is a remote URL or a database."""
    if not is_url(location):
        return Path(os.path.expanduser(location))  # noqa: PTH111  (pathlib's raises for a name like "~$book.xlsx")
    if is_database(location):
        return None
    fs, path = filesystem(location)
    return Path(path) if "file" in _protocols(fs) else None


def join(location: Location, *names: str) -> str:
    """Join a folder, which may be a URL, and names with slashes, and return the result."""
    return "/".join([str(location).rstrip("/"), *names])


def exists(location: Location) -> bool:
    """Whether there is a file or a folder at a location."""
    if local := local_path(location):
        return local.exists()
    fs, path = filesystem(location)
    return bool(fs.exists(path))


def names_in(folder: Location) -> list[str]:
    """Return the sorted names in a folder, without hidden ones such as unfinished files. A missing folder has none."""
    fs, path = filesystem(folder)
    entries = fs.ls(path, detail=False) if fs.exists(path) else []
    names = (entry.rstrip("/").rpartition("/")[2] for entry in entries if entry.rstrip("/") != path)
    return sorted(name for name in names if not name.startswith("."))


def files_in(folder: Path) -> list[Path]:
    """Return the sorted paths of the files at any depth in a local folder, leaving out hidden files and folders."""
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return [folder / name for name in sorted(names) if not _hidden(name)]


def remove(location: Location) -> None:
    """Remove a file, or a folder and all that it holds."""
    with suppress(FileNotFoundError):
        if local := local_path(location):
            shutil.rmtree(local) if local.is_dir() and not local.is_symlink() else local.unlink()
            return
        fs, path = filesystem(location)
        for name in fs.find(path):  # `rm` would take brackets in a name for a pattern
            fs.rm_file(name)


def read_bytes(location: Location) -> bytes:
    """The content of a file."""
    if local := local_path(location):
        return local.read_bytes()
    fs, path = filesystem(location)
    return bytes(fs.cat_file(path))


def read_json(location: Location) -> Any:
    """The content of a JSON file."""
    return json.loads(read_bytes(location))


def digest(path: Path) -> str:
    """The SHA-256 of a file. A folder's covers the names and the content of its files."""
    if path.is_dir():
        return fingerprint({file.relative_to(path).as_posix(): digest(file) for file in files_in(path)})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(*parts: object) -> str:
    """The SHA-256 of some values as JSON. The order of a mapping's keys does not count."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


@contextmanager
def fetched(location: Location) -> Iterator[Path]:
    """Yield a local path for `location`: the path itself if it is local, and else a temporary download."""
    with nullcontext(local) if (local := local_path(location)) else snapshot(location) as path:
        yield path


@contextmanager
def snapshot(location: Location) -> Iterator[Path]:
    """Yield a temporary local copy of a file or a folder, which later changes to the original do not affect."""
    fs, path = filesystem(location)
    path = path.rstrip("/")
    with scratch.folder() as folder, ExitStack() as stack:
        local = folder / path.rpartition("/")[2]
        copies = {path: local}
        if fs.info(path)["type"] == "directory":  # `isdir` and `isfile` would take a lost connection for False
            local.mkdir()
            copies = {}
            for original, info in fs.find(path, detail=True).items():
                name = Path(original).relative_to(path)
                is_file = fs.isfile(original) if info.get("islink") else info["type"] == "file"
                if is_file and not _hidden(name):
                    copies[original] = local / name
            scratch.allow_open_files(len(copies))
        for original, duplicate in copies.items():
            fs.get_file(original, str(stack.enter_context(scratch.file(duplicate))))
            duplicate.chmod(0o666)  # the folder is private, so this mode only serves to record the source's
        restrict(local, location)
        yield local


@contextmanager
def atomic_file(location: Location, *, exclusive: bool = False, source: Location | None = None) -> Iterator[Path]:
    """Yield a temporary path to write to, which atomically becomes `location` if the block succeeds.

    With `exclusive`, the first writer wins and the others get `FileExistsError`.
    """
    if (local := local_path(location)) is None:
        fs, path = filesystem(location)
        with scratch.folder() as folder, scratch.file(folder / "unfinished") as unfinished:
            yield unfinished
            if exclusive:
                check_exclusive(str(location).rpartition("/")[0])
                _create(fs, path, unfinished.read_bytes())
            else:
                fs.put_file(str(unfinished), path)
        return
    target = local.resolve()
    if target.exists() and not target.is_file():
        raise SetupError(f"The output must be a file, but {quote(location)} is a folder or a device.")
    with scratch.folder(target.parent) as folder:
        yield (unfinished := folder / "unfinished")
        _flush(unfinished)
        if target.exists():
            shutil.copymode(target, unfinished)
        restrict(unfinished, source)
        _link(unfinished, target) if exclusive else unfinished.replace(target)


@contextmanager
def atomic_folder(location: Location, marker: str, *, source: Location | None = None) -> Iterator[Path]:
    """Yield a temporary folder whose files move to `location` if the block succeeds. The file `marker` moves last.

    Files of the user's own in the folder are kept. A reader must check the others against the marker, since a
    crash can fall between the renames.
    """
    if (local := local_path(location)) is None:
        with scratch.folder() as folder:
            yield folder
            for file in sorted(folder.iterdir(), key=lambda file: file.name == marker):
                copy(file, join(location, file.name))
        return
    target = local.resolve()
    if target.is_file():
        raise SetupError(f"The output must be a folder, but {quote(location)} is a file.")
    with scratch.folder(target if target.exists() else target.parent) as folder:
        (unfinished := folder / "unfinished").mkdir()
        yield unfinished
        files = sorted(unfinished.iterdir(), key=lambda file: file.name == marker)
        for file in files:
            _flush(file)
            restrict(file, source)
        if not target.exists():
            unfinished.replace(target)
            return
        for file in files:
            file.replace(target / file.name)


def copy(source: Path, location: Location) -> None:
    """Copy a file, or each file of a folder."""
    if source.is_dir():
        for file in files_in(source):
            copy(file, join(location, file.relative_to(source).as_posix()))
        return
    with atomic_file(location, source=source) as unfinished:
        shutil.copyfile(source, unfinished)


def move(origin: Location, location: Location) -> None:
    """Move a file within one file system. A reader of `location` never sees a partly written file."""
    if (local := local_path(origin)) and (target := local_path(location)):
        local.replace(target)
        return
    with fetched(origin) as path:
        copy(path, location)
    remove(origin)


def write_text(location: Location, text: str, *, exclusive: bool = False, source: Location | None = None) -> None:
    """Write UTF-8 text atomically. `exclusive` refuses an existing file, and `source` limits its permissions."""
    with atomic_file(location, exclusive=exclusive, source=source) as unfinished:
        unfinished.write_bytes(text.encode(errors="backslashreplace"))  # a file's name need not be valid Unicode


def to_json(content: Any) -> str:
    """Return the content as strict JSON text. NumPy values become plain ones, and NaN and infinities become null."""
    loose = json.dumps(content, default=lambda value: value.tolist())
    return json.dumps(json.loads(loose, parse_constant=lambda _: None), indent=2, ensure_ascii=False) + "\n"


def write_json(location: Location, content: Any, *, exclusive: bool = False, source: Location | None = None) -> None:
    """Write strict JSON atomically. `exclusive` refuses an existing file, and `source` limits its permissions."""
    write_text(location, to_json(content), exclusive=exclusive, source=source)


def make_folder(folder: Path, *, source: Location | None) -> None:
    """Make a local folder if it is missing, and close it to the accounts that cannot read `source`."""
    folder.mkdir(parents=True, exist_ok=True)
    restrict(folder, source)


def restrict(path: Path, source: Location | None) -> None:
    """Remove from a file, or a folder and its files, any permission that other accounts do not have on `source`."""
    if source is None or (access := _access(source)) is None:
        return
    group, allowed = access
    as_others = allowed & (~stat.S_IRWXG | (allowed & stat.S_IRWXO) << 3)
    for each in [path, *files_in(path)] if path.is_dir() else [path]:
        if allowed != as_others:  # the source's group has rights of its own, which no other group may inherit
            with suppress(OSError):
                os.chown(each, -1, group)
        now = each.stat()
        mode = stat.S_IMODE(now.st_mode) & ((allowed if now.st_gid == group else as_others) | stat.S_IRWXU)
        if mode != stat.S_IMODE(now.st_mode):
            each.chmod(mode)


def _access(source: Location) -> tuple[int, int] | None:
    """Return a source's group id and the permission bits that all its files share, or None if it is remote or absent.

    A database gives permissions to the owner only.
    """
    if is_database(source):
        return -1, stat.S_IRWXU
    origin = local_path(source)
    if origin is None or not origin.exists():
        return None
    allowed = origin.stat().st_mode if origin.is_dir() else 0o777
    for file in files_in(origin) if origin.is_dir() else [origin]:
        allowed &= file.stat().st_mode | 0o111
    for readable, enterable in ((stat.S_IRGRP, stat.S_IXGRP), (stat.S_IROTH, stat.S_IXOTH)):
        if not allowed & readable:
            allowed &= ~enterable
    return origin.stat().st_gid, allowed


def check_output(location: Location, suffix: str) -> None:
    """Raise `SetupError` if the output would overwrite a non-empty file that lacks `suffix`, or a bundle's file."""
    if not exists(location):
        return
    local = local_path(location)
    folder, _, name = (local.resolve().as_posix() if local else str(location)).rpartition("/")
    if not name.lower().endswith(suffix) and not (local and not local.stat().st_size):
        raise SetupError(
            f"The output {quote(location)} would replace what is not a {suffix} file. Choose another name."
        )
    try:
        listed = name in read_json(join(folder, "manifest.json"))["files"]
    except (OSError, ValueError, KeyError, TypeError):
        return
    if listed:
        raise SetupError(f"The output {quote(location)} would replace part of a bundle. Choose another name.")


def check_exclusive(folder: Location) -> None:
    """Raise `SetupError` unless the folder's file system lets only one of two writers create the same file."""
    if local := local_path(folder):
        with scratch.folder(local) as trial:
            (trial / "first").touch()
            _link(trial / "first", trial / "second")
    elif not _creates_exclusively(str(folder)):
        raise _not_exclusive(folder)


@cache
def _creates_exclusively(folder: str) -> bool:
    fs, path = filesystem(join(folder, f".trial-{uuid.uuid4().hex}"))
    if not _EXCLUSIVE & _protocols(fs):
        return False
    _create(fs, path, b"first")
    try:
        _create(fs, path, b"second")  # some servers that speak S3 ignore the condition
    except FileExistsError:
        return True
    finally:
        fs.rm_file(path)
    return False


def _create(fs: Any, path: str, content: bytes) -> None:
    """Write a remote file, or raise `FileExistsError` if it is there."""
    try:
        fs.pipe_file(path, content, mode="create")
    except OSError as error:
        # s3fs sees that the file exists only by a <Condition> in the response, which servers other than AWS may omit.
        response = getattr(error.__cause__, "response", None)
        if isinstance(response, dict) and response["ResponseMetadata"]["HTTPStatusCode"] == 412:
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path) from error
        raise


def _link(file: Path, target: Path) -> None:
    try:
        os.link(file, target)
    except OSError as error:
        if error.errno in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise _not_exclusive(target.parent) from None
        raise


def _not_exclusive(folder: Location) -> SetupError:
    return SetupError(
        f"A store needs a file system on which only one writer can create a file, but that of {quote(folder)} cannot "
        "promise this. Use a disk with hard links, or S3."
    )


def _protocols(fs: Any) -> set[str]:
    return {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)


def _hidden(name: Path) -> bool:
    return any(part.startswith(".") for part in name.parts)


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
