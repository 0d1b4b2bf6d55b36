"""The table of scores, for a cohort in memory or one that arrives in batches."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ccn_tasks.data.cells.names import Header, key
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.study import splits
from ccn_tasks.data.study.encoding import Category
from ccn_tasks.data.validation import suites
from ccn_tasks.decision.allocation import Allocator, Steps, hull, top_two
from ccn_tasks.decision.columns import USED, Columns, level_named, levels_of
from ccn_tasks.decision.engines.batch import Engine, Expectations, PlainEngine, blocks
from ccn_tasks.decision.goal import Goal
from ccn_tasks.decision.language import Label
from ccn_tasks.decision.reasons import reasons
from ccn_tasks.decision.request import Request
from ccn_tasks.decision.totals import Totals
from ccn_tasks.errors import InputError, SetupError, private, quote, suggestion
from ccn_tasks.outcome.predictor import Cells, Predictor

__all__ = ["PlainEngine", "Request", "Scoring", "Submit", "blocks"]

Submit = Callable[[Callable[[], Any]], Any]  # starts a job, and returns something with a `result` method


class _Batch(NamedTuple):
    table: pd.DataFrame
    cells: Cells
    columns: Columns
    clear: np.ndarray  # of the flags in an edited suite
    luck: np.ndarray | None  # below 1 for a row that is randomised, and evenly spread there


@dataclass
class Scoring:
    model: Predictor
    request: Request
    goal: Goal
    engine: Engine
    spelling: Spelling | None = None
    suite: suites.Suite | None = None
    notes: list[str] = field(default_factory=list)  # what the user should be told, once the cohort is scored
    totals: dict[str, Any] = field(default_factory=dict)  # likewise

    def needs(self, header: Header) -> list[str]:
        """The columns to read."""
        names = [header.find(name, "a covariate in training") for name in self.model.encoder.names]
        names += [header.find(name, USED) for name in self.goal.columns]
        names += [header.find(name, "named in the bundle's suite") for name in suites.Gate(self.suite).columns]
        return names + [name for name in [self.id_column(header)] if name]

    def id_column(self, header: Header) -> str | None:
        if self.request.id is not None:
            return header.find(self.request.id, "the id") if self.request.id else None
        return self.model.id and header.get(self.model.id)

    def score_all(self, table: pd.DataFrame) -> pd.DataFrame:
        """One person with no budget gets no totals, which would take longer than the decision."""
        (scores,) = self.stream(lambda: [table], _now, add_up=len(table) != 1 or self.goal.budget is not None)
        return scores

    def stream(
        self, batches: Callable[[], Iterable[pd.DataFrame]], submit: Submit, ahead: int = 1, *, add_up: bool = True
    ) -> Iterator[pd.DataFrame]:
        """Each batch's scores, in order. A budget calls for the batches twice."""
        goal = self.goal
        allocator = None
        totals = Totals(self.model, self.goal)
        if goal.budget is not None and not goal.rules:
            allocator = Allocator(self.steps(batches(), submit, ahead), goal.budget)
        unmatched = set(goal.labels)
        for batch, (found, details) in self._measured(batches(), submit, ahead, self.request):
            yield self._decided(batch, found, details, allocator, totals if add_up else None, unmatched)
        self.conclude(totals, unmatched, allocator, add_up=add_up)

    def steps(self, tables: Iterable[pd.DataFrame], submit: Submit | None = None, ahead: int = 0) -> Iterator[Steps]:
        """What each batch could buy with a budget."""
        for batch, (found, _) in self._measured(tables, submit or _now, ahead, Request()):
            yield _steps(batch, found)[0]

    def conclude(
        self, totals: Totals, unmatched: set[Label], allocator: Allocator | None, *, add_up: bool = True
    ) -> None:
        """The checks and the totals that take the whole cohort."""
        goal = self.goal
        if goal.rules and goal.budget is not None and (spend := totals.spend.sum()) > goal.budget * (1 + 1e-12):
            raise InputError(f"The budget must cover the rule, {spend:g} in all, but it is {goal.budget:g}.")
        self._check_labels(unmatched, totals.people.sum())
        if add_up:
            self.totals = totals.describe() | ({"budget": goal.budget, "cutoff": allocator.price} if allocator else {})

    def _decided(
        self,
        batch: _Batch,
        found: Expectations,
        details: dict[str, Any],
        allocator: Allocator | None,
        totals: Totals | None,
        unmatched: set[Label],
    ) -> pd.DataFrame:
        """A batch's scores. It is added to the totals, and the labels that it holds leave `unmatched`."""
        chosen, _, gain = top_two(found.utilities, found.open, found.costs)
        for rule in self.goal.rules.values():
            chosen = self.goal.allowed(rule.arms(batch.columns), found.open)
        if allocator:
            steps, slopes = _steps(batch, found)
            chosen = allocator.assign(steps)
            details["priority"] = slopes[np.arange(len(chosen)), (steps.arm == chosen[:, None]).argmax(1)]
        decision = chosen if batch.luck is None else np.where(batch.luck < 1, _drawn(batch.luck, found), chosen)
        if totals:
            totals.add(batch.cells, batch.columns, found, decision)
        unmatched -= {label for label in unmatched if (batch.columns[label] == 1).any()}
        return self._table(batch, found, details, chosen, decision, gain)

    def _measured(
        self, tables: Iterable[pd.DataFrame], submit: Submit, ahead: int, request: Request
    ) -> Iterator[tuple]:
        """Cells are read here, since earlier rows settle how later ones are spelt. The rest may run anywhere."""
        waiting: deque[tuple[_Batch, Any]] = deque()
        gate = suites.Gate(self.suite)
        for table in tables:
            self.spelling = self.spelling or self._spelling(table)
            cells = self.model.encoder.cells(table, self.spelling)
            columns = Columns(table, self.spelling, levels_of(self.model.encoder) if self.goal.inputs else None)
            columns.load(self.goal.inputs)
            batch = _Batch(table, cells, columns, gate.check(table, self.spelling), self._luck(table, cells))
            waiting.append(
                (batch, submit(partial(_measure, self.model, self.goal, self.engine, request, cells, columns)))
            )
            if len(waiting) > ahead:
                yield waiting[0][0], waiting.popleft()[1].result()
        self.notes = list(gate.finish())
        for batch, job in waiting:
            yield batch, job.result()

    def _table(
        self,
        batch: _Batch,
        found: Expectations,
        details: dict[str, Any],
        chosen: np.ndarray,
        decision: np.ndarray,
        gain: np.ndarray,
    ) -> pd.DataFrame:
        arms = self.goal.arms
        explore = self.request.explore
        names = pd.Series(arms.values).array
        rows = np.arange(len(decision))
        scores: dict[str, Any] = {"decision": names.take(decision), "gain": gain}
        quantiles = self.model.support.unless_beyond(found.quantiles)
        by_arm = {"utility": found.utilities, "mean": found.means}
        for kind, values in (by_arm | dict(zip(self.request.levels, quantiles, strict=True))).items():
            scores |= {f"{kind}_{name}": row for name, row in zip(arms.names, values, strict=True)}
        scores |= {name: details.pop(name) for name in _CERTAINTY if name in details}
        scores["supported"] = found.supported & batch.clear
        if explore is not None:
            scores["recommended"] = names.take(chosen)
            scores["probability"] = explore / found.open.sum(0) + (1 - explore) * (decision == chosen)
        if arms.reference is not None:
            scores["uplift"] = found.utilities[decision, rows] - found.utilities[arms.reference]
            scores["cost"] = (decision != arms.reference).astype(int)
        if self.goal.costs:
            scores["cost"] = found.costs[decision, rows]
        scores |= {f"eligible_{arms.names[at]}": found.open[at] for at in sorted(self.goal.eligible)} | details
        if id_column := self.id_column(batch.columns.header):
            if (name := self.request.id or self.model.id or id_column) in scores:
                raise InputError(f"The id column must not be named like a score, but it is {quote(name)}.")
            scores = {name: batch.table[id_column].array} | scores
        return pd.DataFrame(scores, index=batch.table.index, copy=False)

    def _spelling(self, table: pd.DataFrame) -> Spelling:
        """Looking for a decimal mark is a third of the work for one row, and needless if the numbers are typed."""
        read = [column.name for column in self.model.encoder.columns if not isinstance(column, Category)]
        read += [name for name in self.goal.inputs if isinstance(name, str)]
        kinds = dict(zip(table.columns.tolist(), (dtype.kind for dtype in table.dtypes), strict=True))
        typed = self.goal.compilable and not self.suite and all(kinds.get(name, "O") in "biufM" for name in read)
        return Spelling() if typed else Spelling.of(table)

    def _luck(self, table: pd.DataFrame, cells: Cells) -> np.ndarray | None:
        """A draw depends on the seed and the row alone."""
        if not self.request.explore:
            return None
        id_column = self.id_column(Header(table.columns))
        by_position = partial(splits.position_keys, table.index, cells)
        keys = splits.cohort_keys(table[id_column], by_position) if id_column else by_position()
        # Salted apart from the splits, so that exploring says nothing about which rows are held out.
        return splits.uniform(keys, 2 * splits.LASTING + self.request.seed) / self.request.explore

    def _check_labels(self, unmatched: set[Label], rows: int) -> None:
        """A category that neither the cohort nor the training rows hold may be a slip of the keyboard."""
        for column, text in sorted(unmatched):
            levels = levels_of(self.model.encoder).get(key(column), [])
            if level_named(text, levels) is None:
                message = f"No row has {quote(text)} in column {quote(column)}."
                if hint := suggestion(text, levels):
                    raise SetupError(f"{message} Nor had any in training.{private(hint)}")
                if rows > 1:
                    self.notes.append(message)


_CERTAINTY = ("gain_low", "gain_high", "benefit_low", "benefit_high")


def _drawn(luck: np.ndarray, found: Expectations) -> np.ndarray:
    """An arm drawn evenly from each row's open ones."""
    place = (np.minimum(luck, 1 - 1e-12) * found.open.sum(0)).astype(int)
    return (found.open.cumsum(0) <= place).sum(0)


def _steps(batch: _Batch, found: Expectations) -> tuple[Steps, np.ndarray]:
    """The steps that are worth paying for, and the slope of every step, downhill too.

    Rows that are randomised pay for the arm that they drew, whatever the model prefers.
    """
    steps = hull(found.utilities, found.costs, found.open, only_gains=False)
    least = steps.least
    payable = steps.slope > 0
    if batch.luck is not None:
        least = np.where(batch.luck < 1, found.costs[_drawn(batch.luck, found), np.arange(len(least))], least)
        payable &= batch.luck[:, None] >= 1
    return steps._replace(least=least, cost=steps.cost * payable), np.where(steps.cost > 0, steps.slope, np.nan)


def _measure(
    model: Predictor, goal: Goal, engine: Engine, request: Request, cells: Cells, columns: Columns
) -> tuple[Expectations, dict[str, Any]]:
    """The expectations, and the columns that take further runs of a model."""
    found = engine(cells, columns)
    goal.check(found.prospects, columns)
    details: dict[str, Any] = {}
    if request.interval:
        best, second, gain = top_two(found.utilities, found.open, found.costs)
        contest = cells, columns, best, second
        margin, low, high = np.where(best == second, 0.0, [engine.margin(*contest), *engine.benefit(*contest)])
        details |= zip(_CERTAINTY, (gain - margin, gain + margin, low, high), strict=True)
    if request.reasons:
        details |= reasons(int(request.reasons), model.encoder, goal, engine, found, cells, columns)
    return found, details


def _now(job: Callable[[], Any]) -> Future:
    future: Future = Future()
    future.set_result(job())
    return future
