"""The arms of a treatment: their names, their order and the reference."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.names import Labels, key, natural
from ccn_tasks.errors import InputError, cell, listing, private, quote, suggestion

MAX_ARMS, MIN_ROWS = 20, 10
_REFERENCES = ("0", "false", "control", "ctrl", "placebo", "untreated", "no treatment", "none", "no", "holdout")
_RENAME = "If they are different arms, rename one."


@dataclass(frozen=True)
class Arms:
    """`values` are as the user gave them: numbers, booleans or text. Their order carries no meaning."""

    values: tuple[Any, ...]
    reference: int | None

    @classmethod
    def from_json(cls, stored: dict) -> "Arms":
        return cls(tuple(stored["values"]), stored["reference"])

    def __len__(self) -> int:
        return len(self.values)

    @property
    def names(self) -> list[str]:
        return [str(value) for value in self.values]

    def get(self, arm: Any) -> int | None:
        known = Labels(self.values)
        if (found := known.get(arm)) is None and set(map(key, self.values)) in ({"0", "1"}, {"false", "true"}):
            return known.get({"0": "false", "1": "true", "false": "0", "true": "1"}.get(key(arm), arm))
        return found

    def index(self, arm: Any) -> int:
        if (found := self.get(arm)) is None:
            hint = suggestion(str(arm), self.names)
            raise InputError(f"There is no arm {quote(arm)}. The arms are {listing(self.names, MAX_ARMS)}.{hint}")
        return found

    def need_reference(self, purpose: str) -> int:
        if self.reference is None:
            raise InputError(
                f"{purpose} needs a reference arm, but none of {listing(self.names, MAX_ARMS)} is plainly one. "
                "Name it with --reference, or reference= in Python."
            )
        return self.reference

    def codes(self, column: pd.Series) -> np.ndarray:
        """Each row's arm, or -1 where it has none."""
        codes, _, spelt = values.labels(column)
        found = np.array([-2 if (at := self.get(name)) is None else at for name in spelt] + [-1])[codes]
        if (found == -2).any():
            values.refuse(column, found == -2, f"hold one of the arms {listing(self.names, MAX_ARMS)}")
        return found


def find_arms(column: pd.Series, reference: Any = None) -> Arms:
    distinct = column.nunique()
    _, keys, spelt = values.labels(column, _RENAME) if distinct <= 1000 else (None, [], [])
    if len(keys) > MAX_ARMS or distinct > 1000:
        raise InputError(
            f"The treatment {quote(column.name)} may have up to {MAX_ARMS} arms, but it has {len(keys) or distinct:,} "
            "distinct values. If it is continuous, group it into arms first."
        )
    if len(keys) < 2:
        has = f"only one arm, {cell(spelt[0])}" if keys else "no values"
        raise InputError(f"The treatment {quote(column.name)} must have at least two arms, but it has {has}.")
    named: list[Any] = sorted(spelt, key=natural)
    if set(keys) == {"true", "false"}:
        named = [False, True]
    elif all(name.removeprefix("-").isdecimal() and str(int(name)) == name for name in spelt):
        named = sorted(map(int, spelt))
    elif pd.api.types.is_float_dtype(column):
        named = sorted(int(v) if v.is_integer() else v for v in map(float, spelt))
    arms = Arms(tuple(named), None)
    if reference is not None:
        return Arms(arms.values, arms.index(reference))
    plain = [at for at, value in enumerate(named) if key(value) in _REFERENCES]
    plain = plain or [at for at, value in enumerate(named) if key(value).startswith(("no ", "control "))]
    return Arms(arms.values, plain[0] if len(plain) == 1 else None)


def check_sizes(arms: Arms, codes: np.ndarray, index: pd.Index, column: str, least: int = MIN_ROWS) -> None:
    for at, count in enumerate(np.bincount(codes, minlength=len(arms))):
        if count < least:
            first = f", from {values.row_name(index, int(np.argmax(codes == at)))}" if count else ""
            raise InputError(
                f"Each arm of {quote(column)} needs at least {least} rows with an outcome, but arm "
                f"{private(quote(arms.names[at]))} has too few: {count}{first}."
            )
