"""Tables inside gzip, bzip2, xz, Zstandard and zip files."""

import bz2
import gzip
import lzma
import shutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa

from ccn_tasks import scratch
from ccn_tasks.errors import InputError, listing, quote

_STREAMS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": pa.input_stream,
}
COMPRESSED = (*_STREAMS, ".zip")


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """Decompress the single file in `path`, and yield the path of a temporary copy that has that file's name."""
    with ExitStack() as stack:
        if (suffix := path.suffix.lower()) in _STREAMS:
            name = path.stem
            stream = stack.enter_context(_STREAMS[suffix](path))
        else:
            archive = stack.enter_context(zipfile.ZipFile(path))
            member = _only_file(archive, path)
            name = PurePosixPath(member).name
            stream = stack.enter_context(archive.open(member))
        plain = stack.enter_context(scratch.file(stack.enter_context(scratch.folder()) / name))
        with plain.open("wb") as file:
            shutil.copyfileobj(stream, file, 1 << 20)
        yield plain


def _only_file(archive: zipfile.ZipFile, path: Path) -> str:
    # macOS adds a hidden twin of each file.
    names = [name for name in archive.namelist() if name.rpartition("/")[2][:1] not in ("", ".")]
    if len(names) != 1:
        raise InputError(f"The archive {quote(path.name)} must hold one file, but it holds {listing(names) or 'none'}.")
    return names[0]
