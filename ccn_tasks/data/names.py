"""Matching names and labels as people type them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ccn_tasks.errors import InputError, listing, private, quote, suggestion

MAX_COLUMNS = 5000
_PLAIN_NUMBER = re.compile(r"[+-]?(0|[1-9]\d{0,14})([.,]0+)?")


def label(value: Any) -> str:
    """A value as text, with 1.0 written as 1."""
    if isinstance(value, float | np.floating) and float(value).is_integer() and abs(float(value)) < 1e18:
        return str(int(value))
    text = unicodedata.normalize("NFC", str(value)).strip()
    return re.split("[.,]", text)[0].lstrip("+") if _PLAIN_NUMBER.fullmatch(text) else text


def key(value: Any) -> str:
    """What stays the same whatever the letter case, spacing, Unicode form or final full stop."""
    return " ".join(label(unicodedata.normalize("NFKC", label(value))).casefold().split()).rstrip(".\0")


def natural(name: str) -> tuple:
    """A sort key that puts x2 before x10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", key(name))], name


def check_header(names: Sequence[str]) -> None:
    if len(names) > MAX_COLUMNS:
        raise InputError(f"A table may have {MAX_COLUMNS:,} columns, but this one has {len(names):,}.")
    for name, count in Counter(names).items():
        if name and count > 1:
            places = " and ".join(str(at + 1) for at, other in enumerate(names) if other == name)
            raise InputError(f"Column names must differ, but {quote(name)} is repeated, in columns {places}.")


class Header:
    """A table's column names. An exact name wins; otherwise one that has the same `key`."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._exact = set(self.names)

    @cached_property
    def _by_key(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self.names:
            found.setdefault(key(name), []).append(name)
        return found

    def get(self, name: str) -> str | None:
        found = [name] if name in self._exact else self._by_key.get(key(name), [])
        if len(found) > 1:
            raise InputError(f"Column {quote(name)} must match one column, but it matches {listing(found)}.")
        return found[0] if found else None

    def find(self, name: str, role: str) -> str:
        if (found := self.get(name)) is None:
            # With no header in the file, the "names" are somebody's data.
            hint = suggestion(name, self.names) or f" Its columns are {listing(self.names)}."
            raise InputError(f"The table needs the column {quote(name)} ({role}), but it is missing.{private(hint)}")
        return found
