"""Detecting and merging duplicate rows, such as those left by upsampling or a careless join."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ccn_tasks.data.study import splits

if TYPE_CHECKING:
    from ccn_tasks.data.study.sample import Sample

AGREEMENT = 0.9  # Cohen's kappa that the outcomes of otherwise identical rows must exceed for them to be copies
LEAST_DISTINCT = 20


def originals(covariates: pd.DataFrame, arm: np.ndarray, y: np.ndarray) -> np.ndarray | None:
    """Return, for each row, the position of the first row identical to it. Return None if the table has no copies.

    With few covariates and a coarse outcome, different people can have identical rows. So repeats count as copies only
    if rows with the same covariates and arm share their outcome far more often than chance would give.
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
    # With a coarse outcome, add three disagreements, so that a few repeats that agree by chance are not enough.
    return first[row] if differ + 3 * (outcome.max() < len(y) / 10) < (1 - AGREEMENT) * expected_to_differ else None


def without_copies(sample: "Sample") -> "Sample":
    """Return the sample with duplicate rows merged and their weights summed. A named cluster leaves it unchanged."""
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
