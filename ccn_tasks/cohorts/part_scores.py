"""Scoring a folder of Parquet parts into another. Each worker reads and writes its own, and sends back only sums."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

import pandas as pd

from ccn_tasks import storage
from ccn_tasks.bundle.scorer import Bundle
from ccn_tasks.cohorts import opening, part_budget, part_output, part_rules
from ccn_tasks.cohorts.part_rules import PartGate, PartTally
from ccn_tasks.cohorts.parts import Cohort
from ccn_tasks.cohorts.spreading import Workers
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.files.reading import Reading
from ccn_tasks.data.files.writing import table_writer
from ccn_tasks.decision.allocation import Allocator
from ccn_tasks.decision.columns import Columns
from ccn_tasks.decision.language import Label
from ccn_tasks.decision.scores import Request, Scoring, _now
from ccn_tasks.decision.totals import Totals
from ccn_tasks.errors import InputError, quote
from ccn_tasks.storage import Location

_ADDED = ("people", "closed", "spend", "sums", "variances")  # the attributes of `Totals` that add up over parts


def in_parts(cohort: Location, output: Location) -> bool:
    """Whether the cohort is a folder, and the output is named as one: with no ending, or with a closing slash."""
    if PurePath(output).suffix and not str(output).endswith("/"):
        return False
    fs, path = storage.filesystem(cohort)
    return bool(fs.isdir(path))


@dataclass
class _Sums:
    """What the coordinator learns of a part."""

    tallies: list[PartTally]
    unmatched: set[Label]
    date_orders: set[tuple[str, bool]] = field(default_factory=set)  # columns, and whether the day comes first
    unsupported: int = 0
    totals: dict[str, Any] = field(default_factory=dict)


class _PartScoring(Scoring):
    """Scores one part, and leaves the budget, the rules and the totals to the whole cohort."""

    def decide(
        self, tables: Iterable[pd.DataFrame], allocator: Allocator | None, write: Callable[[pd.DataFrame], None]
    ) -> _Sums:
        own = self.apart()
        goal = self.goal
        assert own.spelling
        gate = PartGate(self.suite)
        totals = Totals(self.model, goal)
        sums = _Sums(gate.tallies, set(goal.labels))
        for batch, (found, details) in own._measured(tables, _now, 0, self.request):
            batch = batch._replace(clear=gate.check(batch.table, own.spelling))
            write(scores := self._decided(batch, found, details, allocator, totals, sums.unmatched))
            sums.unsupported += int((~scores["supported"]).sum())
        sums.date_orders = set(own.spelling.day_first.items())
        sums.totals = {name: getattr(totals, name) for name in _ADDED}
        return sums

    def apart(self) -> Scoring:
        """For one job, since a worker's threads share this one."""
        return replace(self, spelling=deepcopy(self.spelling), suite=None)


def score_parts(
    bundle: Bundle,
    location: Location,
    output: Location,
    request: Request,
    reading: Reading,
    workers: Workers,
    progress: Callable[[int], object] = lambda rows: None,
) -> dict[str, Any]:
    """As `score_file`, with a part of scores for each part that has rows."""
    request.goal(bundle.arms)  # a slip should not wait for the survey
    with part_output.staging(output, location) as staging:
        cohort = Cohort.survey(location, reading, workers)
        count = len(cohort.parts)
        rows = cohort.rows
        names, notes, first_rows, spelling = workers.one(lambda: _open(bundle, request, cohort))
        scoring = _PartScoring(**vars(bundle.scoring(request, first_rows, spelling)))
        goal = scoring.goal
        allocators = []
        if goal.budget is not None and not goal.rules:
            allocators = part_budget.allocators(
                lambda at: scoring.apart().steps(cohort.batches(at, names)), count, goal.budget, workers, staging
            )

        def score_part(at: int) -> _Sums:
            allocator = deepcopy(allocators[at]) if allocators else None  # a job that is run again starts afresh
            with table_writer(staging.part(at), marks=()) as write:
                sums = scoring.decide(cohort.batches(at, names), allocator, write)
            part_rules.put_aside(sums.tallies, staging, at, rows)
            return sums

        gate = PartGate(scoring.suite)
        totals = Totals(bundle, goal)
        whole = _Sums(gate.tallies, set(goal.labels))
        for part, sums in zip(cohort.parts, workers.each(score_part, count), strict=True):
            _add(whole, totals, sums)
            progress(part.rows)
        _check_dates(whole.date_orders)
        for tally in gate.tallies:
            tally.count_repeats(staging, rows, workers)
        scoring.notes = gate.finish()
        scoring.conclude(totals, whole.unmatched, allocators[0] if allocators else None)
        staging.publish(count, workers, location)
    return opening.counts(scoring, whole.unsupported, notes)


def _open(bundle: Bundle, request: Request, cohort: Cohort) -> tuple[list[str], list[str], int, Spelling]:
    """What the cohort's first batch settles for all the parts, as it would on one machine."""
    table = cohort.whole()
    names, notes = opening.columns_and_notes(bundle, request, table)
    first = next(table.batches(names))
    bundle.encoder.cells(first, table.spelling)
    Columns(first, table.spelling).load(request.goal(bundle.arms).inputs)
    return names, notes, len(first), table.spelling


def _add(whole: _Sums, totals: Totals, part: _Sums) -> None:
    for tally, later in zip(whole.tallies, part.tallies, strict=True):
        tally.absorb(later)
    whole.unmatched &= part.unmatched
    whole.date_orders |= part.date_orders
    whole.unsupported += part.unsupported
    for name, added in part.totals.items():
        so_far = getattr(totals, name)
        is_by_kind = isinstance(added, dict)
        setattr(totals, name, {kind: so_far[kind] + added[kind] for kind in added} if is_by_kind else so_far + added)


def _check_dates(orders: set[tuple[str, bool]]) -> None:
    """A column that is empty in the first batch is settled by each part for itself."""
    for column, day_first in sorted(orders):
        if (column, not day_first) in orders:
            raise InputError(f"Column {quote(column)} has the day first in some parts, and the month first in others.")
