"""Checking a cohort against a bundle: its suite, and how far it has drifted from the training rows."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ccn_tasks.bundle.scorer import Bundle
from ccn_tasks.data.reading import Reading, open_table
from ccn_tasks.data.validation import Finding, validate
from ccn_tasks.errors import InputError
from ccn_tasks.storage import Location

DRIFTED = 0.25  # the usual line for a population stability index


def check_cohort(
    bundle: Bundle, cohort: Location, reading: Reading, report: Path | None = None, *, docs: bool = False
) -> dict[str, Any]:
    """Counts of flags by column and rule, and each covariate's drift. Neither holds a value from any row."""
    flags: list[Finding] = []
    counts = {column.name: np.zeros(len(column.shares)) for column in bundle.encoder.columns}
    with open_table(cohort, reading, bundle.encoder.names) as table:
        for at, batch in enumerate(table.batches()):
            check = partial(validate, batch, bundle.suite, table.spelling, report, earlier=flags, source=cohort)
            try:
                flags = check(docs=docs and not at)
            except InputError:
                if docs and at:  # Data Docs are too slow to build for every batch, but must show the one that fails
                    check(docs=True)
                raise
            cells = bundle.encoder.cells(batch, table.spelling)
            for column in bundle.encoder.columns:
                counts[column.name] += np.bincount(column.bins(cells[column.name]), minlength=len(column.shares))
    trained, drift = sum(bundle.study["rows"].values()), []
    for column in bundle.encoder.columns:
        index = _stability_index(np.array(column.shares) * trained, counts[column.name])
        drift.append({"column": column.name, "psi": round(index, 4), "drifted": index > DRIFTED})
    return {
        "flags": [{"column": flag.column, "rule": flag.rule, "count": flag.failures} for flag in flags],
        "drift": sorted(drift, key=lambda row: -row["psi"]),
    }


def _stability_index(before: np.ndarray, now: np.ndarray) -> float:
    """The population stability index, less what sampling alone would give."""
    used = before + now > 0.5
    p, q = ((counts[used] + 0.5) / (counts[used] + 0.5).sum() for counts in (before, now))
    return max(float((q - p) @ np.log(q / p) - (used.sum() - 1) * (1 / before.sum() + 1 / now.sum())), 0.0)
