"""The binary format of PostgreSQL's COPY, to and from Arrow, a column at a time.

A row is a 16-bit count of its fields, and then each field's 32-bit length (-1 for NULL) and bytes. All is big-endian.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from pyarrow import compute

HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
TRAILER = b"\xff\xff"
TEXT = "text"
# The types of a fixed width. Dates count days, and timestamps microseconds, from the start of 2000.
FIXED = {
    "bool": "?",
    "int2": ">i2",
    "int4": ">i4",
    "int8": ">i8",
    "float8": ">f8",
    "date": ">i4",
    "timestamp": ">i8",
    "timestamptz": ">i8",
}
_LENGTH = np.dtype(">i4")
_DAY = 86_400_000_000
_YEAR_2000 = 10_957 * _DAY
_PADDING = bytes(8)  # so that reading the value of a last field that is NULL stays inside the buffer


def decode(rows: bytearray, sizes: Sequence[int], kinds: Sequence[str]) -> list[pa.Array]:
    """The columns of rows that have these sizes in bytes. Their types are `TEXT` or in `FIXED`."""
    content = b"".join([rows, _PADDING])
    at = np.cumsum([2, *sizes[:-1]])  # past each row's count of fields
    columns = []
    for kind in kinds:
        lengths = _values_at(content, at, _LENGTH)
        is_null = lengths < 0
        start = at + _LENGTH.itemsize
        at = start + np.maximum(lengths, 0)
        if kind == TEXT:
            columns.append(_text_between(content, start, at, is_null))
        else:
            columns.append(_typed(_values_at(content, start, np.dtype(FIXED[kind])), kind, is_null))
    return columns


def encode(columns: Sequence[pa.Array], kinds: Sequence[str]) -> pa.Buffer:
    """The rows of some columns, whose types are `TEXT`, or numbers or booleans in `FIXED`."""
    rows = len(columns[0])
    pieces: list[pa.Array] = []
    run = [np.full(rows, len(columns), ">i2")]  # neighbours of a fixed width, which are packed together
    for column, kind in zip(columns, kinds, strict=True):
        if kind != TEXT and not column.null_count:
            run += [np.full(rows, np.dtype(FIXED[kind]).itemsize, _LENGTH), _numbers(column, kind)]
            continue
        cells = column.cast(pa.large_binary()) if kind == TEXT else _packed([_numbers(column, kind)])
        is_null = column.is_null().to_numpy(zero_copy_only=False)
        run.append(np.where(is_null, -1, compute.binary_length(cells).fill_null(0)).astype(_LENGTH))
        pieces += [_packed(run), compute.if_else(is_null, b"", cells)]
        run = []
    pieces += [_packed(run)] if run else []
    joined = compute.binary_join_element_wise(*pieces, pa.scalar(b"", pa.large_binary()))
    return joined.buffers()[2][: compute.sum(compute.binary_length(joined)).as_py()]


def _values_at(content: bytes, positions: np.ndarray, kind: np.dtype) -> np.ndarray:
    at_every_byte = np.ndarray(len(content) - kind.itemsize + 1, kind, content, strides=(1,))
    return at_every_byte[positions].astype(kind.newbyteorder("="))


def _text_between(content: bytes, start: np.ndarray, stop: np.ndarray, is_null: np.ndarray) -> pa.Array:
    offsets = np.column_stack([start, stop]).ravel()
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(content)]
    cells_and_gaps = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
    return cells_and_gaps.take(pa.array(2 * np.arange(len(start)), mask=is_null)).cast(pa.string())


def _typed(values: np.ndarray, kind: str, is_null: np.ndarray) -> pa.Array:
    if kind.startswith(("date", "timestamp")):
        limits = np.iinfo(values.dtype)
        is_null = is_null | (values == limits.min) | (values == limits.max)  # "infinity", which stands for no date
        microseconds = values.astype(np.int64) * (_DAY if kind == "date" else 1) + _YEAR_2000
        return pa.array(microseconds, pa.timestamp("us", "UTC" if kind == "timestamptz" else None), mask=is_null)
    return pa.array(values.astype(np.int64) if kind.startswith("int") else values, mask=is_null)


def _numbers(column: pa.Array, kind: str) -> np.ndarray:
    native = pa.from_numpy_dtype(np.dtype(FIXED[kind]).newbyteorder("="))
    filled = column.cast(native).fill_null(pa.scalar(0).cast(native))
    return filled.to_numpy(zero_copy_only=False).astype(FIXED[kind])


def _packed(arrays: Sequence[np.ndarray]) -> pa.Array:
    """For each row, the bytes of its value in each array."""
    records = np.rec.fromarrays(list(arrays))
    offsets = np.arange(len(records) + 1) * records.itemsize
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(records.view(np.uint8))]
    return pa.Array.from_buffers(pa.large_binary(), len(records), buffers)
