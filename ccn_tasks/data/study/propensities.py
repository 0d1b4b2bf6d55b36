"""Assignment probabilities that the user knows."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.names import Header
from ccn_tasks.data.study.arms import Arms
from ccn_tasks.errors import InputError, listing


def known_propensities(
    table: pd.DataFrame, given: Sequence[str], arms: Arms, arm: np.ndarray, spelling: values.Spelling
) -> tuple[np.ndarray | None, list[str]]:
    """Each arm's probability for each row (NaN where unknown), and the columns that they came from.

    `given` is one column, or `ARM:COLUMN` for every arm, or for all but one.
    """
    if not given:
        return None, []
    header, rows = Header(table.columns), np.arange(len(arm))

    def read(name: str) -> np.ndarray:
        column = table[header.find(name, "a propensity")]
        chance = values.numbers(column, spelling)
        if (bad := ~((chance >= 0) & (chance <= 1))).any():
            values.refuse(column, bad, "hold a probability from 0 to 1")
        return chance

    known = np.full((len(arm), len(arms)), np.nan)
    if len(given) == 1 and (":" not in given[0] or header.get(given[0])):
        names, chance = [given[0]], read(given[0])
        known[rows, arm] = chance
        if len(arms) == 2:
            known[rows, 1 - arm] = 1 - chance
            # With two arms the column may as well be one arm's probability. Only the true reading fits the counts.
            readings = [np.column_stack(pair) for pair in ((1 - chance, chance), (chance, 1 - chance))]
            readings = [
                *(readings[::-1] if arms.reference == 1 else readings)[: 2 - (arms.reference is not None)],
                known,
            ]
            misfit = [_misfit(reading, arm) for reading in readings]
            known = readings[0] if misfit[0] < min(misfit) + 3 else readings[int(np.argmin(misfit))]
    else:
        pairs = [entry.rpartition(":")[::2] for entry in given]
        names = [name for _, name in pairs]
        for which, name in pairs:
            known[:, arms.index(which)] = read(name)
        if (absent := np.isnan(known[0])).sum() == 1:
            known[:, absent] = np.maximum(1 - np.nansum(known, 1, keepdims=True), 0)
        if not (np.abs(known.sum(1) - 1) < 0.02).all():
            raise InputError(f"The propensities {listing(names)} must cover the arms and sum to 1 in every row.")
    return known, [header.find(name, "a propensity") for name in names]


def _misfit(known: np.ndarray, arm: np.ndarray) -> float:
    """The largest gap, in standard errors, between an arm's count and its expected count in a band of chances."""
    chance = known[:, 1]
    bands = np.minimum((chance * 4).astype(int), 3)
    gap, variance = np.bincount(bands, arm - chance), np.bincount(bands, chance * (1 - chance))
    return float(np.max(np.abs(gap) / np.sqrt(variance + 1)))
