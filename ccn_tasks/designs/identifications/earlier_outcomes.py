"""Noticing a covariate that holds an earlier outcome of the same cluster, such as last month's sales.

If the treatment follows such a covariate, a comparison within clusters is biased (Nickell, 1981).
"""

import numpy as np
import pandas as pd

from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.identifications.fixed_effects import units

MOST_UNMATCHED = 0.3  # a lagged outcome has less than this share of the unmatched values that chance would give
LEAST_EXPECTED = 10  # the fewest unmatched values that chance must give for the test to apply


def earlier_outcome(sample: Sample) -> str | None:
    """Return the name of the first covariate that looks like a lagged outcome of the same cluster, or None.

    Such a covariate's values in each cluster, all but one, also occur among that cluster's outcomes.
    """
    unit = units(sample)
    for name, column in sample.covariates.select_dtypes("number").items():
        values = column.to_numpy(np.float64)
        if (column.groupby(unit).nunique() <= 1).all():
            continue
        for y in sample.outcomes.values():
            by_chance = _unmatched(unit, values, np.random.default_rng(0).permutation(np.sort(y)), np.argsort(unit))
            if by_chance >= LEAST_EXPECTED and _unmatched(unit, values, y, slice(None)) < MOST_UNMATCHED * by_chance:
                return str(name)
    return None


def _unmatched(unit: np.ndarray, values: np.ndarray, y: np.ndarray, rows: np.ndarray | slice) -> int:
    """Count the `values` that match no outcome in their cluster, allowing one per cluster. `y` belongs to `rows`."""
    with np.errstate(over="ignore"):
        code = pd.factorize(np.append(values, y).astype(np.float32), use_na_sentinel=False)[0]
    owner = np.append(unit, unit[rows])
    _, first, cell = np.unique(owner * (code.max() + 1) + code, return_index=True, return_inverse=True)
    surplus = np.bincount(cell, np.repeat([1, -1], len(y))).clip(0)
    return int((np.bincount(owner[first], surplus) - 1).clip(0).sum())
