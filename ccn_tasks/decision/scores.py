"""Scoring a cohort, in memory or in batches. Each batch takes the same four steps: read, predict, choose, write."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd

from ccn_tasks.data.cells.names import Header
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.study import splits
from ccn_tasks.data.validation.rules import Suite
from ccn_tasks.data.validation.streaming import StreamingChecks
from ccn_tasks.decision.allocation import Allocator, Steps
from ccn_tasks.decision.batches import Batch, BatchReader, IdKeys, count_column, id_column, panel_columns
from ccn_tasks.decision.choice import choose, demand
from ccn_tasks.decision.engines.batch import Engine
from ccn_tasks.decision.executor import HERE, Executor
from ccn_tasks.decision.expressions.columns import USED, Columns, levels_of
from ccn_tasks.decision.goal import Goal
from ccn_tasks.decision.policy import check_labels, no_row_has
from ccn_tasks.decision.prediction import Prediction, predict
from ccn_tasks.decision.request import Request
from ccn_tasks.decision.score_table import score_table
from ccn_tasks.decision.summary import Summary, Tally
from ccn_tasks.errors import InputError, quote
from ccn_tasks.outcome.predictor import Cells, Predictor

Write = Callable[[pd.DataFrame], None]  # takes each batch's scores, in order


@dataclass(frozen=True)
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
    id_keys: IdKeys = splits.cohort_keys

    @property
    def budget_to_allocate(self) -> float | None:
        """The budget to share out among the rows, or None if there is none or a rule makes the decisions."""
        return None if self.goal.rules else self.goal.budget

    def needs(self, header: Header) -> list[str]:
        """Return the names in the cohort's header of the columns to read. Raise InputError if one is missing."""
        names = [header.find(name, "a covariate in training") for name in self.model.encoder.names]
        names += [header.find(name, USED) for name in self.goal.columns]
        names += [header.find(name, "named in the bundle's suite") for name in StreamingChecks.of(self.suite).columns]
        others = self.id_column(header), count_column(self.model, header), *panel_columns(self.model, self.goal, header)
        return names + [name for name in others if name]

    def plain_categories(self, header: Header) -> set[str]:
        """Return the cohort's categorical covariates that have few labels, and that only the model reads."""
        if not self.goal.compilable:  # a Python function may read any column
            return set()
        few = [column.name for column in self.model.encoder.categories if not column.open_ended]
        shared = [*self.goal.columns, *StreamingChecks.of(self.suite).columns, self.id_column(header) or ""]
        return set(filter(None, map(header.get, few))) - set(map(header.get, shared))

    def id_column(self, header: Header) -> str | None:
        """Return the name of the cohort's id column, which is copied into the scores, or None if there is none."""
        return id_column(self.model, self.request, header)

    def score_all(self, table: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
        """Score a table in memory. Return the scores, with their totals in `attrs`, and the notes for the user.

        A single row with no budget gets no totals, because they would take longer than the decision.
        """
        tally = Tally(self.model, self.goal, self.empty_summary(), len(table) != 1 or self.goal.budget is not None)
        batch = self._reader(tally.summary.checks).read(table)
        prediction = predict(self.model, self.goal, self.engine, self.request, (batch.cells, batch.columns))
        budget = self.budget_to_allocate
        allocator = None if budget is None else Allocator.of(demand(prediction, batch.given), budget)
        choice = choose(prediction, self.goal, batch.given, allocator)
        scores = score_table(self.model, self.goal, self.request, batch, prediction, choice)
        tally.add(batch, prediction, choice)
        notes = self.check(summary := tally.finish())
        if tally.with_totals:
            scores.attrs["totals"] = self.describe(summary, allocator)
        return scores, notes

    def steps(self, tables: Iterable[pd.DataFrame], executor: Executor = HERE) -> Iterator[Steps]:
        """Yield the upgrades that each batch would buy. This first pass is used to find a budget's shadow price."""
        plain = replace(self, request=replace(self.request, interval=False, reasons=0))
        for batch, prediction in plain._predicted(tables, StreamingChecks.of(self.suite).that_block_by_row(), executor):
            yield demand(prediction, batch.given)

    def empty_summary(self) -> Summary:
        """Return a summary of zero rows, to which batches or other summaries can be added."""
        return Summary.empty(self.model, self.goal, StreamingChecks.of(self.suite))

    def score_batches(
        self,
        tables: Iterable[pd.DataFrame],
        write: Write,
        allocator: Allocator | None = None,
        executor: Executor = HERE,
    ) -> Summary:
        """Score one part of a cohort, pass each batch's scores to `write`, and return the part's summary."""
        tally = Tally(self.model, self.goal, self.empty_summary())
        for batch, prediction in self._predicted(tables, tally.summary.checks, executor):
            choice = choose(prediction, self.goal, batch.given, allocator)
            allocator = choice.allocator
            tally.add(batch, prediction, choice)
            write(score_table(self.model, self.goal, self.request, batch, prediction, choice))
        return tally.finish()

    def check(self, summary: Summary) -> list[str]:
        """Raise InputError for a fault that only the whole cohort's summary shows, and return notes for the user."""
        # If a date column is empty in the first batch, each part infers its format separately.
        for column, day_first in sorted(summary.date_orders):
            if (column, not day_first) in summary.date_orders:
                raise InputError(
                    f"Column {quote(column)} has the day first in some parts, and the month first in others. "
                    "Write its dates in one format in all of the cohort's files."
                )
        notes = summary.checks.finish()
        budget = self.goal.budget
        spend = summary.totals.spend.sum()
        if self.goal.rules and budget is not None and spend > budget * (1 + 1e-12):
            raise InputError(
                f"The budget must cover the rule, {spend:g} in all, but it is {budget:g}. "
                "Raise the budget, or change the rule so that its decisions cost less."
            )
        unknown = check_labels(summary.unmatched, levels_of(self.model.encoder)) if summary.unmatched else []
        return notes + [no_row_has(label) for label in unknown if summary.rows > 1]

    def describe(self, summary: Summary, allocator: Allocator | None) -> dict[str, Any]:
        """Return the cohort's totals (people, spend, expected outcome and so on), as docs/scoring.md lists them."""
        totals = summary.totals.describe(self.goal, self.model.members.arm_rows)
        if summary.causes:
            totals["unsupported"] = dict(sorted(summary.causes.items(), key=lambda cause: (-cause[1], cause[0])))
        if self.goal.cutoff is not None and not self.goal.rules:
            totals["cutoff"] = self.goal.cutoff
        return totals | ({"budget": self.goal.budget, "cutoff": allocator.price} if allocator else {})

    def _reader(self, checks: StreamingChecks) -> BatchReader:
        """Return a new batch reader with its own copy of the `Spelling`, since reading changes that."""
        return BatchReader(
            self.model, self.request, self.goal, self.suite, checks, self.id_keys, deepcopy(self.spelling)
        )

    def _predicted(
        self, tables: Iterable[pd.DataFrame], checks: StreamingChecks, executor: Executor
    ) -> Iterator[tuple[Batch, Prediction]]:
        """Yield each batch with its prediction. Batches are parsed in this thread, and predicted on the executor."""
        reader = self._reader(checks)
        under_way: deque[Batch] = deque()

        def read(table: pd.DataFrame) -> tuple[Cells, Columns]:
            under_way.append(batch := reader.read(table))
            return batch.cells, batch.columns

        job = partial(predict, self.model, self.goal, self.engine, self.request)
        return ((under_way.popleft(), prediction) for prediction in executor.map(job, map(read, tables)))
