"""Scoring a cohort from file to file, in bounded memory."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

from ccn_tasks.bundle.scorer import Bundle
from ccn_tasks.cohorts import opening
from ccn_tasks.cohorts.part_scores import in_parts, score_parts
from ccn_tasks.cohorts.spreading import on_threads
from ccn_tasks.data.files.reading import Reading, open_table
from ccn_tasks.data.files.writing import table_writer
from ccn_tasks.decision.scores import Request, Submit
from ccn_tasks.errors import SetupError, quote
from ccn_tasks.storage import Location

MOST_THREADS = 4  # one reader cannot feed more


def score_file(
    bundle: Bundle,
    cohort: Location,
    output: Location,
    request: Request | None = None,
    reading: Reading | None = None,
    *,
    submit: Submit | None = None,
    progress: Callable[[int], object] = lambda rows: None,
) -> dict[str, Any]:
    """Write the scores, and return their counts, `totals` and `notes`.

    `submit` runs a batch's job elsewhere, in place of local threads. A folder of Parquet parts may be scored into a
    folder, and then each core takes parts of its own.
    """
    request = request or Request()
    if str(cohort) == str(output) or (
        Path(output).exists() and Path(cohort).exists() and Path(output).samefile(cohort)
    ):
        raise SetupError(f"The scores must not replace the cohort, but both are {quote(output)}.")
    if in_parts(cohort, output):
        with on_threads() as workers:
            return score_parts(bundle, cohort, output, request, reading or Reading(), workers, progress)
    threads = min(os.cpu_count() or 1, MOST_THREADS)
    with (
        open_table(cohort, reading or Reading(), bundle.encoder.names) as table,
        table_writer(output, cohort) as write,
        ThreadPoolExecutor(threads) as pool,
    ):
        names, notes = opening.columns_and_notes(bundle, request, table)
        source = table.batches(names)
        first = next(source)
        scoring = bundle.scoring(request, len(first), table.spelling)
        passes = chain([chain([first], source)], iter(lambda: table.batches(names), None))
        unsupported = 0
        for scores in scoring.stream(lambda: next(passes), submit or pool.submit, ahead=32 if submit else threads):
            write(scores)
            unsupported += int((~scores["supported"]).sum())
            progress(len(scores))
    return opening.counts(scoring, unsupported, notes)
