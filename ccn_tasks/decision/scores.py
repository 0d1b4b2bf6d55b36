"""The table of scores, for a cohort in memory or one that arrives in batches."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ccn_tasks.arrays import NUMPY
from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.names import Header
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.study import splits
from ccn_tasks.data.study.encodings.encoding import Category
from ccn_tasks.data.validation.rules import Suite
from ccn_tasks.data.validation.streaming import StreamingChecks
from ccn_tasks.decision import support
from ccn_tasks.decision.allocation import Allocator, Steps, hull, top_two
from ccn_tasks.decision.engines.batch import Engine, Expectations
from ccn_tasks.decision.expressions.columns import USED, Columns, levels_of
from ccn_tasks.decision.goal import Goal
from ccn_tasks.decision.jobs import ONE_BY_ONE, BatchRunner, in_order
from ccn_tasks.decision.policy import check_labels, no_row_has
from ccn_tasks.decision.reasons import reasons
from ccn_tasks.decision.request import Request
from ccn_tasks.decision.summary import Summary
from ccn_tasks.decision.totals import Accumulator, Totals
from ccn_tasks.errors import InputError, quote
from ccn_tasks.outcome.predictor import Cells, Predictor

Write = Callable[[pd.DataFrame], None]  # takes each batch's scores, in order
_CERTAINTY = ("gain_low", "gain_high", "benefit_low", "benefit_high")


class _Batch(NamedTuple):
    table: pd.DataFrame
    cells: Cells
    columns: Columns
    unflagged: np.ndarray  # by the rules of an edited suite
    draws: np.ndarray | None  # as `Scoring.exploration_draws` gives them


class _Predicted(NamedTuple):
    """What the model makes of a batch."""

    expected: Expectations  # with the utilities that decide, in which a gain within rounding is none
    utilities: np.ndarray  # as they were computed
    details: dict[str, Any]  # the columns that take further runs of a model
    eligible: np.ndarray  # (arms, rows). A dose that is unsupported may be eligible, and yet not open


@dataclass
class Scoring:
    """A model and a request, ready to score rows.

    A cohort's parts each go through `score_batches`, after `steps` if there is a budget. Their merged summary then
    goes through `check` and `describe`. `score_all` does all of that for a table in memory.
    """

    model: Predictor
    request: Request
    goal: Goal
    engine: Engine
    spelling: Spelling | None = None  # if None, the first batch settles it
    suite: Suite | None = None

    @property
    def budget_to_allocate(self) -> float | None:
        """The budget, unless a rule makes the decisions."""
        return None if self.goal.rules else self.goal.budget

    @property
    def _follows_cutoff(self) -> bool:
        return self.goal.cutoff is not None and not self.goal.rules

    def needs(self, header: Header) -> list[str]:
        """The columns to read, as the cohort spells them. One that it lacks is an error."""
        names = [header.find(name, "a covariate in training") for name in self.model.encoder.names]
        names += [header.find(name, USED) for name in self.goal.columns]
        names += [header.find(name, "named in the bundle's suite") for name in StreamingChecks.of(self.suite).columns]
        return names + [name for name in [self.id_column(header)] if name]

    def id_column(self, header: Header) -> str | None:
        """The cohort's column that is copied into the scores: the one asked for, or else the id of training."""
        if self.request.id is not None:
            return header.find(self.request.id, "the id") if self.request.id else None
        return self.model.id and header.get(self.model.id)

    def score_all(self, table: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
        """The scores, with their totals in `attrs`, and the notes for the user.

        One person with no budget gets no totals, which would take longer than the decision.
        """
        allocator = None
        if self.budget_to_allocate is not None:
            (steps,) = self.steps([table])
            allocator = Allocator.of(steps, self.budget_to_allocate)
        add_up = len(table) != 1 or self.goal.budget is not None
        written: list[pd.DataFrame] = []
        summary = self.score_batches([table], written.append, allocator, add_up=add_up)
        notes = self.check(summary)
        (scores,) = written
        if add_up:
            scores.attrs["totals"] = self.describe(summary, allocator)
        return scores, notes

    def steps(self, tables: Iterable[pd.DataFrame], runner: BatchRunner = ONE_BY_ONE) -> Iterator[Steps]:
        """The first pass under a budget: what each batch could buy."""
        checks = StreamingChecks.of(self.suite).that_block_by_row()
        for batch, (expected, *_) in self._predicted(tables, checks, runner, Request()):
            yield _after_draws(_steps(expected)[0], batch, expected)

    def empty_summary(self) -> Summary:
        """The summary of no rows."""
        return Summary(
            StreamingChecks.of(self.suite), Totals(len(self.goal.arms), self.model.outcomes), set(self.goal.labels)
        )

    def score_batches(
        self,
        tables: Iterable[pd.DataFrame],
        write: Write,
        allocator: Allocator | None = None,
        runner: BatchRunner = ONE_BY_ONE,
        *,
        add_up: bool = True,
    ) -> Summary:
        """Score one part of a cohort, and sum it up."""
        summary = self.empty_summary()
        accumulator = Accumulator(self.model, self.goal, summary.totals)
        for batch, predicted in self._predicted(tables, summary.checks, runner, self.request):
            expected, utilities, details, eligible = predicted
            chosen, _, gain = top_two(expected.utilities, expected.open, expected.costs)
            for rule in self.goal.rules.values():
                chosen = self.goal.allowed(rule.arms(batch.columns), expected.open)
            if allocator or self._follows_cutoff:
                steps, slopes = _steps(expected)
                if allocator:
                    chosen = allocator.assign(_after_draws(steps, batch, expected), steps)
                else:
                    computed = expected.prospects._replace(utilities=utilities)
                    chosen = self.goal.at_cutoff(computed, expected.means, self.model.supports, batch.columns)
                details["priority"] = slopes[np.arange(len(chosen)), (steps.arm == chosen[:, None]).argmax(1)]
            decision = chosen
            if batch.draws is not None:
                decision = np.where(batch.draws < 1, _drawn_arms(batch.draws, expected), chosen)
            if add_up:
                accumulator.add(batch.cells, batch.columns, expected._replace(open=eligible), decision)
            summary.unmatched -= {label for label in summary.unmatched if (batch.columns[label] == 1).any()}
            details["supported"] = support.on_open_arms(expected.supported, expected.open) & batch.unflagged
            summary.unsupported += len(decision) - int(np.count_nonzero(details["supported"]))
            if add_up:
                summary.causes += support.causes(
                    self.model, batch.cells, expected.open & ~expected.supported, batch.unflagged
                )
            write(self._table(batch, predicted, chosen, decision, gain))
        accumulator.flush()
        if self.spelling:
            summary.date_orders = set(self.spelling.day_first.items())
        return summary

    def check(self, summary: Summary) -> list[str]:
        """Raise for a fault that only the whole cohort shows, and return what the user should be told."""
        # A column that is empty in the first batch is settled by each part for itself.
        for column, day_first in sorted(summary.date_orders):
            if (column, not day_first) in summary.date_orders:
                raise InputError(
                    f"Column {quote(column)} has the day first in some parts, and the month first in others."
                )
        notes = summary.checks.finish()
        budget = self.goal.budget
        spend = summary.totals.spend.sum()
        if self.goal.rules and budget is not None and spend > budget * (1 + 1e-12):
            raise InputError(f"The budget must cover the rule, {spend:g} in all, but it is {budget:g}.")
        unknown = check_labels(summary.unmatched, levels_of(self.model.encoder)) if summary.unmatched else []
        return notes + [no_row_has(label) for label in unknown if summary.totals.rows > 1]

    def describe(self, summary: Summary, allocator: Allocator | None) -> dict[str, Any]:
        """The whole cohort's totals, as docs/scoring.md gives them."""
        totals = summary.totals.describe(self.goal, self.model.members.arm_rows)
        if summary.causes:
            totals["unsupported"] = dict(sorted(summary.causes.items(), key=lambda cause: (-cause[1], cause[0])))
        if self._follows_cutoff:
            totals["cutoff"] = self.goal.cutoff
        return totals | ({"budget": self.goal.budget, "cutoff": allocator.price} if allocator else {})

    def exploration_draws(self, table: pd.DataFrame, cells: Cells) -> np.ndarray | None:
        """For each row, a number that is uniform on (0, 1) if the row is randomised, and otherwise at least 1.

        It depends on the seed and the row alone. With no exploring, there are none.
        """
        if not self.request.explore:
            return None
        id_column = self.id_column(Header(table.columns))
        by_position = partial(splits.position_keys, table.index, cells)
        keys = splits.cohort_keys(table[id_column], by_position) if id_column else by_position()
        # Salted apart from the splits, so that exploring says nothing about which rows are held out.
        return splits.uniform(keys, 2 * splits.PERMANENT + self.request.seed) / self.request.explore

    def _predicted(
        self, tables: Iterable[pd.DataFrame], checks: StreamingChecks, runner: BatchRunner, request: Request
    ) -> Iterator[tuple[_Batch, _Predicted]]:
        """Cells are read here, since earlier rows settle how later ones are spelt. The model may run anywhere."""

        def start(table: pd.DataFrame) -> Callable[[], tuple[_Batch, _Predicted]]:
            self.spelling = self.spelling or self._spelling(table)
            cells = self.model.encoder.cells(table, self.spelling)
            columns = Columns(table, self.spelling, levels_of(self.model.encoder) if self.goal.inputs else None)
            columns.load(self.goal.inputs)
            unflagged = checks.enforce(table, self.spelling)
            batch = _Batch(table, cells, columns, unflagged, self.exploration_draws(table, cells))
            job = runner.submit(partial(_predict, self.model, self.goal, self.engine, request, cells, columns))
            return lambda: (batch, job.result())

        return in_order(map(start, tables), runner.ahead)

    def _table(
        self,
        batch: _Batch,
        predicted: _Predicted,
        chosen: np.ndarray,
        decision: np.ndarray,
        gain: np.ndarray,
    ) -> pd.DataFrame:
        expected, utilities, details, eligible = predicted
        arms = self.goal.arms
        explore = self.request.explore
        names = pd.Series(arms.values).array
        rows = np.arange(len(decision))
        scores: dict[str, Any] = {"decision": names.take(decision), "gain": gain}
        quantiles = self.model.support.unless_beyond(expected.quantiles)
        by_arm = {"utility": utilities, "mean": expected.means[0]}
        if len(expected.means) > 1:
            by_arm |= {f"mean_{name}": means for name, means in zip(self.model.outcomes, expected.means, strict=True)}
        for kind, table in (by_arm | dict(zip(self.request.levels, quantiles, strict=True))).items():
            scores |= {f"{kind}_{name}": row for name, row in zip(arms.names, table, strict=True)}
        scores |= {name: details.pop(name) for name in _CERTAINTY if name in details}
        scores["supported"] = details.pop("supported")
        if explore is not None:
            scores["recommended"] = names.take(chosen)
            scores["probability"] = explore / expected.open.sum(0) + (1 - explore) * (decision == chosen)
        if arms.reference is not None:
            scores["uplift"] = expected.utilities[decision, rows] - expected.utilities[arms.reference]
            scores["cost"] = (decision != arms.reference).astype(int)
        if self.goal.costs:
            scores["cost"] = expected.costs[decision, rows]
        scores |= {f"eligible_{arms.names[at]}": eligible[at] for at in sorted(self.goal.eligible)} | details
        if id_column := self.id_column(batch.columns.header):
            if (name := self.request.id or self.model.id or id_column) in scores:
                raise InputError(f"The id column must not be named like a score, but it is {quote(name)}.")
            scores = {name: batch.table[id_column].array} | scores
        return pd.DataFrame(scores, index=batch.table.index, copy=False)

    def _compared(self, table: pd.DataFrame) -> list[str]:
        """The table's columns that the goal tests as categories."""
        header = Header(table.columns.tolist())
        return [name for each in self.goal.inputs if not isinstance(each, str) and (name := header.get(each.column))]

    def _spelling(self, table: pd.DataFrame) -> Spelling:
        """Looking for a decimal mark is a third of the work for one row, and needless if the numbers are typed."""
        read = [column.name for column in self.model.encoder.columns if not isinstance(column, Category)]
        read += [name for name in self.goal.inputs if isinstance(name, str)]
        kinds = dict(zip(table.columns.tolist(), (dtype.kind for dtype in table.dtypes), strict=True))
        typed = self.goal.compilable and not self.suite and all(kinds.get(name, "O") in "biufM" for name in read)
        typed = typed and not any(values.holds_na(table[name]) for name in self._compared(table))
        return Spelling() if typed else Spelling.of(table)


def _drawn_arms(draws: np.ndarray, expected: Expectations) -> np.ndarray:
    """An arm drawn uniformly from each row's open ones."""
    place = (np.minimum(draws, 1 - 1e-12) * expected.open.sum(0)).astype(int)
    return (expected.open.cumsum(0) <= place).sum(0)


def _steps(expected: Expectations) -> tuple[Steps, np.ndarray]:
    """The steps that are worth paying for, and the slope of every step, downhill too."""
    steps = hull(expected.utilities, expected.costs, expected.open, only_gains=False)
    return steps._replace(cost=steps.cost * (steps.slope > 0)), np.where(steps.cost > 0, steps.slope, np.nan)


def _after_draws(steps: Steps, batch: _Batch, expected: Expectations) -> Steps:
    """Rows that are randomised pay for the arm that they drew, whatever the model prefers."""
    if batch.draws is None:
        return steps
    drawn = batch.draws < 1
    drawn_cost = expected.costs[_drawn_arms(batch.draws, expected), np.arange(len(drawn))]
    return steps._replace(least=np.where(drawn, drawn_cost, steps.least), cost=steps.cost * ~drawn[:, None])


def _predict(
    model: Predictor, goal: Goal, engine: Engine, request: Request, cells: Cells, columns: Columns
) -> _Predicted:
    computed = engine(cells, columns)
    goal.check(computed.prospects, columns)
    eligible = computed.open
    if not goal.rules:
        computed = computed._replace(open=support.choosable(NUMPY, goal.arms, computed.supported, eligible))
    expected = computed._replace(utilities=goal.tied(computed.prospects, computed.means, model.supports, columns))
    details: dict[str, Any] = {}
    if request.interval:
        best, second, gain = top_two(expected.utilities, expected.open, expected.costs)
        margin = engine.margin(cells, columns, best, second)
        bounds = engine.benefit(cells, columns, best, second)
        margin, low, high = np.where(best == second, 0.0, [margin, *bounds])
        details |= zip(_CERTAINTY, (gain - margin, gain + margin, low, high), strict=True)
    if request.reasons:
        details |= reasons(int(request.reasons), model.encoder, goal, engine, computed, cells, columns)
    return _Predicted(expected, computed.utilities, details, eligible)
