"""Encoding rows for a fit, in an order and in folds that do not depend on the order that they came in."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ccn_tasks.data.study import splits
from ccn_tasks.data.study.encoding import Encoder
from ccn_tasks.regression.rows import Rows


class Encoded(NamedTuple):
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
) -> Encoded:
    """Rows that share a key share a fold, where there are enough keys for that."""
    columns = [c.cat.codes if isinstance(c.dtype, pd.CategoricalDtype) else c for _, c in covariates.items()]
    grouped = keys is not None and 2 * folds <= len(np.unique(keys)) < len(keys)
    flags = [] if event is None else [event]
    order = np.lexsort([*([np.asarray(keys)] if grouped else []), *flags, *columns, weight, y, arm])
    order = order[np.random.default_rng(seed).permutation(len(order))]
    covariates, arm = covariates.iloc[order], arm[order]
    units = keys[order] if grouped and keys is not None else np.arange(len(order), dtype=np.uint64)
    encoder = Encoder.learn(covariates)
    cells = encoder.cells(covariates)
    fold = splits.folds(units, arm, folds, seed)
    rows = Rows(
        encoder.matrix(cells)[0], arm, y[order], weight[order] / weight[order].mean(), fold, int(arm.max()) + 1, folds
    )
    if event is not None:
        rows = replace(rows, censored=np.where(event, np.nan, y)[order])
    return Encoded(order, encoder, cells, rows)
