"""The table of scores, for a cohort in memory or one that arrives in batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ccn_tasks.data import splits
from ccn_tasks.data.arms import Arms
from ccn_tasks.data.names import Header
from ccn_tasks.data.values import Spelling
from ccn_tasks.decision.allocation import Allocator, Steps, hull
from ccn_tasks.decision.certainty import benefit_bounds, gain_margin
from ccn_tasks.decision.goal import Columns, Goal
from ccn_tasks.errors import InputError, quote
from ccn_tasks.model.distributions import Distribution
from ccn_tasks.model.predictor import Cells, Predictor

BLOCK = 4096


@dataclass(frozen=True)
class Request:
    """What to score. docs/scoring.md explains each field."""

    utility: Any = None
    quantiles: Sequence[float] = field(default_factory=tuple)
    cost: Any = None
    budget: float | None = None
    reference: Any = None
    interval: bool = False
    explore: float | None = None
    seed: int = 0
    id: str | None = None

    def goal(self, arms: Arms) -> Goal:
        for level in self.quantiles:
            if not 0 < level < 1:
                raise InputError(f"A quantile's level must lie strictly between 0 and 1, but it is {level}.")
        if self.explore is not None and not 0 <= self.explore <= 1:
            raise InputError(f"The share to explore must be from 0 to 1, but it is {self.explore}.")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"The seed must be from 0 to {2**32 - 1:,}, but it is {self.seed}.")
        if self.reference is not None:
            arms = replace(arms, reference=arms.index(self.reference))
        goal = Goal.of(arms, self.utility, self.cost, self.budget)
        if goal.costs and goal.budget is None:
            raise InputError('Costs need a budget. To charge a cost without one, put it in the utility: "1: y - 4".')
        return goal


class Expectations(NamedTuple):
    utilities: np.ndarray  # (arms, rows)
    means: np.ndarray
    supported: np.ndarray


Engine = Callable[[Cells, Columns], Expectations]


def blocks(model: Predictor, cells: Cells, columns: Columns) -> Iterator[tuple[list[Distribution], Columns, np.ndarray]]:
    """A batch in parts small enough to hold every member's distribution."""
    size = BLOCK if model.support.body else max(16, min(BLOCK, 500_000 // len(model.support.atoms)))
    for start in range(0, max(len(columns.positions), 1), size):
        rows = slice(start, start + size)
        laws, supported = model.laws({name: column[rows] for name, column in cells.items()})
        yield [Distribution(law, model.members.share) for law in laws], columns.part(rows), supported


def plain_engine(model: Predictor, goal: Goal) -> Engine:
    """Takes expectations in NumPy, which works for any model and any utility."""

    def run(cells: Cells, columns: Columns) -> Expectations:
        parts = [
            (goal.expectations(outcomes, part), np.stack([outcome.mean() for outcome in outcomes]), supported)
            for outcomes, part, supported in blocks(model, cells, columns)
        ]
        return Expectations(*(np.concatenate(pieces, -1) for pieces in zip(*parts, strict=True)))

    return run


class Scoring:
    """Scores one cohort. Under a budget, call `find_price` with all of it first."""

    def __init__(self, model: Predictor, request: Request, spelling: Spelling | None = None) -> None:
        self.model, self.request, self.spelling = model, request, spelling
        self.goal = request.goal(model.arms)
        self.engine = plain_engine(model, self.goal)
        self.allocator: Allocator | None = None

    def needs(self, header: Header) -> list[str]:
        """The columns to read."""
        names = [header.find(name, "a covariate in training") for name in self.model.encoder.names]
        names += [header.find(name, "used by a utility or a cost") for name in self.goal.columns]
        return names + [name for name in [self._id(header)] if name]

    def find_price(self, batches: Iterable[pd.DataFrame]) -> None:
        budget = self.goal.budget
        if budget is None:
            return

        def steps() -> Iterator[Steps]:
            for table in batches:
                cells, columns = self._read(table)
                plan = hull(self.engine(cells, columns).utilities, costs := self.goal.prices(columns))
                # Rows that are randomised pay for the arm they drew, whatever the model prefers.
                explored, drawn = self._draw(table, cells)
                least = np.where(explored, costs[drawn, np.arange(len(table))], plan.least)
                yield plan._replace(least=least, cost=plan.cost * ~explored[:, None])

        self.allocator = Allocator(steps(), budget)

    def score(self, table: pd.DataFrame) -> pd.DataFrame:
        (cells, columns), arms, request = self._read(table), self.model.arms, self.request
        utilities, means, supported = self.engine(cells, columns)
        best, second, gain = top_two(utilities)
        decision, (explored, drawn) = best, self._draw(table, cells)
        if self.allocator:
            plan = hull(utilities, self.goal.prices(columns))
            decision = self.allocator.assign(plan._replace(cost=plan.cost * ~explored[:, None]))

        names = pd.Series(arms.values).array
        scores: dict[str, Any] = {"decision": names.take(np.where(explored, drawn, decision)), "gain": gain}
        scores |= {f"utility_{name}": row for name, row in zip(arms.names, utilities, strict=True)}
        scores |= {f"mean_{name}": row for name, row in zip(arms.names, means, strict=True)}
        if request.quantiles or request.interval:
            scores |= self._details(cells, columns, best, second, gain)
        scores["supported"] = supported
        if request.explore is not None:
            followed = ~explored | (drawn == decision)
            scores["recommended"] = names.take(decision)
            scores["probability"] = request.explore / len(arms) + (1 - request.explore) * followed
        if id_column := self._id(Header(table.columns)):
            if id_column in scores:
                raise InputError(f"The id column must not be named like a score, but it is {quote(id_column)}.")
            scores = {request.id or self.model.id or id_column: table[id_column].array} | scores
        return pd.DataFrame(scores, index=table.index, copy=False)

    def _read(self, table: pd.DataFrame) -> tuple[Cells, Columns]:
        return self.model.encoder.cells(table, self.spelling), Columns(table, self.spelling)

    def _id(self, header: Header) -> str | None:
        if self.request.id:
            return header.find(self.request.id, "the id")
        return self.model.id and header.get(self.model.id)

    def _draw(self, table: pd.DataFrame, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
        """Which rows are randomised, and the arm that each drew. A draw depends on the seed and the row alone."""
        if not self.request.explore:
            return np.zeros(len(table), bool), np.zeros(len(table), int)
        if id_column := self._id(Header(table.columns)):
            keys = splits.label_keys(table[id_column])
        else:
            keys = splits.position_keys(table.index, cells)
        # Salted apart from the splits, so that exploring says nothing about which rows are held out.
        u = splits.uniform(keys, 2 * splits.LASTING + self.request.seed) / self.request.explore
        return u < 1, (np.minimum(u, 1 - 1e-12) * len(self.model.arms)).astype(int)

    def _details(
        self, cells: Cells, columns: Columns, best: np.ndarray, second: np.ndarray, gain: np.ndarray
    ) -> dict[str, np.ndarray]:
        parts, start = [], 0
        for outcomes, part, supported in blocks(self.model, cells, columns):
            rows, start = slice(start, start + len(supported)), start + len(supported)
            found = {
                f"q{level:.12g}_{name}": outcome.quantile(level)
                for level in self.request.quantiles
                for name, outcome in zip(self.model.arms.names, outcomes, strict=True)
            }
            if self.request.interval:
                margin = gain_margin(self.goal, outcomes, part, self.model.members, best[rows], second[rows])
                found["gain_low"], found["gain_high"] = gain[rows] - margin, gain[rows] + margin
                bounds = benefit_bounds(self.goal, outcomes, part, best[rows], second[rows])
                found["benefit_low"], found["benefit_high"] = bounds
            parts.append(found)
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def top_two(utilities: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The best arm, the runner-up, and the gap between them. Of equals, the earlier arm wins."""
    if len(utilities) == 2:
        best = (utilities[1] > utilities[0]).astype(int)
        return best, 1 - best, np.abs(utilities[1] - utilities[0])
    rows, (best, second) = np.arange(utilities.shape[1]), np.argsort(-utilities, 0, kind="stable")[:2]
    return best, second, utilities[best, rows] - utilities[second, rows]


def decide(model: Predictor, data: Any, request: Request, engine: Callable[[Goal], Engine] | None = None) -> pd.DataFrame:
    table, scoring = model.frame(data), Scoring(model, request)
    if engine and scoring.goal.compilable:
        scoring.engine = engine(scoring.goal)
    scoring.find_price([table])
    return scoring.score(table)
