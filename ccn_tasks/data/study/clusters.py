"""Rows that belong together, such as a person's visits or a firm's years, and finding the column that says so."""

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from ccn_tasks.data.cells.columns import is_named_as_id

LEAST_WITHIN = 0.15  # of the arm's variance. With less inside units, it was given to whole units, and they are compared
LEAST_UNITS = 50
MOST_ROWS = 20  # in the average unit. A level with more has enough rows to be adjusted for as any category is
BY_CHANCE = 1e-4  # the p-value below which the arm goes with the unit


def find_cluster(covariates: pd.DataFrame, arm: np.ndarray) -> str | None:
    """The covariate with the most levels that is a cluster, though nobody named it as one.

    It has many levels with a few rows each. And it is called an id, or is a category with which the arm goes.
    """
    units = {}
    for name, column in covariates.items():
        called_id = is_named_as_id(column)
        if not called_id and column.dtype != "category":
            continue
        unit = unit_codes(column)
        count = unit.max() + 1
        many_small = column.nunique() >= LEAST_UNITS and count < len(unit) <= MOST_ROWS * count
        if many_small and (called_id or _independence(unit, arm) < BY_CHANCE):
            units[str(name)] = count
    return max(units, key=units.__getitem__, default=None)


def unit_codes(column: pd.Series) -> np.ndarray:
    """Each row's unit, from zero. A row with no label is a unit of its own."""
    unit = pd.factorize(column)[0]
    blank = unit < 0
    unit[blank] = unit.max() + 1 + np.arange(blank.sum())
    return unit


def unit_means(unit: np.ndarray, values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """For each row, the weighted mean of its unit."""
    return (np.bincount(unit, weight * values) / np.maximum(np.bincount(unit, weight), 1e-300))[unit]


def arm_varies_within(unit: np.ndarray, arm: np.ndarray) -> bool:
    """Whether enough of the arms' variance lies within units for a comparison to rest on that alone."""
    ones = np.ones(len(arm))
    indicators = [1.0 * (arm == each) for each in np.unique(arm)]
    within = sum(np.var(given - unit_means(unit, given, ones)) for given in indicators)
    return bool(within > LEAST_WITHIN * sum(map(np.var, indicators)))


def _independence(unit: np.ndarray, arm: np.ndarray) -> float:
    """The p-value of Pearson's test that the commonest arm is as likely in every unit that has several rows."""
    sizes = np.bincount(unit)
    given = arm == np.bincount(arm).argmax()
    share = given.mean()
    squares = (np.bincount(unit, given) - sizes * share) ** 2 / (sizes * share * (1 - share))
    return float(chdtrc((sizes > 1).sum(), squares[sizes > 1].sum()))
