"""Clusters of rows, such as a person's visits or a firm's years, and detecting a column that identifies them.

A unit is one such cluster. The detection rules are this package's own heuristics.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.special import chdtrc

from ccn_tasks.data.cells.columns import is_named_as_id
from ccn_tasks.data.study.splits import content_hashes

LEAST_WITHIN = 0.15  # share of the arm's variance within units. With less, the arm counts as given to whole units
LEAST_UNITS = 50
MOST_ROWS = 20  # in the average unit. Larger levels have enough rows to be adjusted for as ordinary categories
BY_CHANCE = 1e-4  # the p-value below which the arm counts as associated with the unit
ROUGH = 0.5  # a numeric column is a code, not an amount, if neighbouring values show this share of its variation
PAIRED = 12  # the number of columns, those with the most levels, that `find_pair` searches
MOST_CELLS = 4_000_000
SWEEPS = 10  # of alternating projections, where there are several kinds of unit


def find_cluster(covariates: pd.DataFrame, arm: np.ndarray) -> str | None:
    """Return the name of a covariate that looks like an undeclared cluster, or None. The one with most levels wins.

    Such a column has many levels with a few rows each. It is also either named like an id, or a category or code that
    is associated with the arm.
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
    """Return the names of two covariates that together identify many clusters that each got one arm, or else [].

    For example, a school and a teacher's age identify a class. If its pupils were in different folds, the propensity
    model would memorise each class.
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
        if LEAST_UNITS <= count <= len(arm) / 4:  # a unit's first row always has the unit's arm, so it is not counted
            shares[first, second] = _share_within(unit, arm) * len(arm) / (len(arm) - count)
    pair = min(shares, key=shares.__getitem__, default=None)
    return list(pair) if pair and shares[pair] <= LEAST_WITHIN else []


def unit_codes(column: pd.Series) -> np.ndarray:
    """Return each row's cluster number, from 0 in sorted order of labels. A row with no label is its own cluster."""
    unit = pd.factorize(column, sort=True)[0]
    blank = unit < 0
    unit[blank] = unit.max() + 1 + np.arange(blank.sum())
    return unit


def unit_means(unit: np.ndarray, values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return, for each row, the weighted mean of `values` over the rows of its unit."""
    return (np.bincount(unit, weight * values) / np.maximum(np.bincount(unit, weight), 1e-300))[unit]


def unit_residuals(
    unit: np.ndarray, values: np.ndarray, weight: np.ndarray, slopes: Sequence[np.ndarray] = ()
) -> np.ndarray:
    """Return the residuals of a weighted regression within each unit, on a constant and the standardised `slopes`.

    >>> x = np.array([0.0, 1, 2, 0, 1, 2])
    >>> unit_residuals(np.repeat([0, 1], 3), np.array([1.0, 2, 3, 0, 3, 0]), np.ones(6), [x]).round(6) + 0
    array([ 0.,  0.,  0., -1.,  2., -1.])
    """
    left = [each - unit_means(unit, each, weight) for each in (*slopes, values)]
    while len(left) > 1:  # Gram-Schmidt, in all units at once
        x, *others = left
        spread = unit_means(unit, x**2, weight) + 1e-12
        left = [each - x * unit_means(unit, x * each, weight) / spread for each in others]
    return left[0]


def within_residuals(
    units: Sequence[np.ndarray], values: np.ndarray, weight: np.ndarray, slopes: Sequence[np.ndarray] = ()
) -> np.ndarray:
    """Return the values less every kind of unit's weighted mean, and the last kind's `slopes`.

    This is the within transformation. It starts and ends with the last kind, which makes it symmetric, and exact for
    that kind even where the sweeps have not converged.
    """
    *others, last = units
    values = unit_residuals(last, values, weight, slopes)
    for _ in range(SWEEPS if others else 0):
        for unit in others:
            values = unit_residuals(unit, values, weight)
        values = unit_residuals(last, values, weight, slopes)
    return values


def along_slopes(unit: np.ndarray, values: np.ndarray, weight: np.ndarray, slopes: Sequence[np.ndarray]) -> np.ndarray:
    """Return the part of `values` that each unit's own regression on the `slopes` explains, beyond the unit's mean."""
    return unit_residuals(unit, values, weight) - unit_residuals(unit, values, weight, slopes)


def varies_within(unit: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return, for each row, whether `values` takes more than one value within that row's unit."""
    first = np.unique(unit, return_index=True)[1]
    return np.bincount(unit, values != values[first][unit])[unit] > 0


def arm_varies_within(unit: np.ndarray, arm: np.ndarray) -> bool:
    """Return whether enough of the treatment's variance lies within units to compare the arms within units alone."""
    return _share_within(unit, arm) > LEAST_WITHIN


def arm_families(unit: np.ndarray, arm: np.ndarray) -> np.ndarray:
    """Return each arm's family number. Arms are of one family if they occur in the same units, directly or via others.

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
    """Return the share of the treatment's variance (summed over the arms' indicators) that lies within units."""
    counts = _counts(unit, arm)
    within = 1 - np.sum(counts.power(2).sum(1) / counts.sum(1).clip(1)) / len(arm)
    total = 1 - np.sum((counts.sum(0) / len(arm)) ** 2)
    return float(within / max(total, 1e-9))


def _counts(unit: np.ndarray, arm: np.ndarray) -> sparse.csr_array:
    """Return the number of rows in each unit and arm, as a sparse array of shape (units, distinct arms)."""
    return sparse.csr_array((np.ones(len(arm)), (unit, np.unique(arm, return_inverse=True)[1])))


def _goes_with(unit: np.ndarray, arm: np.ndarray, *, in_order: bool) -> bool:
    """Return whether the commonest arm's share differs among units of several rows, by Pearson's chi-squared test.

    If the units are numbers (`in_order`), neighbouring ones must differ too, which rules out an amount such as age.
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
    """Return each row's stratum number, from 0. A stratum is the rows of one unit whose arms are in one `family`."""
    return np.unique(unit * len(family) + family[arm], return_inverse=True)[1]
