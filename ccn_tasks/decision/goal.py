"""What the user wants: a utility for each arm, and perhaps costs and a budget."""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.arrays import NUMPY
from ccn_tasks.data import values
from ccn_tasks.data.arms import Arms
from ccn_tasks.data.names import Header
from ccn_tasks.decision.expectation import Utility, expected, nodes_needed, utility_at
from ccn_tasks.decision.language import Expression
from ccn_tasks.errors import InputError, quote
from ccn_tasks.outcome.distributions import Distribution

EVERY_ARM = "*"


class Columns(Mapping[str, np.ndarray]):
    """A table's columns as numbers, read when first asked for. Dates are days since 1970."""

    def __init__(self, table: pd.DataFrame, spelling: values.Spelling | None = None) -> None:
        self.table, self.spelling, self.positions = table, spelling or values.Spelling(), range(len(table))
        self._header, self._read = Header(table.columns), dict[str, np.ndarray]()

    def __getitem__(self, name: str) -> np.ndarray:
        self.load([name])
        return self._read[name][self.positions.start : self.positions.stop]

    def __iter__(self) -> Iterator[str]:
        return iter(self.table.columns)

    def __len__(self) -> int:
        return self.table.shape[1]

    def load(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._read:
                column = self.table[self._header.find(name, "used by a utility or a cost")]
                self._read[name] = values.quantities(column, self.spelling)

    def part(self, rows: slice) -> "Columns":
        part = copy(self)
        part.positions = self.positions[rows]
        return part

    def row(self, at: int) -> str:
        return values.row_name(self.table.index, self.positions[at])


class _Function:
    """A vectorised function of y, or of y and the columns."""

    def __init__(self, function: Callable) -> None:
        self.function = function
        if isinstance(function, np.ufunc):
            self.takes_columns = False
        else:
            parameters = inspect.signature(function).parameters.values()
            self.takes_columns = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) > 1

    def __call__(self, y: np.ndarray, columns: Mapping[str, np.ndarray]) -> Any:
        return self.function(y, columns) if self.takes_columns else self.function(y)

    def __str__(self) -> str:
        return getattr(self.function, "__name__", "function")


def by_arm(given: Any) -> dict[Any, Any]:
    """From one expression, a mapping from arms to expressions, or a list of `[ARM:]EXPR`."""
    if given is None or isinstance(given, Mapping):
        return dict(given or {})
    found: dict[Any, Any] = {}
    for entry in given if isinstance(given, list | tuple) else [given]:
        named = re.fullmatch(r"([^`]+):((?:[^:`]|`[^`]*`)*)", entry, re.DOTALL) if isinstance(entry, str) else None
        arm, expression = (named[1].strip(), named[2]) if named else (EVERY_ARM, entry)
        if arm in found:
            raise InputError(
                f"There are two expressions for {'all arms' if arm == EVERY_ARM else quote(arm)}. Give one."
            )
        found[arm] = expression
    return found


def columns_used(*given: Any) -> list[str]:
    """The columns that utilities or costs refer to. This also checks that they can be parsed."""
    texts = [entry for one in given for entry in by_arm(one).values() if isinstance(entry, str)]
    return sorted({name for text in texts for name in Expression(text).columns})


@dataclass(frozen=True)
class Goal:
    arms: Arms
    utilities: list[Utility]
    costs: list[Utility] | None = None
    budget: float | None = None

    @classmethod
    def of(cls, arms: Arms, utility: Any = None, cost: Any = None, budget: float | None = None) -> "Goal":
        """An arm with no utility has `y`. Under a budget, one with no cost has 1, or 0 if it is the reference."""
        if budget is not None and not 0 <= budget < math.inf:
            raise InputError(f"A budget must be a finite number, zero or more, but it is {budget}.")
        own, shared = _resolve(arms, utility)
        utilities = [own.get(at, shared or Expression("y")) for at in range(len(arms))]
        if budget is None and not by_arm(cost):
            return cls(arms, utilities)
        own, shared = _resolve(arms, cost)
        if len(own) < len(arms):
            own.setdefault(arms.need_reference("A budget"), Expression("0"))
        costs = [own.get(at, shared or Expression("1")) for at in range(len(arms))]
        for each in costs:
            if not isinstance(each, Expression) or each.tree.has_y:
                raise InputError(f"A cost must be an expression known before the outcome, but {quote(each)} is not.")
        return cls(arms, utilities, costs, budget)

    @property
    def compilable(self) -> bool:
        return all(isinstance(utility, Expression) for utility in self.utilities)

    @property
    def columns(self) -> list[str]:
        expressions = [each for each in self.utilities + (self.costs or []) if isinstance(each, Expression)]
        return sorted({name for each in expressions for name in each.columns})

    def describe(self) -> dict[str, Any]:
        costs = self.costs and dict(zip(self.arms.names, map(str, self.costs), strict=True))
        utilities = dict(zip(self.arms.names, map(str, self.utilities), strict=True))
        return {"utility": utilities, "cost": costs, "budget": self.budget}

    def expectations(self, outcomes: list[Distribution], columns: Columns, *, members: bool = False) -> np.ndarray:
        """Expected utilities as (arms, rows), or with `members` as (arms, members, rows)."""
        found = []
        for outcome, utility in zip(outcomes, self.utilities, strict=True):
            parts = []
            for rows in outcome.blocks(nodes_needed(utility)):
                law = outcome[rows].members if members else outcome[rows].law
                with np.errstate(all="ignore"):
                    parts.append(expected(law, utility, columns.part(rows)))
            found.append(np.concatenate(parts, 1))
        self.check(np.stack(found).sum(1), columns)
        return np.stack(found) if members else np.concatenate(found)

    def realised(self, arm: np.ndarray, y: np.ndarray, columns: Columns) -> np.ndarray:
        """The utility of the outcome that each row had, under the arm that it had."""
        with np.errstate(all="ignore"):
            every = [np.where(arm == at, utility_at(NUMPY, u, y, columns), 0) for at, u in enumerate(self.utilities)]
        self.check(np.stack(every), columns)
        return np.sum(every, 0)

    def prices(self, columns: Columns) -> np.ndarray:
        """Costs as (arms, rows)."""
        assert self.costs is not None
        with np.errstate(all="ignore"):
            found = np.stack(
                [utility_at(NUMPY, cost, None, columns) + np.zeros(len(columns.positions)) for cost in self.costs]
            )
        for cost, bad in zip(self.costs, ~(np.isfinite(found) & (found >= 0)), strict=True):
            if bad.any():
                row = columns.row(int(bad.argmax()))
                raise InputError(f"The cost {quote(cost)} must be finite and not negative, but is not so in {row}.")
        return found

    def check(self, utilities: np.ndarray, columns: Columns) -> None:
        for name, utility, bad in zip(self.arms.names, self.utilities, ~np.isfinite(utilities), strict=True):
            if bad.any():
                at = int(bad.argmax())
                gaps = [column for column in getattr(utility, "columns", []) if np.isnan(columns[column][at])]
                why = (
                    f"column {quote(gaps[0])} is empty there" if gaps else "it is undefined at outcomes that may occur"
                )
                raise InputError(
                    f"The utility {quote(utility)} must be finite, but for arm {quote(name)} in "
                    f"{columns.row(at)} it is not: {why}."
                )


def _resolve(arms: Arms, given: Any) -> tuple[dict[int, Utility], Utility | None]:
    parsed = {arm: _Function(e) if callable(e) else Expression(str(e)) for arm, e in by_arm(given).items()}
    shared = parsed.pop(EVERY_ARM, None)
    own: dict[int, Utility] = {arms.index(arm): utility for arm, utility in parsed.items()}
    if len(own) < len(parsed):
        raise InputError("There are two expressions for one arm, under different spellings of its name. Give one.")
    return own, shared
