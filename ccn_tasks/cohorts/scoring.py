"""Scoring a stored cohort in bounded memory. Each part is scored by itself, and the parts' summaries are merged."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ccn_tasks import storage
from ccn_tasks.bundle.scorer import Bundle
from ccn_tasks.cohorts import budget, uniqueness
from ccn_tasks.cohorts.parts import Cohort, Opened, in_parts, open_file, open_folder
from ccn_tasks.cohorts.staging import open_staging
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.files.reading import Reading
from ccn_tasks.data.files.writing import table_writer
from ccn_tasks.decision import identity
from ccn_tasks.decision.allocation import Steps
from ccn_tasks.decision.executor import HERE, Executor, on_threads
from ccn_tasks.decision.expressions.columns import Columns, levels_of
from ccn_tasks.decision.request import Request
from ccn_tasks.decision.scores import Write
from ccn_tasks.decision.summary import Summary
from ccn_tasks.errors import InputError, SetupError, quote
from ccn_tasks.storage import Location

MOST_THREADS = 4  # a single reader cannot keep more threads busy
CLUSTER_BATCHES = 32  # batches in progress at once, when the caller gives an executor


class _Plan(NamedTuple):
    """The columns, notes and spelling that are decided once, from the header and first batch, for all the parts."""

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
    executor: Executor | None = None,
    progress: Callable[[int], object] = lambda rows: None,
) -> dict[str, Any]:
    """Score a stored cohort into `output`, atomically. Return the row and decision counts, `totals` and `notes`.

    For a file, the `executor` runs the model on its batches. A folder of Parquet parts may be scored into a folder, and
    then the executor runs whole parts. The default is local threads. `progress` is called with the number of rows in
    each batch or part that is finished.
    """
    request = request or Request()
    reading = reading or Reading()
    _refuse_to_replace(cohort, output)
    if in_parts(cohort, output):
        bundle.scoring(request, 0)  # report a typing error before every part has been scanned
        with open_staging(output, cohort) as staging, open_folder(cohort, reading, staging, executor) as opened:
            counts = _score_parts(bundle, request, opened, staging.scores_writer, HERE, progress)
            staging.publish(len(opened.cohort), opened.executor, cohort)
        return counts
    with ExitStack() as stack:
        opened = stack.enter_context(open_file(cohort, reading, bundle.encoder.names))
        write = stack.enter_context(table_writer(output, cohort))
        ahead = CLUSTER_BATCHES if executor else min(os.cpu_count() or 1, MOST_THREADS)
        executor = replace(executor or stack.enter_context(on_threads()), ahead=ahead)

        def write_and_tell(scores: pd.DataFrame) -> None:
            write(scores)
            progress(len(scores))

        return _score_parts(bundle, request, opened, lambda at: nullcontext(write_and_tell), executor)


def _score_parts(
    bundle: Bundle,
    request: Request,
    opened: Opened,
    writer: Callable[[int], AbstractContextManager[Write]],
    for_batches: Executor,
    after_part: Callable[[int], object] = lambda rows: None,
) -> dict[str, Any]:
    cohort, executor, spill = opened
    plan = executor.run(lambda: _plan(bundle, request, cohort))
    scoring = replace(bundle.scoring(request, plan.first_rows), spelling=plan.spelling)

    def steps(at: int) -> Iterator[Steps]:
        return scoring.steps(cohort.batches(at, plan.names), for_batches)

    to_allocate = scoring.budget_to_allocate
    allocators = [] if to_allocate is None else budget.allocators(opened, steps, to_allocate)

    def score_part(at: int) -> Summary:
        allocator = allocators[at] if allocators else None
        with writer(at) as write:
            part = scoring.score_batches(cohort.batches(at, plan.names), write, allocator, for_batches)
        uniqueness.spill_hashes(part.checks, cohort, spill, at)
        return part

    summary = scoring.empty_summary()
    for part in executor.map(score_part, range(len(cohort))):
        summary.merge(part)
        after_part(part.rows)
    uniqueness.count_spilled(summary.checks, opened)
    notes = scoring.check(summary)
    totals = scoring.describe(summary, allocators[0] if allocators else None)
    return {
        "rows": summary.rows,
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
    table.take_as_categories(scoring.plain_categories(table.header))
    notes = []
    if (unknown := identity.unknown_columns(scoring, table.header)) is not None:
        if unknown and (slip := identity.renamed_id(str(bundle.id), next(table.batches(unknown)))):
            raise InputError(slip)
        notes.append(f"The cohort has no column {quote(bundle.id)}, so the scores have no id. They keep its row order.")
    first, spelling = cohort.first_batch(names)
    if len(cohort) > 1:  # later parts must spell dates and gaps as these rows do
        bundle.encoder.cells(first, spelling)
        Columns(first, spelling, levels_of(bundle.encoder)).load(scoring.goal.inputs)
    return _Plan(names, notes, len(first), spelling)


def _refuse_to_replace(cohort: Location, output: Location) -> None:
    if storage.is_database(output):  # the database writer has its own check: it replaces only scores
        return
    is_same_file = Path(output).exists() and Path(cohort).exists() and Path(output).samefile(cohort)
    if is_same_file or str(cohort) == str(output):
        raise SetupError(f"The scores must not replace the cohort, but both are {quote(output)}.")
