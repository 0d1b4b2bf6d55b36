"""Finding the table inside a text file or a worksheet."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from ccn_tasks.data.cells.names import key

HEAD = 60  # rows in which to look for the header


def find_header(rows: Sequence[Sequence[str]], wanted: Collection[str]) -> tuple[tuple[int, int, int], int]:
    """Find the header among a file's first rows. Return a score of how table-like they are, and the header's position.

    A higher score is better. The header is the row that holds most of the `wanted` names. Failing that, it is the first
    row that is nearly as full as the fullest, which skips titles and notes.
    """
    keys = {key(name) for name in wanted}
    filled = [sum(bool(value.strip()) for value in row) for row in rows]
    if not any(filled):
        return (0, 0, 0), 0
    width, even = Counter(len(row) for row, count in zip(rows, filled, strict=True) if count).most_common(1)[0]
    hits = 0
    at = next(at for at, count in enumerate(filled) if count > 0.6 * max(filled))
    for position, row in enumerate(rows if keys else ()):
        if (named := len(keys & {key(value) for value in row})) > hits:
            hits = named
            at = position
        if hits == len(keys):
            break
    return (hits, even * (width > 1), width), at


def drop_blank_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Return the table without the rows in which every cell is empty or white space."""
    blank = np.ones(len(table), bool)
    for _, column in table.items():
        blank &= (column.isna() | (column.astype("str").str.strip() == "")).to_numpy(bool)
        if not blank.any():
            return table
    return table[~blank]
