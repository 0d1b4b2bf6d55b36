"""Gradient-boosted trees, from LightGBM."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.base import Learner, Regression, with_arm
from ccn_tasks.model.learners.constant import Constant
from ccn_tasks.model.parallel import in_threads

PATIENCE = 15
ROUNDS = 5  # boosting rounds between evaluations of the held-out loss
MOST_CELLS = 12_000_000
_FIXED = {"num_threads": 1, "verbose": -1, "deterministic": True, "force_col_wise": True, "seed": 0, "max_bin": 127}


@dataclass(frozen=True)
class Boosting(Learner):
    """Gradient-boosted trees with the arm as a feature. All folds stop early together, on their total held-out loss."""

    leaves: int  # for a thousand rows. They grow with the root of the row count, up to eight times as many
    rate: float = 0.1
    leaf_weight: float = 0.0  # the least total weight in a leaf, in rows
    ridge: float = 1.0
    most_trees: int = 300
    objective: str | None = None  # by default the log loss for a binary target, and else the squared error

    def cross_fit(self, rows: Rows, relevance: Sequence[np.ndarray]) -> list[Regression]:
        import lightgbm

        rows = rows.head(max(MOST_CELLS // rows.x.shape[1], 20_000))
        settings = _FIXED | {
            "objective": self.objective or ("binary" if rows.binary else "l2"),
            "num_leaves": int(self.leaves * np.clip(len(rows) / 1000, 1, 64) ** 0.5),
            "learning_rate": self.rate,
            "feature_fraction": 0.7,
            "min_data_in_leaf": 5,
            "min_sum_hessian_in_leaf": max(self.leaf_weight, 1e-3),
            "lambda_l2": self.ridge,
        }
        x = with_arm(rows.x, rows.arm, rows.arms)
        if not np.ptp(x, axis=0).any():  # LightGBM needs a feature that varies
            return Constant().cross_fit(rows, relevance)
        weight = rows.weight / rows.weight.mean()
        whole = lightgbm.Dataset(x, rows.y, weight=weight, params=settings | {"feature_pre_filter": False}).construct()
        boosters = []
        for fold in range(rows.folds):
            seen, held = (
                whole.subset(np.flatnonzero(part).tolist()) for part in (rows.fold != fold, rows.fold == fold)
            )
            boosters.append(lightgbm.Booster(settings, seen).add_valid(held, "held out"))

        losses = [np.inf]
        while ROUNDS * len(losses) <= self.most_trees and ROUNDS * (len(losses) - 1 - np.argmin(losses)) < PATIENCE:
            losses.append(sum(in_threads([partial(_grow, booster) for booster in boosters])))
        trees = ROUNDS * max(int(np.argmin(losses)), 1)
        return [_regression(booster, trees, rows) for booster in boosters]


def _grow(booster: Any) -> float:
    """Add a few trees, and return the held-out loss."""
    booster.reset_parameter({"verbose": -1})  # LightGBM keeps a log level for each thread
    for _ in range(ROUNDS):
        booster.update()
    return booster.eval_valid()[0][2]


def _regression(booster: Any, trees: int, rows: Rows) -> Regression:
    arms = rows.arms
    booster.free_dataset()

    def predict(x: np.ndarray) -> np.ndarray:
        inputs = (with_arm(x, arm, arms) for arm in range(arms))
        return np.stack([booster.predict(each, num_iteration=trees, num_threads=1) for each in inputs])

    return Regression(predict, relevance=booster.feature_importance("gain", trees)[: rows.x.shape[1]])
