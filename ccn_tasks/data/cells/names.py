"""Matching column names and labels despite differences in letter case, spacing and punctuation."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np

from ccn_tasks.data.cells.letter_case import is_genotype
from ccn_tasks.errors import InputError, cell, listing, private, quote, suggestion

MAX_COLUMNS = 5000
_WHOLE = re.compile(r"[+-]?(0|[1-9]\d{0,14})([.,]0+)?")
_THOUSAND = re.compile(r"[+-]?[1-9]\d{0,2}[.,]000")
_PLAIN_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014\u2212", "''\"\"----")


def label(value: Any) -> str:
    """Return a value as stripped text, with 1.0 written as 1. Text such as 1.000 may mean 1000, so it is kept."""
    if isinstance(value, float | np.floating) and float(value).is_integer() and abs(float(value)) < 1e18:
        return str(int(value))
    text = unicodedata.normalize("NFC", str(value)).strip()
    if _WHOLE.fullmatch(text) and (isinstance(value, Decimal) or not _THOUSAND.fullmatch(text)):
        return re.split("[.,]", text)[0].lstrip("+")
    return text


def cased_key(value: Any) -> str:
    """Return a case-sensitive key for matching a value, which ignores spacing, Unicode form and a final full stop."""
    return " ".join(label(unicodedata.normalize("NFKC", label(value))).split()).rstrip(".\0")


def key(value: Any) -> str:
    """Return a key for matching a value, which ignores letter case, spacing, Unicode form and a final full stop."""
    return cased_key(value).casefold()


def plain_punctuation(text: str) -> str:
    """Return text with curly quotes and long dashes made ASCII. `key` must not do this, since splits hash keys."""
    return text if text.isascii() else text.translate(_PLAIN_PUNCTUATION)


class Labels:
    """A lookup of known labels. An exact spelling is preferred, and otherwise a near one if only one label is near."""

    def __init__(self, known: Iterable[Any]) -> None:
        self._exact: dict[str, int] = {}
        self._near: dict[str, list[int]] = {}
        for at, name in enumerate(map(cased_key, known)):
            self._exact.setdefault(name, at)
            forms = {plain_punctuation(name.casefold()), _less_decimals(name)}
            if name.isdecimal() and len(name) < 19:  # a spreadsheet drops leading zeros
                forms.add(str(int(name)))
            for form in forms:
                self._near.setdefault(form, []).append(at)

    def get(self, value: Any) -> int | None:
        """Return the position of the known label that `value` matches, or None if none or several do."""
        if (name := cased_key(value)) in self._exact:
            return self._exact[name]
        near = self._near.get(plain_punctuation(name.casefold())) or self._near.get(_less_decimals(name), [])
        return near[0] if len(near) == 1 and not is_genotype(name) else None


def _less_decimals(name: str) -> str:
    return name.removesuffix(".000") if _THOUSAND.fullmatch(name) else name.casefold()


def natural(name: str) -> tuple:
    """Return a key for natural sorting, which puts x2 before x10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", key(name))], name


def check_header(names: Sequence[str]) -> None:
    """Raise InputError if a table has too many columns, or if a column name is repeated."""
    if len(names) > MAX_COLUMNS:
        raise InputError(f"A table may have {MAX_COLUMNS:,} columns at most, but this one has {len(names):,}.")
    for name, count in Counter(names).items():
        if name and count > 1:
            places = " and ".join(str(at + 1) for at, other in enumerate(names) if other == name)
            # With no header in the file, the "names" are somebody's data.
            raise InputError(
                f"Column names must differ, but {cell(name)} is repeated, in columns {places}. If the file has no "
                "row of names, add one."
            )


class Header:
    """A table's column names, for lookup by exact name or else ignoring letter case and spacing (see `key`)."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._exact = set(self.names)

    @cached_property
    def _by_key(self) -> dict[str, list[str]]:
        by_key: dict[str, list[str]] = {}
        for name in self.names:
            by_key.setdefault(key(name), []).append(name)
        return by_key

    def get(self, name: str) -> str | None:
        """Return the table's own spelling of a column name, or None. Raise InputError if several columns match."""
        matches = [name] if name in self._exact else self._by_key.get(key(name), [])
        if len(matches) > 1:
            raise InputError(f"Column {quote(name)} must match one column, but it matches {private(listing(matches))}.")
        return matches[0] if matches else None

    def find(self, name: str, role: str) -> str:
        """Return the table's spelling of a column name. If it is missing, raise InputError citing its `role`."""
        if (match := self.get(name)) is None:
            # With no header in the file, the "names" are somebody's data.
            hint = suggestion(name, self.names) or f" Its columns are {listing(self.names)}."
            raise InputError(f"The table needs the column {quote(name)} ({role}), but it is missing.{private(hint)}")
        return match
