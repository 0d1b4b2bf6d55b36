"""The arms of a treatment: their names, their order and the reference."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.arrays import A, Ops
from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.letter_case import unclear_pair
from ccn_tasks.data.cells.names import Labels, key, natural
from ccn_tasks.data.study.doses import Doses, read_doses
from ccn_tasks.errors import InputError, cell, listing, private, quote, suggestion

MAX_ARMS = 20
MIN_ROWS = 10  # in each arm
MOST_SPELLINGS = 1000  # a treatment with more distinct cells is refused before their spellings are merged
_UNKNOWN = -2
_REFERENCES = ("0", "false", "control", "ctrl", "placebo", "untreated", "no treatment", "none", "no", "holdout")


@dataclass(frozen=True)
class Arms:
    """A treatment's arms, and the position of the reference among them, if there is one.

    `values` are as the user gave them: numbers, booleans or text. Their order carries no meaning.
    """

    values: tuple[Any, ...]
    reference: int | None
    doses: Doses | None = None  # only `DoseArms` have them

    is_reference_free = True  # whether a single cost, given without naming arms, does not apply to the reference

    @staticmethod
    def from_json(stored: dict) -> "Arms":
        """Return the `Arms` or `DoseArms` that a manifest stores, in the form that `dataclasses.asdict` gives."""
        if doses := stored.get("doses"):
            return DoseArms(tuple(stored["values"]), stored["reference"], Doses.from_json(doses))
        return Arms(tuple(stored["values"]), stored["reference"])

    def at_doses(self, doses: Any = None) -> "Arms":
        """Return these arms unchanged. Raise InputError if `doses` are given, since only `DoseArms` can take them."""
        if doses is not None:
            raise InputError(
                f"Doses are for a treatment that is an amount, but this one has the arms {listing(self.names)}. "
                "Train with --dose, or dose=True in Python or a study file."
            )
        return self

    def beside(self, arms: Any) -> "Arms":
        """Return the arms needed to compare `arms` with the reference: these same arms, unless they are doses."""
        return self

    def choosable(self, xp: Ops[A], supported: A, eligible: A) -> A:
        """Return an (arms, rows) mask of the arms that the model may choose. For plain arms, this is `eligible`."""
        return eligible

    @property
    def amounts(self) -> np.ndarray:
        """Return the doses at which a model must be run, with shape (count, 1). It is empty for plain arms."""
        return np.empty((0, 1))

    @cached_property
    def as_column(self) -> Any:
        """Return the arms' values as a pandas array, with the dtype that the scores' decision column has."""
        return pd.Series(self.values).array

    def __len__(self) -> int:
        return len(self.values)

    @property
    def names(self) -> list[str]:
        """Return the arms' values as strings."""
        return [str(value) for value in self.values]

    def get(self, arm: Any) -> int | None:
        """Return an arm's position, however it is spelt, or None. 0 and 1 match False and True, and the reverse."""
        known = Labels(self.values)
        if (position := known.get(arm)) is None and set(map(key, self.values)) in ({"0", "1"}, {"false", "true"}):
            return known.get({"0": "false", "1": "true", "false": "0", "true": "1"}.get(key(arm), arm))
        return position

    def index(self, arm: Any) -> int:
        """Return an arm's position, however it is spelt. Raise InputError if there is no such arm."""
        if (position := self.get(arm)) is None:
            raise InputError(self._no_such(arm))
        return position

    def need_reference(self, purpose: str) -> int:
        """Return the reference arm's position. If there is none, raise InputError saying that `purpose` needs one."""
        if self.reference is None:
            raise InputError(
                f"{purpose} needs a reference arm, but none of {listing(self.names, MAX_ARMS)} is clearly the control. "
                "Name it with --reference, or reference= in Python."
            )
        return self.reference

    def codes(self, column: pd.Series) -> np.ndarray:
        """Return the position of each row's arm, or -1 if the cell is missing. Raise InputError for an unknown arm."""
        codes, labels = values.labels(column)
        arm = np.array([_UNKNOWN if (at := self.get(name)) is None else at for name in labels] + [-1])[codes]
        if (arm == _UNKNOWN).any():
            values.refuse(column, arm == _UNKNOWN, f"hold one of the arms {listing(self.names, MAX_ARMS)}")
        return arm

    def nearest(self, dose: np.ndarray) -> np.ndarray:
        """Return the position of the arm nearest to each dose, or -1 where the dose is NaN."""
        assert self.doses
        return np.where(np.isnan(dose), -1, self.doses.nearest(dose, self.values))

    def _no_such(self, arm: Any) -> str:
        hint = suggestion(str(arm), self.names)
        return f"There is no arm {quote(arm)}. The arms are {listing(self.names, MAX_ARMS)}.{hint}"


@dataclass(frozen=True)
class DoseArms(Arms):
    """The arms of a continuous treatment. `values` are chosen doses in order, and `doses` describes the whole range."""

    doses: Doses = field()

    is_reference_free = False  # the lowest dose may be the dearest, as a low price is

    @classmethod
    def of(cls, doses: Doses, values: tuple[float, ...]) -> "DoseArms":
        """Return arms at the doses in `values`. The reference is the named one, or else dose 0, or else the lowest."""
        reference = doses.reference
        if reference is None:
            reference = 0 if 0 in values else values[0]
        return cls(values, values.index(reference) if reference in values else None, doses)

    def at_doses(self, doses: Any = None) -> Arms:
        """Return `DoseArms` with an arm for each of `doses`, or for each dose of the default grid if none are given."""
        offered = self.doses.grid if doses is None else self.doses.checked(doses)
        return self if offered == self.values else self.of(self.doses, offered)

    def beside(self, arms: Any) -> Arms:
        reference = self.values[self.need_reference("An effect")]
        values = tuple(sorted({reference, *self.doses.checked(arms)}))
        return DoseArms(values, values.index(reference), self.doses)

    def choosable(self, xp: Ops[A], supported: A, eligible: A) -> A:
        """Return a mask of each row's doses that are both eligible and supported, or if none is, its eligible doses."""
        both = supported & eligible
        return both | (eligible & (xp.sum(xp.double(both), 0) <= 0.0)[None])

    @property
    def amounts(self) -> np.ndarray:
        return np.array(self.values, float)[:, None]

    @cached_property
    def as_column(self) -> Any:
        return pd.Series(self.values, dtype=float).array

    def codes(self, column: pd.Series) -> np.ndarray:
        """Return the position of the arm nearest to each row's dose, or -1 where the dose is missing."""
        return self.nearest(read_doses(column, values.Spelling.of(column.to_frame())))

    def _no_such(self, arm: Any) -> str:
        return (
            f"The dose {quote(arm)} is not on offer. Name it among --doses (doses= in Python), which are currently "
            f"{listing(self.names, MAX_ARMS)}."
        )


def find_arms(column: pd.Series, reference: Any = None) -> Arms:
    """Return the `Arms` of a treatment column. The default reference is the one arm named like "control", if any."""
    arms = Arms(_as_given(_arm_labels(column), column), None)
    if reference is not None:
        return Arms(arms.values, arms.index(reference))
    keys = [key(value) for value in arms.values]
    controls = [at for at, name in enumerate(keys) if name in _REFERENCES]
    controls = controls or [at for at, name in enumerate(keys) if name.startswith(("no ", "control "))]
    return Arms(arms.values, controls[0] if len(controls) == 1 else None)


def _arm_labels(column: pd.Series) -> list[str]:
    if (distinct := column.nunique()) > MOST_SPELLINGS:
        raise _too_many_arms(column, distinct)
    codes, labels = values.labels(column)
    if len(labels) > MAX_ARMS:
        raise _too_many_arms(column, len(labels))
    if len(labels) < 2:
        has = f"only one arm, {cell(labels[0])}" if labels else "no values"
        raise InputError(f"The treatment {quote(column.name)} must have at least two arms, but it has {has}.")
    if pair := unclear_pair(labels):
        usual, other = pair
        advice = (
            f" Other rows hold {cell(usual)}. If they mean the same, spell them alike. If they are different arms, "
            "rename one."
        )
        values.refuse(column, codes == labels.index(other), "show whether letter case matters", advice)
    return labels


def _too_many_arms(column: pd.Series, count: int) -> InputError:
    return InputError(
        f"The treatment {quote(column.name)} may have up to {MAX_ARMS} arms, but it has {count:,} distinct values. "
        "If it is continuous, say so with --dose (dose=True in Python or a study file). Otherwise, merge some arms."
    )


def _as_given(labels: list[str], column: pd.Series) -> tuple[Any, ...]:
    """Return the labels sorted, and converted to booleans or numbers if all of them are such."""
    if set(map(key, labels)) == {"true", "false"}:
        return False, True
    if all(name.removeprefix("-").isdecimal() and str(int(name)) == name for name in labels):
        return tuple(sorted(map(int, labels)))
    if pd.api.types.is_float_dtype(column):
        return tuple(sorted(int(number) if number.is_integer() else number for number in map(float, labels)))
    return tuple(sorted(labels, key=natural))


def check_sizes(
    arms: Arms, codes: np.ndarray, index: pd.Index, column: str, least: int = MIN_ROWS, having: str = "an outcome"
) -> None:
    """Raise InputError if an arm has fewer than `least` rows.

    `codes` holds each row's arm. The message cites the row numbers in `index`, the treatment `column`, and `having`,
    which says what the counted rows have.
    """
    for at, count in enumerate(np.bincount(codes, minlength=len(arms))):
        if count < least:
            first = f", from {values.row_name(index, int(np.argmax(codes == at)))}" if count else ""
            raise InputError(
                f"Each arm of {quote(column)} needs at least {least} rows with {having}, but arm "
                f"{private(quote(arms.names[at]))} has too few: {count}{first}."
            )
