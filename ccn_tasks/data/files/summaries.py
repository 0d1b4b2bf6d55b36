"""Rows of totals, averages and notes, which would pass for people.

A word alone proves nothing: "All" may be a category, "Sum" a surname and "Total" a firm. The row must bear it out.
"""

import re
from itertools import islice

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.errors import InputError, cell

_WORDS = r"(grand |sub[ -]?)?totals?|sum|average|avg|mean|median|all|overall"
_NOTE = r"(sources?|notes?) ?:.*"
_HEADING = re.compile(rf"({_WORDS})\.?:? *(\(.*\))?:?|total .*|.* total|{_NOTE}", re.IGNORECASE)
_WORDS_WITHIN = r"^ *(?:sum|av|me|all|overall|source|note)|total"  # a first sieve, which is quick
LEADING = 2  # columns that are searched in every row. The others are searched only at a batch's ends
LAST_ROWS = 4
MOST_MARKED = 500  # rows of a column, at each end of a batch
MOST_COLUMNS = 40  # that are asked to bear a word out
ENOUGH = 9  # other rows, below which a likeness may well be chance


def check_summaries(batch: pd.DataFrame, before: pd.DataFrame | None, spelling: values.Spelling) -> None:
    """`before` is the previous batch, against which a very short one is judged."""
    if not (found := _headings(batch)):
        return
    table = batch if before is None or len(batch) > ENOUGH else pd.concat([before, batch])
    start = len(table) - len(batch)
    marked = np.zeros(len(table), bool)
    marked[[start + row for rows in found.values() for row in rows]] = True
    for (column, text), rows in found.items():
        alike = np.flatnonzero(values.as_text(table.iloc[:, column]) == text)
        is_note = re.match(_NOTE, text.strip(), re.IGNORECASE)
        if (np.diff(alike) == 1).any() and not is_note:
            continue
        shape = _Shape(table, column, marked, spelling)
        if all(shape.is_summary(row, text) for row in alike[:3]):
            raise InputError(
                f"Every row must be one person, but row {batch.index[rows[0]]} is "
                f"{'a note' if is_note else 'a row of totals'}: it holds {cell(text)}. Remove it."
            )


def _headings(batch: pd.DataFrame) -> dict[tuple[int, str], list[int]]:
    """The positions of the rows that hold each such word, by its column's position and its text."""
    found: dict[tuple[int, str], list[int]] = {}
    ends = sorted({*range(len(batch))[:1], *range(len(batch))[-LAST_ROWS:]})
    for at, (_, column) in enumerate(islice(batch.items(), MOST_COLUMNS)):
        rows = ends
        if at < LEADING and values.is_text(column):
            rows = np.flatnonzero(values.as_text(column).str.contains(_WORDS_WITHIN, case=False)).tolist()
        for row in sorted({*rows[:MOST_MARKED], *rows[-MOST_MARKED:]}):
            if isinstance(text := column.array[row], str) and _HEADING.fullmatch(text.strip()):
                found.setdefault((at, text), []).append(row)
    return dict(list(found.items())[:ENOUGH])


class _Shape:
    """What the people of a table look like, in the column that holds the word and in the others."""

    def __init__(self, table: pd.DataFrame, column: int, marked: np.ndarray, spelling: values.Spelling) -> None:
        others = [each for at, (_, each) in enumerate(table.iloc[:, :MOST_COLUMNS].items()) if at != column]
        spelling = values.Spelling(spelling.decimal or ".")
        self.marked = np.flatnonzero(marked)
        self.empty = np.array([values.is_missing(each) for each in others], bool).reshape(-1, len(table))
        self.numbers = [values.try_numbers(each, spelling)[0] for each in others]
        self.people = ~marked & ~(self.empty.all(0) & bool(others))
        self.labels = values.as_text(table.iloc[:, column])[self.people]

    def is_summary(self, row: int, text: str) -> bool:
        if text.strip().lower() == "grand total":
            return True
        return self.people.sum() > 1 and (self._stands_among_ids(text) or self._is_bare(row) or self._adds_up(row))

    def _stands_among_ids(self, text: str) -> bool:
        if not re.fullmatch(rf"({_WORDS})\W*(\(.*\))?:?", text.strip(), re.IGNORECASE):
            return False
        enough = len(self.labels) >= ENOUGH or "total" in text.lower()
        return enough and self.labels.nunique() > 0.9 * len(self.labels) and self.labels.str.contains(r"\d").all()

    def _is_bare(self, row: int) -> bool:
        """Whether it leaves empty half of the columns that everybody fills."""
        usual = self.empty[~self.empty[:, self.people].any(1), row]
        return bool(usual.sum() >= max(2, len(usual) / 2))

    def _adds_up(self, row: int) -> bool:
        """Whether half of its numbers are sums or means: of everyone, or of the rows up to the next such row."""
        positions = np.arange(len(self.people))
        above = (positions < row) & (positions > self.marked[self.marked < row].max(initial=-1))
        below = (positions > row) & (positions < self.marked[self.marked > row].min(initial=len(positions)))
        verdicts = [
            any(
                _sums_up(column[row], column[self.people & rows & np.isfinite(column)]) for rows in (True, above, below)
            )
            for column in self.numbers
            if np.isfinite(column[row]) and np.isfinite(column[self.people]).sum() > 1
        ]
        return any(verdicts) and 2 * sum(verdicts) >= len(verdicts)


def _sums_up(value: float, parts: np.ndarray) -> bool:
    if np.count_nonzero(parts) < 2:
        return False
    if np.isclose(value, parts.sum(), rtol=1e-4):
        return True
    # A total over several batches exceeds the sum of this one.
    is_beyond = len(parts) > 100 and parts.min() >= 0 and value > parts.sum()
    return is_beyond or (len(parts) >= ENOUGH and abs(value - parts.mean()) < 0.01 * parts.std())
