"""Scoring a cohort from file to file, in bounded memory."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ccn_tasks.bundle.scorer import Bundle
from ccn_tasks.data.reading import Reading, open_table
from ccn_tasks.data.writing import table_writer
from ccn_tasks.decision.scores import Request, Submit
from ccn_tasks.errors import InputError, quote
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
    """Write the scores, and return counts of them. `submit` runs a batch's job elsewhere, in place of local threads."""
    request = request or Request()
    if str(cohort) == str(output) or (
        Path(output).exists() and Path(cohort).exists() and Path(output).samefile(cohort)
    ):
        raise InputError(f"The scores must not replace the cohort, but both are {quote(output)}.")
    threads = min(os.cpu_count() or 1, MOST_THREADS)
    with (
        open_table(cohort, reading or Reading(), bundle.encoder.names) as table,
        table_writer(output) as write,
        ThreadPoolExecutor(threads) as pool,
    ):
        names = bundle.scoring(request, 0).needs(table.header)
        source = table.batches(names)
        first = next(source)
        scoring = bundle.scoring(request, len(first), table.spelling)
        passes = chain([chain([first], source)], iter(lambda: table.batches(names), None))
        counts, rows, unsupported = np.zeros(len(bundle.arms), int), 0, 0
        for scores in scoring.stream(lambda: next(passes), submit or pool.submit, ahead=32 if submit else threads):
            write(scores)
            counts += [np.count_nonzero(scores["decision"].array == arm) for arm in bundle.arms.values]
            rows, unsupported = rows + len(scores), unsupported + int((~scores["supported"]).sum())
            progress(len(scores))
    return {
        "rows": rows,
        "unsupported": unsupported,
        "decisions": dict(zip(bundle.arms.names, counts.tolist(), strict=True)),
    }
