"""A shallow tree as a policy: what it gives each row, in words, and as an expression."""

import json
import keyword
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.columns import from_days

_OPPOSITE = {">": "≤", "<=": ">", "==": "is not"}
_IN_WORDS = {">": ">", "<=": "≤", "==": "is"}


@dataclass(frozen=True)
class Split:
    """`column op value`, with an op of ">", "<=", "==" or "missing". A missing value fails the first three."""

    column: str
    op: str
    value: Any = None

    def holds(self, column: pd.Series) -> np.ndarray:
        """Return a mask of the column's cells that pass this split's test."""
        if self.op == "missing":
            return column.isna().to_numpy()
        if self.op == "==":
            return (column == self.value).to_numpy()
        return numbers(column) > self.value if self.op == ">" else numbers(column) <= self.value

    def words(self, table: pd.DataFrame) -> tuple[str, str]:
        """Return two phrases for this split: one for the rows that pass its test, and one for the rest."""
        column = table[self.column]
        if self.op == "missing":
            return f"{self.column} is missing", f"{self.column} is known"
        if self.op == "==":
            return f"{self.column} is {self.value}", f"{self.column} is not {self.value}"
        value = _date(self.value) if pd.api.types.is_datetime64_any_dtype(column) else _number(self.value)
        gaps = " or missing" if column.isna().any() else ""
        return f"{self.column} {_IN_WORDS[self.op]} {value}", f"{self.column} {_OPPOSITE[self.op]} {value}{gaps}"

    def expression(self, table: pd.DataFrame) -> str:
        """Return this split's test as text in the expression language of utilities and rules."""
        is_plain = self.column.isidentifier() and self.column.isascii() and not keyword.iskeyword(self.column)
        name = self.column if is_plain and self.column != "y" else f"`{self.column}`"
        if self.op == "missing":
            return f"missing({name})"
        column = table[self.column]
        value = _text(self.value) if self.op == "==" else _number(self.value)
        if pd.api.types.is_datetime64_any_dtype(column) and self.value.is_integer():
            value = _text(_date(self.value))
        test = f"{name} {self.op} {value}"
        return f"not missing({name}) and {test}" if column.isna().any() else test


@dataclass(frozen=True)
class Leaf:
    """A tree that gives everyone one arm. It has the methods of `Branch`."""

    arm: int

    splits = ()

    def arms(self, table: pd.DataFrame) -> np.ndarray:
        return np.full(len(table), self.arm)

    def leaves(self, table: pd.DataFrame) -> Iterator[tuple[list[str], int, pd.DataFrame]]:
        yield [], self.arm, table

    def expression(self, table: pd.DataFrame, names: list[str]) -> str:
        return _text(names[self.arm])


@dataclass(frozen=True)
class Branch:
    """A tree that sends the rows where its split holds to `yes`, and the rest to `no`."""

    split: Split
    yes: "Tree"
    no: "Tree"

    @property
    def splits(self) -> tuple[Split, ...]:
        """Return all the tree's splits, from the root down."""
        return (self.split, *self.yes.splits, *self.no.splits)

    def arms(self, table: pd.DataFrame) -> np.ndarray:
        """Return the position of the arm that the tree gives each row."""
        return np.where(self.split.holds(table[self.split.column]), self.yes.arms(table), self.no.arms(table))

    def leaves(self, table: pd.DataFrame) -> Iterator[tuple[list[str], int, pd.DataFrame]]:
        """Yield each leaf's conditions in words, its arm, and its rows of the table."""
        holds = self.split.holds(table[self.split.column])
        for child, rows, words in zip((self.yes, self.no), (holds, ~holds), self.split.words(table), strict=True):
            for conditions, arm, own in child.leaves(table[rows]):
                # A later cut on the same side of the same column makes this one needless.
                side = words[: len(self.split.column) + 2]
                is_implied = self.split.op in (">", "<=") and any(each.startswith(side) for each in conditions)
                yield [words] * (not is_implied) + conditions, arm, own

    def expression(self, table: pd.DataFrame, names: list[str]) -> str:
        """Return the tree as a rule in the expression language. `names` are the arms' names."""
        yes, no = (child.expression(table, names) for child in (self.yes, self.no))
        return f"where({self.split.expression(table)}, {yes}, {no})"


Tree = Leaf | Branch
Rule = TypedDict("Rule", {"if": list[str], "then": str, "share": float, "eligible": float})


def rules(
    tree: Tree, table: pd.DataFrame, names: list[str], weight: np.ndarray, open: np.ndarray | None = None
) -> list[Rule]:
    """Return a rule for each leaf: its conditions, its arm, its share of people, and the share of those eligible."""
    leaves: list[Rule] = []
    for words, arm, own in tree.leaves(table.reset_index(drop=True)):
        rows = own.index.to_numpy()
        closed = 0.0 if open is None else weight[rows] @ ~open[arm, rows] / weight[rows].sum()
        leaves.append(
            {"if": words, "then": names[arm], "share": weight[rows].sum() / weight.sum(), "eligible": 1 - closed}
        )
    return leaves


def numbers(column: pd.Series) -> np.ndarray:
    """Return a column as floats, as expressions read it, with dates as days and missing values as NaN."""
    if pd.api.types.is_datetime64_any_dtype(column):
        return values.days(column, values.Spelling())
    return column.to_numpy(np.float64, na_value=np.nan)


def _number(value: float) -> str:
    return repr(float(value)).removesuffix(".0")


def _date(days: float) -> str:
    return str(from_days(np.array([days]))[0]).removesuffix(" 00:00:00")


def _text(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)
