"""Rows that are copies of each other, as after upsampling or a careless join."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ccn_tasks.data.study import splits

if TYPE_CHECKING:
    from ccn_tasks.data.study.sample import Sample

AGREEMENT = 0.9  # Cohen's kappa, of the outcomes of rows that are otherwise the same
LEAST_DISTINCT = 20


def originals(covariates: pd.DataFrame, arm: np.ndarray, y: np.ndarray) -> np.ndarray | None:
    """For each row, the position of the first row that it copies, or its own. None if there are no copies.

    With few covariates and a coarse outcome, different people have the same row. Copies are told from those by their
    outcomes: rows with the same covariates and arm then nearly always share one, however unlikely that is by chance.
    """
    pattern = pd.factorize(splits.content_hashes(covariates, arm))[0]
    outcome = pd.factorize(y)[0]
    repeats = len(y) - (pattern.max() + 1)
    if not repeats or pattern.max() < LEAST_DISTINCT:
        return None
    _, first, row = np.unique(pattern * (outcome.max() + 1) + outcome, return_index=True, return_inverse=True)
    expected_to_differ = repeats * (1 - np.sum((np.bincount(outcome) / len(y)) ** 2))
    sizes = np.bincount(pattern)
    pairs = np.bincount(pattern[first], np.bincount(row) * (np.bincount(row) - 1.0))
    differ = np.sum(sizes - 1 - pairs / sizes)
    # Three that differ stand for what too few repeats cannot rule out.
    return first[row] if differ + 3 * (outcome.max() < len(y) / 10) < (1 - AGREEMENT) * expected_to_differ else None


def without_copies(sample: "Sample") -> "Sample":
    """Each row once, with the weight of all its copies."""
    if sample.units is None or sample.roles.cluster:  # a cluster may hold different people who look alike
        return sample
    flags = {name: own for name in ("event", "entry", "dose") if (own := getattr(sample, name)) is not None}
    rows = pd.DataFrame(
        {"x": splits.content_hashes(sample.covariates, sample.arm), "y": sample.y, "key": sample.key} | flags
    )
    for at, known in enumerate(() if sample.propensity is None else sample.propensity.T):
        rows[at] = known
    row = rows.groupby(list(rows), sort=False, dropna=False).ngroup().to_numpy()
    if row.max() + 1 == len(row):
        return sample
    kept = sample[np.unique(row, return_index=True)[1]]
    return replace(kept, weight=np.bincount(row, sample.weight))
