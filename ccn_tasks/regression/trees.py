"""Boosted trees, cross-fitted. They teach and they screen, but no model holds them."""

from typing import Any, NamedTuple

import numpy as np

from ccn_tasks.regression.rows import Rows

MOST_TREES, PATIENCE = 300, 12
_QUIET = {"num_threads": 1, "verbose": -1, "deterministic": True, "force_col_wise": True, "seed": 0}


class Boosted(NamedTuple):
    scores: np.ndarray  # (rows, outputs), before any link, each from trees that never saw the row
    relevance: np.ndarray  # of each feature


def boost(rows: Rows, x: np.ndarray, target: np.ndarray, **settings: Any) -> Boosted:
    """`settings` are LightGBM's."""
    import lightgbm

    held = [rows.fold == fold for fold in np.unique(rows.fold)]
    found: Any = lightgbm.cv(
        _QUIET | {"learning_rate": 0.12, "feature_fraction": 0.7, "max_bin": 63, "lambda_l2": 1.0} | settings,
        lightgbm.Dataset(x, target, weight=rows.weight / rows.weight.mean()),
        MOST_TREES,
        [(np.flatnonzero(~own), np.flatnonzero(own)) for own in held],
        callbacks=[lightgbm.early_stopping(PATIENCE, verbose=False)],
        return_cvbooster=True,
    )["cvbooster"]
    scores = np.empty((len(x), settings.get("num_class", 1)))
    for own, trees in zip(held, found.boosters, strict=True):
        scores[own] = trees.predict(x[own], raw_score=True, num_threads=1).reshape(own.sum(), -1)
    return Boosted(scores, np.sum(found.feature_importance("gain"), 0))
