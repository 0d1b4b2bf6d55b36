"""Scoring a stored cohort in bounded memory. Each part is scored by itself, and the parts' summaries are merged."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from copy import copy, deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ccn_tasks import storage
from ccn_tasks.bundle.scorer import Bundle
from ccn_tasks.cohorts import budget, uniqueness
from ccn_tasks.cohorts.parts import Cohort, Opened, in_parts, open_file, open_folder
from ccn_tasks.cohorts.staging import open_staging
from ccn_tasks.cohorts.workers import Workers
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.files.reading import Reading
from ccn_tasks.data.files.writing import table_writer
from ccn_tasks.decision import identity
from ccn_tasks.decision.expressions.columns import Columns, levels_of
from ccn_tasks.decision.jobs import ONE_BY_ONE, BatchRunner, Submit
from ccn_tasks.decision.request import Request
from ccn_tasks.decision.scores import Scoring, Write
from ccn_tasks.decision.summary import Summary
from ccn_tasks.errors import InputError, SetupError, quote
from ccn_tasks.storage import Location

MOST_THREADS = 4  # one reader cannot feed more
CLUSTER_BATCHES = 32  # under way at once


class _Plan(NamedTuple):
    """What the header and the first batch settle for every part."""

    names: list[str]  # the columns to read
    notes: list[str]
    first_rows: int
    spelling: Spelling


def score_file(
    bundle: Bundle,
    cohort: Location,
    output: Location,
    request: Request | None = None,
    reading: Reading | None = None,
    *,
    submit: Submit | None = None,
    workers: Workers | None = None,
    progress: Callable[[int], object] = lambda rows: None,
) -> dict[str, Any]:
    """Write a cohort's scores, whole or not at all, and return their counts, `totals` and `notes`.

    A file is one part, whose batches run side by side through `submit`. A folder of Parquet parts may be scored into a
    folder, and then the parts run side by side on `workers`. Both default to this machine's threads. `progress` is
    told of rows as they are finished.
    """
    request = request or Request()
    reading = reading or Reading()
    _refuse_to_replace(cohort, output)
    if in_parts(cohort, output):
        bundle.scoring(request, 0)  # a slip should not wait for the survey
        with open_staging(output, cohort) as staging, open_folder(cohort, reading, staging, workers) as opened:
            counts = _score_parts(bundle, request, opened, staging.scores_writer, ONE_BY_ONE, progress)
            staging.publish(len(opened.cohort), opened.workers, cohort)
        return counts
    threads = min(os.cpu_count() or 1, MOST_THREADS)
    with (
        open_file(cohort, reading, bundle.encoder.names) as opened,
        table_writer(output, cohort) as write,
        ThreadPoolExecutor(threads) as pool,
    ):

        def write_and_tell(scores: pd.DataFrame) -> None:
            write(scores)
            progress(len(scores))

        runner = BatchRunner(submit, CLUSTER_BATCHES) if submit else BatchRunner(pool.submit, threads)
        return _score_parts(bundle, request, opened, lambda at: nullcontext(write_and_tell), runner)


def _score_parts(
    bundle: Bundle,
    request: Request,
    opened: Opened,
    writer: Callable[[int], AbstractContextManager[Write]],
    runner: BatchRunner,
    after_part: Callable[[int], object] = lambda rows: None,
) -> dict[str, Any]:
    cohort, workers, spill = opened
    plan = workers.one(lambda: _plan(bundle, request, cohort))
    scoring = bundle.scoring(request, plan.first_rows)

    def for_one_job() -> Scoring:
        """Reading adds to a spelling, and a worker's threads would share it."""
        return replace(scoring, spelling=deepcopy(plan.spelling))

    allocators = []
    if scoring.budget_to_allocate is not None:
        allocators = budget.allocators(
            opened, lambda at: for_one_job().steps(cohort.batches(at, plan.names), runner), scoring.budget_to_allocate
        )

    def score_part(at: int) -> Summary:
        allocator = copy(allocators[at]) if allocators else None  # a job that is run again starts afresh
        with writer(at) as write:
            part = for_one_job().score_batches(cohort.batches(at, plan.names), write, allocator, runner)
        uniqueness.spill_hashes(part.checks, cohort, spill, at)
        return part

    summary = scoring.empty_summary()
    for part in workers.each(score_part, len(cohort)):
        summary.merge(part)
        after_part(part.totals.rows)
    uniqueness.count_spilled(summary.checks, opened)
    notes = scoring.check(summary)
    totals = scoring.describe(summary, allocators[0] if allocators else None)
    return {
        "rows": summary.totals.rows,
        "unsupported": summary.unsupported,
        "decisions": totals["people"],
        "totals": totals,
        "notes": notes + plan.notes,
    }


def _plan(bundle: Bundle, request: Request, cohort: Cohort) -> _Plan:
    table = cohort.whole()
    scoring = bundle.scoring(request, 0)
    names = scoring.needs(table.header)
    table.take_as_id(scoring.id_column(table.header))
    notes = []
    if (unknown := identity.unknown_columns(scoring, table.header)) is not None:
        if unknown and (slip := identity.renamed_id(str(bundle.id), next(table.batches(unknown)))):
            raise InputError(slip)
        notes.append(f"The cohort has no column {quote(bundle.id)}, so the scores have no id, only its order.")
    first, spelling = cohort.first_batch(names)
    if len(cohort) > 1:  # later parts must spell dates and gaps as these rows do
        bundle.encoder.cells(first, spelling)
        Columns(first, spelling, levels_of(bundle.encoder)).load(scoring.goal.inputs)
    return _Plan(names, notes, len(first), spelling)


def _refuse_to_replace(cohort: Location, output: Location) -> None:
    if storage.is_database(output):  # whose writer replaces only scores
        return
    is_same_file = Path(output).exists() and Path(cohort).exists() and Path(output).samefile(cohort)
    if is_same_file or str(cohort) == str(output):
        raise SetupError(f"The scores must not replace the cohort, but both are {quote(output)}.")
