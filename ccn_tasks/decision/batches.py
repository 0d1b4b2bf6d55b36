"""The first step of scoring: parsing and checking a cohort's batches."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.names import Header
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.study import splits
from ccn_tasks.data.study.counts import read_counts
from ccn_tasks.data.study.encodings.encoding import Category
from ccn_tasks.data.validation.rules import Suite
from ccn_tasks.data.validation.streaming import StreamingChecks
from ccn_tasks.decision.choice import Given
from ccn_tasks.decision.expressions.columns import Columns, levels_of
from ccn_tasks.decision.goal import Goal
from ccn_tasks.decision.request import Request
from ccn_tasks.errors import quote
from ccn_tasks.outcome.predictor import Cells, Predictor

IdKeys = Callable[[pd.Series, Callable[[], np.ndarray]], np.ndarray]  # hashes ids, as `splits.cohort_keys` does


class Batch(NamedTuple):
    """One batch of a cohort's rows, parsed and checked, ready for the model."""

    index: pd.Index
    ids: pd.Series | None
    cells: Cells  # the covariates
    columns: Columns  # what expressions read
    unflagged: np.ndarray  # whether each row escaped the flags of a suite that the user edited
    given: Given


def id_column(model: Predictor, request: Request, header: Header) -> str | None:
    """Return the name of the cohort's id column (the request's, or else the one from training), or None if none."""
    if request.id is not None:
        return header.find(request.id, "the id") if request.id else None
    return model.id and header.get(model.id)


def panel_columns(model: Predictor, goal: Goal, header: Header) -> tuple[str | None, str | None]:
    """Return the cohort's unit and treatment columns, each None unless it has one and a roll-out has a budget."""
    if not model.encoder.period or goal.budget is None:
        return None, None
    roles = model.study["roles"]
    return header.get(roles["id"] or roles["cluster"]), header.get(roles["treatment"])


def count_column(model: Predictor, header: Header) -> str | None:
    """Return the name of the cohort's column of people per row, or None unless both training and cohort have it."""
    name = model.study["roles"].get("count")
    return header.get(name) if name else None


@dataclass
class BatchReader:
    """Parses the batches of one part of a cohort, in order, since earlier rows fix the number and date formats."""

    model: Predictor
    request: Request
    goal: Goal
    suite: Suite | None
    checks: StreamingChecks  # of the suite's rules
    id_keys: IdKeys
    spelling: Spelling | None  # if None, the first batch settles it

    def read(self, table: pd.DataFrame) -> Batch:
        """Parse and check the next batch, and return it. Raise InputError for a bad cell."""
        self.spelling = spelling = self.spelling or self._spelling(table)
        encoder = self.model.encoder
        cells = encoder.cells(table, spelling)
        columns = Columns(table, spelling, levels_of(encoder) if self.goal.inputs else None)
        columns.load(self.goal.inputs)
        unflagged = self.checks.enforce(table, spelling)
        ids = table[name] if (name := id_column(self.model, self.request, columns.header)) else None
        if ids is not None and ids.dtype == "str" and (is_empty := ids.array == "").any():
            ids = ids.mask(is_empty)
        self._check_waiting(table, columns.header)
        given = Given(
            prescribed=next((rule.arms(columns) for rule in self.goal.rules.values()), None),
            draws=self._draws(table.index, ids, cells),
            people=self._people(table, columns.header, spelling),
        )
        return Batch(table.index, ids, cells, columns, unflagged, given)

    def _check_waiting(self, table: pd.DataFrame, header: Header) -> None:
        """Refuse to spend a roll-out's budget on a unit twice, or on one that has started already."""
        unit, treatment = panel_columns(self.model, self.goal, header)
        advice = " Keep the latest row of each unit that is still waiting."
        if unit and (is_repeat := (table[unit].duplicated() & table[unit].notna()).to_numpy()).any():
            values.refuse(table[unit], is_repeat, "hold each unit once, for a roll-out's budget", advice)
        if treatment:
            arm = self.model.arms.codes(table[treatment])
            has_started = (arm >= 0) & (arm != self.model.arms.reference)
            if has_started.any():
                values.refuse(table[treatment], has_started, "show that no unit has started, for a budget", advice)

    def _people(self, table: pd.DataFrame, header: Header, spelling: Spelling) -> np.ndarray | None:
        """Return the number of people that each row stands for, or None if each row is one person."""
        if name := count_column(self.model, header):
            return read_counts(table[name], spelling)
        if self.goal.budget is not None and (name := self.model.study["roles"].get("count")):
            self.checks.notes.add(
                f"The cohort lacks the column {quote(name)}, which gave the number of people in each row in training. "
                "So the budget counts each row as one person."
            )
        return None

    def _draws(self, index: pd.Index, ids: pd.Series | None, cells: Cells) -> np.ndarray | None:
        """Return each row's exploration draw (see `Given`), from the seed and that row alone. None if not exploring."""
        if not self.request.explore:
            return None
        by_position = partial(splits.position_keys, index, cells)
        keys = by_position() if ids is None else self.id_keys(ids, by_position)
        # Salted apart from the splits, so that exploring says nothing about which rows are held out.
        return splits.uniform(keys, 2 * splits.PERMANENT + self.request.seed) / self.request.explore

    def _spelling(self, table: pd.DataFrame) -> Spelling:
        """Detect the table's number format. Skip that if the numbers are typed, as it is a third of one row's time."""
        header = Header(table.columns.tolist())
        numbers = [column.name for column in self.model.encoder.columns if not isinstance(column, Category)]
        numbers += [name for name in (*self.goal.inputs, count_column(self.model, header)) if isinstance(name, str)]
        compared = [header.get(each.column) for each in self.goal.inputs if not isinstance(each, str)]
        kinds = dict(zip(table.columns.tolist(), (dtype.kind for dtype in table.dtypes), strict=True))
        is_typed = all(kinds.get(name, "O") in "biufM" for name in numbers)
        reads_more = not self.goal.compilable or bool(self.suite)
        if is_typed and not reads_more and not any(values.holds_na(table[name]) for name in compared if name):
            return Spelling()
        return Spelling.of(table)
