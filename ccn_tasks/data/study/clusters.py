"""Rows that belong together, such as a person's visits or a firm's years, and finding the column that says so."""

from itertools import combinations

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.special import chdtrc

from ccn_tasks.data.cells.columns import is_named_as_id
from ccn_tasks.data.study.splits import content_hashes

LEAST_WITHIN = 0.15  # of the arm's variance. With less inside units, it was given to whole units, and they are compared
LEAST_UNITS = 50
MOST_ROWS = 20  # in the average unit. A level with more has enough rows to be adjusted for as any category is
BY_CHANCE = 1e-4  # the p-value below which the arm goes with the unit
ROUGH = 0.5  # of the variation between codes: what neighbouring ones must not share, or the number is an amount
PAIRED = 12  # columns, those with the most levels, among which a pair may name the units
MOST_CELLS = 4_000_000


def find_cluster(covariates: pd.DataFrame, arm: np.ndarray) -> str | None:
    """The covariate with the most levels that is a cluster, though nobody named it as one.

    It has many levels with a few rows each. And it is called an id, or is a category or a code with which the arm goes.
    """
    units = {}
    for name, column in covariates.items():
        is_category = column.dtype == "category"
        if not is_category and (column.dtype.kind != "f" or (column % 1 > 0).any()):
            continue
        unit = unit_codes(column)
        count = unit.max() + 1
        many_small = column.nunique() >= LEAST_UNITS and count < len(unit) <= MOST_ROWS * count
        if many_small and (is_named_as_id(column) or _goes_with(unit, arm, in_order=not is_category)):
            units[str(name)] = count
    return max(units, key=units.__getitem__, default=None)


def find_pair(covariates: pd.DataFrame, arm: np.ndarray, y: np.ndarray) -> list[str]:
    """Two covariates whose joint values name many units, each of which got one arm, or else none.

    A school and a teacher's age name a class. With its pupils in different folds, e would learn each class by heart.
    """
    few = np.sort(np.random.default_rng(0).permutation(len(arm))[: MOST_CELLS // max(covariates.shape[1], 40)])
    is_copy = pd.DataFrame({"x": content_hashes(covariates.iloc[few], arm[few]), "y": y[few]}).duplicated()
    few = few[~is_copy.to_numpy()]
    arm = arm[few]
    levels = covariates.iloc[few].nunique().sort_values(ascending=False, kind="stable")
    names = levels.index[(levels > 2) & (levels <= len(arm) / 4)][:PAIRED]
    codes = {name: pd.factorize(covariates[name].iloc[few], use_na_sentinel=False)[0] for name in names}
    shares = {}
    for first, second in combinations(sorted(name for name in names if arm_varies_within(codes[name], arm)), 2):
        unit = pd.factorize(codes[first] * len(arm) + codes[second])[0]
        count = unit.max() + 1
        if LEAST_UNITS <= count <= len(arm) / 4:  # a unit's first row cannot differ from it, so only the rest count
            shares[first, second] = _share_within(unit, arm) * len(arm) / (len(arm) - count)
    pair = min(shares, key=shares.__getitem__, default=None)
    return list(pair) if pair and shares[pair] <= LEAST_WITHIN else []


def unit_codes(column: pd.Series) -> np.ndarray:
    """Each row's unit, from zero in the order of the labels. A row with no label is a unit of its own."""
    unit = pd.factorize(column, sort=True)[0]
    blank = unit < 0
    unit[blank] = unit.max() + 1 + np.arange(blank.sum())
    return unit


def unit_means(unit: np.ndarray, values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """For each row, the weighted mean of its unit."""
    return (np.bincount(unit, weight * values) / np.maximum(np.bincount(unit, weight), 1e-300))[unit]


def arm_varies_within(unit: np.ndarray, arm: np.ndarray) -> bool:
    """Whether enough of the arms' variance lies within units for a comparison to rest on that alone."""
    return _share_within(unit, arm) > LEAST_WITHIN


def arm_families(unit: np.ndarray, arm: np.ndarray) -> np.ndarray:
    """For each arm, the number of its family: the arms that it meets within units, directly or through others.

    If whole schools got A or not, and single pupils got B or not, then control and B are one family, and A and AB
    another. Two arms do not count as meeting if they do so far less often than others, as through a few stray rows.

    >>> arm_families(np.array([0, 0, 1, 1, 2, 2]), np.array([0, 1, 2, 3, 0, 1])).tolist()
    [0, 0, 1, 1]
    """
    counts = _counts(unit, arm)
    totals = counts.sum(0)
    meetings = (counts.T @ (counts / counts.sum(1).clip(1)[:, None])).toarray() / np.outer(totals, totals)
    np.fill_diagonal(meetings, 0)
    return connected_components(meetings > LEAST_WITHIN * meetings.max(), directed=False)[1]


def _share_within(unit: np.ndarray, arm: np.ndarray) -> float:
    """Of the summed variances of the arms' indicators."""
    counts = _counts(unit, arm)
    within = 1 - np.sum(counts.power(2).sum(1) / counts.sum(1).clip(1)) / len(arm)
    total = 1 - np.sum((counts.sum(0) / len(arm)) ** 2)
    return float(within / max(total, 1e-9))


def _counts(unit: np.ndarray, arm: np.ndarray) -> sparse.csr_array:
    """The number of rows, as (units, distinct arms)."""
    return sparse.csr_array((np.ones(len(arm)), (unit, np.unique(arm, return_inverse=True)[1])))


def _goes_with(unit: np.ndarray, arm: np.ndarray, *, in_order: bool) -> bool:
    """Whether the commonest arm's share varies among the units that have several rows, by Pearson's test.

    If the units are numbers `in_order`, neighbours must differ too, as they would not for an amount such as age.
    """
    given = arm == np.bincount(arm).argmax()
    sizes = np.bincount(unit)
    shares = (np.bincount(unit, given) / sizes)[sizes > 1]
    variances = given.var() / sizes[sizes > 1]
    squares = (shares - given.mean()) ** 2 / variances
    if in_order:
        jumps = np.diff(shares) ** 2 / (variances[1:] + variances[:-1])
        if len(jumps) < LEAST_UNITS / 2 or jumps.mean() - 1 < ROUGH * (squares.mean() - 1):
            return False
    return bool(chdtrc(len(squares), squares.sum()) < BY_CHANCE)


def strata_of(unit: np.ndarray, family: np.ndarray, arm: np.ndarray) -> np.ndarray:
    """Each row's stratum, from zero. A stratum is the rows of a unit whose arms are of one of the `arm_families`."""
    return np.unique(unit * len(family) + family[arm], return_inverse=True)[1]
