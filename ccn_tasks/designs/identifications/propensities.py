"""Assignment probabilities that the user knows."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.names import Header, key
from ccn_tasks.data.study.arms import Arms
from ccn_tasks.errors import InputError, listing, quote

ASSIGNED = "assigned"  # in place of an arm: the one that each row got
CLEARLY_WORSE = 3.0  # standard errors of extra misfit that rule out one interpretation of a propensity column
ALIKE = 0.02  # interpretations whose probabilities differ by less than this on average count as the same


def known_propensities(
    table: pd.DataFrame, given: Sequence[str], arms: Arms, arm: np.ndarray, spelling: values.Spelling
) -> tuple[np.ndarray | None, list[str]]:
    """Return the user's propensities as (rows, arms), with NaN where unknown, and the names of their columns.

    `given` is `assigned:COLUMN` (the chance of the arm that each row got), or `ARM:COLUMN` for every arm or all but
    one. A bare column is read as the first, unless there are two arms and their counts show it to be the treated arm's.
    With nothing given, the result is (None, []). A number may stand for any column.
    For a dose, the result has one column: the density of the dose that each row got.
    """
    if not given:
        return None, []
    header = Header(table.columns)
    is_single = len(given) == 1 and (":" not in given[0] or header.get(given[0]))
    pairs = [("", given[0])] if is_single else [entry.rpartition(":")[::2] for entry in given]
    found = [_column(table, name) for _, name in pairs]
    names = [str(column.name) for column in found]
    if arms.doses:
        return _density(found, pairs[0][0], spelling)[:, None], names
    columns = [_probabilities(column, spelling) for column in found]
    if is_single:
        return _from_one_column(columns[0], names[0], arms, arm), names
    if len(pairs) == 1 and key(pairs[0][0]) == ASSIGNED and arms.get(ASSIGNED) is None:
        return _of_assigned(columns[0], arms, arm), names
    propensity = np.full((len(arm), len(arms)), np.nan)
    for (which, _), column in zip(pairs, columns, strict=True):
        propensity[:, arms.index(which)] = column
    if (absent := np.isnan(propensity[0])).sum() == 1:
        propensity[:, absent] = np.maximum(1 - np.nansum(propensity, 1, keepdims=True), 0)
    if not (np.abs(propensity.sum(1) - 1) < 0.02).all():
        raise InputError(f"The propensities {listing(names)} must cover the arms and sum to 1 in every row.")
    return propensity, names


def _column(table: pd.DataFrame, name: str) -> pd.Series:
    """Return the column of this name. If there is none and `name` is a number, return that constant for every row."""
    header = Header(table.columns)
    (number,), _ = values.try_numbers(pd.Series([name]), values.Spelling("."))
    if header.get(name) or np.isnan(number):
        return table[header.find(name, "a propensity")]
    if not 0 < number < 1:
        raise InputError(f"A propensity must lie strictly between 0 and 1, but it is {name}.")
    return pd.Series(number, table.index, name=name)


def _probabilities(column: pd.Series, spelling: values.Spelling) -> np.ndarray:
    numbers = values.numbers(column, spelling)
    if (bad := ~((numbers >= 0) & (numbers <= 1))).any():
        values.refuse(column, bad, "hold a probability from 0 to 1")
    return numbers


def _density(columns: list[pd.Series], which: str, spelling: values.Spelling) -> np.ndarray:
    if len(columns) > 1 or key(which) not in ("", ASSIGNED):
        raise InputError("For a dose, the propensity is one column: the density or probability of each row's own dose.")
    density = values.numbers(columns[0], spelling)
    if (bad := ~(density > 0)).any():
        values.refuse(columns[0], bad, "hold a density or a probability above 0")
    return density


def _of_assigned(given: np.ndarray, arms: Arms, arm: np.ndarray) -> np.ndarray:
    """Return (rows, arms) propensities from that of each row's own arm. With over two arms, the others are NaN."""
    rows = np.arange(len(arm))
    propensity = np.full((len(arm), len(arms)), np.nan)
    propensity[rows, arm] = given
    if len(arms) == 2:
        propensity[rows, 1 - arm] = 1 - given
    return propensity


def _from_one_column(given: np.ndarray, name: str, arms: Arms, arm: np.ndarray) -> np.ndarray:
    """Return (rows, arms) propensities from one column, taken as the probability of the arm that each row got.

    With two arms it may instead be the probability of one fixed arm. The arms' counts decide, or InputError is raised.
    """
    if len(arms) > 2:
        return _of_assigned(given, arms, arm)
    of_arm = {1: np.column_stack([1 - given, given]), 0: np.column_stack([given, 1 - given])}
    readings = [(arms.names[at], propensity) for at, propensity in of_arm.items() if at != arms.reference]
    readings.append((ASSIGNED, _of_assigned(given, arms, arm)))
    misfits = [_misfit(propensity, arm) for _, propensity in readings]
    fitting = [each for each, misfit in zip(readings, misfits, strict=True) if misfit < min(misfits) + CLEARLY_WORSE]
    first = fitting[0][1]
    if any(np.abs(propensity - first).mean() > ALIKE for _, propensity in fitting):
        raise InputError(
            f"The propensity {quote(name)} may be the probability of one arm, or of the arm that each row got, and the "
            f"table does not show which. Give one of {listing(f'{which}:{name}' for which, _ in fitting)}. The "
            "probability column in this package's own scored output is "
            f"{quote(f'{ASSIGNED}:{name}')}."
        )
    return first


def _misfit(propensity: np.ndarray, arm: np.ndarray) -> float:
    """Return the largest gap, in standard errors, between observed and expected arm counts over propensity bands."""
    second = propensity[:, 1]
    bands = np.minimum((second * 4).astype(int), 3)
    gap = np.bincount(bands, arm - second)
    variance = np.bincount(bands, second * (1 - second))
    return float(np.max(np.abs(gap) / np.sqrt(variance + 1)))
