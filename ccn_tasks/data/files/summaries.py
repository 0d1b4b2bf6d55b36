"""Detecting rows of totals, averages and notes, which would otherwise be read as people.

A word alone is not enough: "All" may be a category, "Sum" a surname and "Total" a firm. The row's other cells, or the
rest of the column, must confirm it.
"""

import re
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute

from ccn_tasks.data.cells import values
from ccn_tasks.errors import InputError, cell

_TOTAL = r"((grand |sub[ -]?)?totals?|sum|average|avg|mean|median|all|overall)\.?:? *(\(.*\))?:?"
_NOTE = r"(sources?|notes?) ?:.*"
_HEADING = rf"^\s*({_TOTAL}|total .*|.* total|{_NOTE})\s*$"
LEADING = 2  # leading columns that are searched for a heading such as "Total"
MOST_COLUMNS = 40  # columns that are examined to confirm a heading
MOST_HEADINGS = 9  # distinct headings that are examined in each column of a batch
ENOUGH = 9  # with fewer other rows than this, a match may well be chance


def check_summaries(batch: pd.DataFrame, before: pd.DataFrame | None, spelling: values.Spelling) -> None:
    """Raise InputError if a row is a total, an average or a note. A very short batch is joined to the one `before`."""
    table = batch if before is None or len(batch) > ENOUGH else pd.concat([before, batch])
    for at, (_, column) in enumerate(islice(table.items(), LEADING)):
        if not values.is_text(column):
            continue
        text = values.as_text(column)
        # pandas would hand this pattern to Python's engine, which takes as long as reading the file.
        matches = compute.match_substring_regex(pa.array(text), _HEADING, ignore_case=True)
        marked = np.asarray(matches.fill_null(False))
        for heading, rows in _headings(text, marked):
            others = table.iloc[:, [other for other in range(min(table.shape[1], MOST_COLUMNS)) if other != at]]
            if _stands_among_ids(heading, text[~marked]) or _are_summaries(rows[:3], others, marked, spelling):
                what = "a note" if _is(heading, _NOTE) else "a row of totals"
                raise InputError(
                    f"Every row must be one person, but row {table.index[rows[0]]} is {what}: it holds "
                    f"{cell(heading)}. Remove it."
                )


def _is(text: str, pattern: str) -> bool:
    return re.fullmatch(pattern, text.strip(), re.IGNORECASE) is not None


def _headings(text: pd.Series, marked: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each marked text, such as "Total", and its positions. Skip text in adjacent rows, as it is a category."""
    for heading in text[marked].unique()[:MOST_HEADINGS]:
        rows = np.flatnonzero(text == heading)
        if not (np.diff(rows) == 1).any():
            yield heading, rows


def _stands_among_ids(heading: str, others: pd.Series) -> bool:
    if not _is(heading, _TOTAL) or len(others) < (2 if "total" in heading.lower() else ENOUGH):
        return False
    return others.nunique() > 0.9 * len(others) and bool(others.str.contains(r"\d").all())


def _are_summaries(rows: np.ndarray, table: pd.DataFrame, marked: np.ndarray, spelling: values.Spelling) -> bool:
    """Return whether each of `rows` looks like a summary: half empty, or holding sums or means of the other rows."""
    spelling = values.Spelling(spelling.decimal or ".")
    columns = [column for _, column in table.items()]
    empty = np.array([values.is_missing(column) for column in columns], bool).reshape(-1, len(table))
    people = ~marked & ~empty.all(0)
    always_filled = empty[~empty[:, people].any(1)]
    numbers = [values.try_numbers(column, spelling)[0] for column in columns]

    def is_summary(row: int) -> bool:
        is_bare = always_filled[:, row].sum() >= max(2, len(always_filled) / 2)
        return is_bare or _adds_up(row, numbers, people)

    return people.sum() > 1 and all(map(is_summary, rows))


def _adds_up(row: int, numbers: list[np.ndarray], people: np.ndarray) -> bool:
    """Return whether at least half of a row's numbers are sums or means, of all `people` or of the block above it."""
    block = people.copy()
    block[row:] = False
    block[: np.flatnonzero(~people[:row]).max(initial=0)] = False
    verdicts = [
        any(_is_sum_or_mean(column[row], column[rows & np.isfinite(column)]) for rows in (people, block))
        for column in numbers
        if np.isfinite(column[row]) and np.isfinite(column[people]).sum() > 1
    ]
    return any(verdicts) and 2 * sum(verdicts) >= len(verdicts)


def _is_sum_or_mean(value: float, parts: np.ndarray) -> bool:
    if np.count_nonzero(parts) < 2:
        return False
    is_sum = np.isclose(value, parts.sum(), rtol=1e-4)
    is_sum_of_more_batches = len(parts) > 100 and parts.min() >= 0 and value > parts.sum()
    is_mean = len(parts) >= ENOUGH and abs(value - parts.mean()) < 0.01 * parts.std()
    return bool(is_sum or is_sum_of_more_batches or is_mean)
