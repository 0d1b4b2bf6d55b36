"""The table of scores, for a cohort in memory or one that arrives in batches."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ccn_tasks.data import splits, suites
from ccn_tasks.data.arms import Arms
from ccn_tasks.data.names import Header
from ccn_tasks.data.values import Spelling
from ccn_tasks.decision.allocation import Allocator, Steps, hull, top_two
from ccn_tasks.decision.certainty import benefit_bounds, gain_margin
from ccn_tasks.decision.goal import Columns, Goal, Prospects
from ccn_tasks.errors import InputError, quote
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.predictor import Cells, Predictor

BLOCK = 4096


@dataclass(frozen=True)
class Request:
    """What to score. docs/scoring.md explains each field."""

    utility: Any = None
    quantiles: Sequence[float] = ()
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
Submit = Callable[[Callable[[], Any]], Any]  # starts a job, and returns something with a `result` method


def blocks(
    model: Predictor, cells: Cells, columns: Columns
) -> Iterator[tuple[list[Distribution], Columns, np.ndarray]]:
    """A batch in parts small enough to hold every member's distribution."""
    size = max(16, min(BLOCK * 2 // len(model.arms), 500_000 // (1 + len(model.support.atoms))))
    for start in range(0, max(len(columns.positions), 1), size):
        rows = slice(start, start + size)
        laws, supported = model.laws({name: column[rows] for name, column in cells.items()})
        yield [Distribution(law, model.members.share) for law in laws], columns.part(rows), supported


@dataclass(frozen=True)
class PlainEngine:
    """Takes expectations in NumPy, which works for any model and any utility."""

    model: Predictor
    goal: Goal

    def __call__(self, cells: Cells, columns: Columns) -> Expectations:
        parts = [
            (self.goal.expectations(outcomes, part), np.stack([outcome.mean() for outcome in outcomes]), supported)
            for outcomes, part, supported in blocks(self.model, cells, columns)
        ]
        return Expectations(*(np.concatenate(pieces, -1) for pieces in zip(*parts, strict=True)))


class _Batch(NamedTuple):
    table: pd.DataFrame
    columns: Columns
    clear: np.ndarray  # of the flags in an edited suite
    explored: np.ndarray
    drawn: np.ndarray


@dataclass
class Scoring:
    model: Predictor
    request: Request
    goal: Goal
    engine: Engine
    spelling: Spelling | None = None
    suite: suites.Suite | None = None
    notes: Sequence[str] = ()  # from the suite, once the cohort is scored

    def needs(self, header: Header) -> list[str]:
        """The columns to read."""
        names = [header.find(name, "a covariate in training") for name in self.model.encoder.names]
        names += [header.find(name, "used by a utility or a cost") for name in self.goal.columns]
        names += [header.find(name, "named in the bundle's suite") for name in suites.Gate(self.suite).columns]
        return names + [name for name in [self._id(header)] if name]

    def score_all(self, table: pd.DataFrame) -> pd.DataFrame:
        return next(self.stream(lambda: [table], _now))

    def stream(
        self, batches: Callable[[], Iterable[pd.DataFrame]], submit: Submit, ahead: int = 1
    ) -> Iterator[pd.DataFrame]:
        """Each batch's scores, in order. A budget calls for the batches twice."""
        allocator = None
        if self.goal.budget is not None:
            measured = self._measured(batches(), submit, ahead, Request())
            allocator = Allocator((self._steps(batch, found) for batch, (found, _) in measured), self.goal.budget)
        for batch, (found, details) in self._measured(batches(), submit, ahead, self.request):
            best, _, gain = top_two(found.utilities)
            chosen = allocator.assign(self._steps(batch, found)) if allocator else best
            yield self._table(batch, found, details, chosen, gain)

    def _measured(
        self, tables: Iterable[pd.DataFrame], submit: Submit, ahead: int, request: Request
    ) -> Iterator[tuple]:
        """Cells are read here, since earlier rows settle how later ones are spelt. The rest may run anywhere."""
        waiting: deque[tuple[_Batch, Any]] = deque()
        gate = suites.Gate(self.suite)
        for table in tables:
            self.spelling = self.spelling or Spelling.of(table)
            cells, columns = self.model.encoder.cells(table, self.spelling), Columns(table, self.spelling)
            columns.load(self.goal.columns)
            batch = _Batch(table, columns, gate.check(table, self.spelling), *self._draw(table, cells))
            waiting.append(
                (batch, submit(partial(_measure, self.model, self.goal, self.engine, request, cells, columns)))
            )
            if len(waiting) > ahead:
                yield waiting[0][0], waiting.popleft()[1].result()
        self.notes = gate.finish()
        for batch, job in waiting:
            yield batch, job.result()

    def _steps(self, batch: _Batch, found: Expectations) -> Steps:
        """Rows that are randomised pay for the arm that they drew, whatever the model prefers."""
        steps = hull(found.utilities, costs := self.goal.prices(batch.columns))
        least = np.where(batch.explored, costs[batch.drawn, np.arange(len(batch.table))], steps.least)
        return steps._replace(least=least, cost=steps.cost * ~batch.explored[:, None])

    def _table(
        self, batch: _Batch, found: Expectations, details: dict, chosen: np.ndarray, gain: np.ndarray
    ) -> pd.DataFrame:
        arms, explore = self.model.arms, self.request.explore
        names, decision = pd.Series(arms.values).array, np.where(batch.explored, batch.drawn, chosen)
        scores: dict[str, Any] = {"decision": names.take(decision), "gain": gain}
        scores |= {f"utility_{name}": row for name, row in zip(arms.names, found.utilities, strict=True)}
        scores |= {f"mean_{name}": row for name, row in zip(arms.names, found.means, strict=True)}
        scores |= details | {"supported": found.supported & batch.clear}
        if explore is not None:
            scores["recommended"] = names.take(chosen)
            scores["probability"] = explore / len(arms) + (1 - explore) * (decision == chosen)
        if id_column := self._id(Header(batch.table.columns)):
            if (name := self.request.id or self.model.id or id_column) in scores:
                raise InputError(f"The id column must not be named like a score, but it is {quote(name)}.")
            scores = {name: batch.table[id_column].array} | scores
        return pd.DataFrame(scores, index=batch.table.index, copy=False)

    def _id(self, header: Header) -> str | None:
        if self.request.id:
            return header.find(self.request.id, "the id")
        return self.model.id and header.get(self.model.id)

    def _draw(self, table: pd.DataFrame, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
        """Which rows are randomised, and the arm that each drew. A draw depends on the seed and the row alone."""
        if not self.request.explore:
            return np.zeros(len(table), bool), np.zeros(len(table), int)
        id_column, by_position = self._id(Header(table.columns)), partial(splits.position_keys, table.index, cells)
        keys = splits.label_keys(table[id_column], by_position) if id_column else by_position()
        # Salted apart from the splits, so that exploring says nothing about which rows are held out.
        u = splits.uniform(keys, 2 * splits.LASTING + self.request.seed) / self.request.explore
        return u < 1, (np.minimum(u, 1 - 1e-12) * len(self.model.arms)).astype(int)


def _measure(
    model: Predictor, goal: Goal, engine: Engine, request: Request, cells: Cells, columns: Columns
) -> tuple[Expectations, dict[str, np.ndarray]]:
    """The expectations, and the columns that need whole distributions."""
    found = engine(cells, columns)
    goal.check(Prospects(found.utilities, goal.unit_costs(1), np.ones(1, bool)), columns)
    details = defaultdict(list)
    for outcomes, _, _ in blocks(model, cells, columns) if len(request.quantiles) else ():
        for label, level in {f"q{level:.12g}": level for level in request.quantiles}.items():
            for name, outcome in zip(model.arms.names, outcomes, strict=True):
                details[f"{label}_{name}"].append(outcome.quantile(level))
    for outcomes, part, _ in blocks(model.ensemble, cells, columns) if request.interval else ():
        best, second, gain = top_two(found.utilities[:, part.positions])
        margin = gain_margin(goal, outcomes, part, model.ensemble.members, best, second)
        bounds = gain - margin, gain + margin, *benefit_bounds(goal, outcomes, part, best, second)
        for name, values in zip(("gain_low", "gain_high", "benefit_low", "benefit_high"), bounds, strict=True):
            details[name].append(values)
    return found, {name: np.concatenate(parts) for name, parts in details.items()}


def _now(job: Callable[[], Any]) -> Future:
    future: Future = Future()
    future.set_result(job())
    return future
