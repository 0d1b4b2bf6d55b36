"""Encoding rows for a fit, in an order and in folds that do not depend on the order that they came in."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ccn_tasks.data.study import splits
from ccn_tasks.data.study.encodings.encoding import Encoder
from ccn_tasks.model.features.rows import Rows


class Encoded(NamedTuple):
    """A table's rows after encoding and shuffling, with the encoder and the order of the shuffle."""

    order: np.ndarray  # each row's position in the table
    encoder: Encoder
    cells: dict[str, np.ndarray]
    rows: Rows


def encode_rows(
    covariates: pd.DataFrame,
    arm: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray,
    keys: np.ndarray | None,
    *,
    folds: int,
    seed: int,
    event: np.ndarray | None = None,
    entry: np.ndarray | None = None,
    encoder: Encoder | None = None,
) -> Encoded:
    """Encode and shuffle the rows, and assign folds. Rows with the same key share a fold, if there are enough keys.

    The order and the folds come from a hash of each row's covariates, so most stay as they were when a few rows change.
    """
    grouped = keys is not None and 2 * folds <= len(np.unique(keys)) < len(keys)
    ties = np.lexsort([each for each in (keys if grouped else None, entry, event, weight, y) if each is not None])
    own_keys = np.empty(len(y), np.uint64)
    own_keys[ties] = splits.content_keys(covariates.iloc[ties], arm[ties])
    order = np.argsort(splits.uniform(own_keys, seed), kind="stable")
    covariates = covariates.iloc[order]
    arm = arm[order]
    units = keys[order] if grouped and keys is not None else own_keys[order]
    encoder = encoder or Encoder.learn(covariates)
    cells = encoder.cells(covariates)
    rows = Rows(
        x=encoder.matrix(cells)[0],
        arm=arm,
        y=y[order],
        weight=weight[order] / weight[order].mean(),
        fold=_folds(units, arm, folds, seed),
        arms=int(arm.max()) + 1,
        folds=folds,
        groups=_indicator_groups(encoder),
        entry=None if entry is None else entry[order],
    )
    if event is not None:
        rows = replace(rows, censored=np.where(event, np.nan, y)[order])
    return Encoded(order, encoder, cells, rows)


def _folds(units: np.ndarray, arm: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return each row's fold, keeping units whole and balancing the arms.

    Each arm's units are cut into equal runs in hash order, so that a new unit moves at most one other at each cut.
    """
    distinct, first, unit = np.unique(units, return_index=True, return_inverse=True)
    if len(distinct) <= 8 * count:
        return splits.folds(units, arm, count, seed)
    by_arm = pd.Series(splits.uniform(distinct, seed + 1)).groupby(arm[first])
    place = (by_arm.rank(method="first") - 1) / by_arm.transform("size")
    # The arms start at different folds, so that every fold has rows though no arm has a unit for each.
    return (((count * place).to_numpy(int) + arm[first]) % count)[unit]


def _indicator_groups(encoder: Encoder) -> tuple[tuple[int, ...], ...]:
    names = np.array([name for name, _ in encoder.sources])
    return tuple(tuple(np.flatnonzero(names == column.name).tolist()) for column in encoder.categories)
