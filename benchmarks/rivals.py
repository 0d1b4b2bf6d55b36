"""The peers on outside data. Each takes a table as it is, and returns a function from new rows to an `Answer`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import lightgbm
import numpy as np
import pandas as pd

from benchmarks.real_tables import as_numbers

LEVELS = (np.arange(20) + 0.5) / 20
FOLDS = 5


class Answer(NamedTuple):
    effect: np.ndarray
    quantiles: np.ndarray | None = None  # (arms, levels, rows)
    chances: np.ndarray | None = None  # (arms, rows), in their place for a binary outcome
    margin: Callable[[], np.ndarray] | None = None  # gives half the width of each effect's 95% interval


Predict = Callable[[pd.DataFrame], Answer]


class Boosters:
    """LightGBM, once without each of five folds, which stops it. With `apart`, each fold stops its own."""

    def __init__(
        self, x: pd.DataFrame, target: np.ndarray, weight: Any = None, *, apart: bool = False, **settings: Any
    ):
        settings = {"num_threads": 1, "verbose": -1, "learning_rate": 0.08, "feature_fraction": 0.8} | settings
        fold, data = np.arange(len(x)) % FOLDS, lightgbm.Dataset(x, target, weight=weight, free_raw_data=False)
        splits = [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(FOLDS)]
        self.models = []
        for some in [[split] for split in splits] if apart else [splits]:
            stop = [lightgbm.early_stopping(30, verbose=False)]
            self.models += lightgbm.cv(settings, data, 800, some, callbacks=stop, return_cvbooster=True)[
                "cvbooster"
            ].boosters
        self.held_out = np.empty(len(x))
        for model, (_, held) in zip(self.models, splits, strict=True):
            self.held_out[held] = model.predict(x.iloc[held], num_threads=1)

    def __call__(self, x: pd.DataFrame) -> np.ndarray:
        return np.mean([model.predict(x, num_threads=1) for model in self.models], 0)


def boosting(x: pd.DataFrame, arm: np.ndarray, y: np.ndarray) -> Predict:
    """LightGBM for the location, again for the size of its held-out residuals, and their empirical shape."""
    if is_binary(y):
        return _classifier(x, arm, y)
    location = Boosters(x.assign(arm=arm), y, apart=True, **_tree_size(len(y)))
    residual = y - location.held_out
    sizes = np.abs(residual) + 1e-6 * y.std()
    gamma = {"objective": "gamma", "num_leaves": 8, "min_data_in_leaf": 30}
    spread = Boosters(x.assign(arm=arm, mean=location.held_out), sizes, apart=True, **gamma)
    shape = np.quantile(residual / spread.held_out, LEVELS)[:, None]

    def predict(new: pd.DataFrame) -> Answer:
        means = [location(new.assign(arm=each)) for each in (0, 1)]
        quantiles = [mean + shape * spread(new.assign(arm=each, mean=mean)) for each, mean in enumerate(means)]
        return Answer(means[1] - means[0], np.stack(quantiles))

    return predict


def r_learner(x: pd.DataFrame, arm: np.ndarray, y: np.ndarray) -> Predict:
    """Nie and Wager's, on LightGBM. The baseline is fitted again once there is an effect to take out."""
    surprise, known = arm - _propensity(x, arm).held_out, 0.0
    for _ in range(2):
        baseline = Boosters(x, y - surprise * known, **_tree_size(len(y)))
        small = {"learning_rate": 0.04, "num_leaves": 4, "min_data_in_leaf": 30}
        effect = Boosters(x, (y - baseline.held_out) / surprise, surprise**2, **small)
        known = effect.held_out
    return lambda new: Answer(effect(new))


def bcf(x: pd.DataFrame, arm: np.ndarray, y: np.ndarray) -> Predict:
    """stochtree's Bayesian causal forest (Hahn, Murray and Carvalho) at its defaults, given a boosted propensity."""
    from stochtree import BCFModel

    propensity, model = _propensity(x, arm), BCFModel()
    general = {"random_seed": 0, "num_threads": 1}
    model.sample(as_numbers(x), arm.astype(float), y, propensity.held_out, general_params=general)

    def predict(new: pd.DataFrame) -> Answer:
        numbers = as_numbers(pd.concat([x, new]))[len(x) :]
        return Answer(model.predict(numbers, np.ones(len(new)), propensity(new), type="mean", terms="cate"))

    return predict


def is_binary(y: np.ndarray) -> bool:
    return bool(np.isin(y, (0, 1)).all())


def _classifier(x: pd.DataFrame, arm: np.ndarray, y: np.ndarray) -> Predict:
    settings = {"num_leaves": 8, "learning_rate": 0.05, "feature_fraction": 0.7, "min_data_in_leaf": 10}
    chance = Boosters(x.assign(arm=arm), y, objective="binary", **settings)

    def predict(new: pd.DataFrame) -> Answer:
        chances = np.stack([chance(new.assign(arm=each)) for each in (0, 1)])
        return Answer(chances[1] - chances[0], chances=chances)

    return predict


def _propensity(x: pd.DataFrame, arm: np.ndarray) -> Boosters:
    return Boosters(x, arm, objective="binary", learning_rate=0.06, num_leaves=6, feature_fraction=0.7)


def _tree_size(rows: int) -> dict[str, int]:
    return {"num_leaves": 8, "min_data_in_leaf": 5} if rows < 2000 else {"num_leaves": 40, "min_data_in_leaf": 15}
