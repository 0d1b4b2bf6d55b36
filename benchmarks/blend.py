"""The strongest peer: an untuned R-learner on a plain stack of ridge regressions, boosted trees and forests."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import nnls
from scipy.stats import rankdata
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LogisticRegressionCV, RidgeCV

from benchmarks.real_tables import as_numbers
from benchmarks.rivals import FOLDS, Answer, Boosters, Predict


def blend(x: pd.DataFrame, arm: np.ndarray, y: np.ndarray) -> Predict:
    """The baseline is fitted again once there is an effect to take out. Rows are weighted for their precision."""

    def predict(new: pd.DataFrame) -> Answer:
        learners = _Learners(x, new)
        seen = slice(len(x))
        e = learners.propensity(arm).clip(0.02, 0.98)
        surprise = arm - e[seen]
        effect = np.zeros(len(e))
        for _ in range(2):
            baseline = learners.baseline(y - surprise * effect[seen])
            residual = y - baseline[seen]
            noise = learners.forest(np.abs(residual - surprise * effect[seen]), leaf=30)[seen]
            weight = (surprise / (noise + 0.3 * noise.mean())) ** 2
            effect = learners.effect(residual / surprise, weight / weight.mean(), baseline - e * effect)
        return Answer(effect[len(x) :])

    return predict


def causal_forest(x: pd.DataFrame, arm: np.ndarray, y: np.ndarray) -> Predict:
    """EconML's, with the arm and the outcome centred by the blend's own models."""
    from econml.grf import CausalForest

    def predict(new: pd.DataFrame) -> Answer:
        learners = _Learners(x, new)
        seen, unseen = np.split(learners.flat, [len(x)])
        forest = CausalForest(400, min_samples_leaf=5, n_jobs=1, random_state=0)
        forest.fit(seen, arm - learners.propensity(arm)[: len(x)], y - learners.baseline(y)[: len(x)])
        return Answer(forest.predict(unseen)[:, 0])

    return predict


class _Learners:
    """Each gives held-out predictions for the training rows, and then the mean of its folds' for the new rows."""

    def __init__(self, x: pd.DataFrame, new: pd.DataFrame) -> None:
        self.x = x
        self.new = new
        self.fold = np.arange(len(x)) % FOLDS
        both = pd.concat([x, new], ignore_index=True)
        self.numbers = as_numbers(both)
        self.blocks = []
        for (_, column), values in zip(both.items(), self.numbers.T, strict=True):
            inner = values.clip(*np.quantile(values[: len(x)], [0.005, 0.995]))
            is_category = column.dtype == "category"
            self.blocks.append(pd.get_dummies(column).to_numpy(float) if is_category else _standard(inner)[:, None])
        self.flat = np.hstack(self.blocks)

    def propensity(self, arm: np.ndarray) -> np.ndarray:
        model = LogisticRegressionCV(Cs=[0.003, 0.03, 0.3], cv=3, scoring="neg_log_loss", max_iter=200)
        logistic = self._cross_fitted(lambda rows: model.fit(self.flat[rows], arm[rows]).predict_proba(self.flat)[:, 1])
        trees = self.boosting(arm, objective="binary", num_leaves=6, learning_rate=0.06)
        return self._stacked([logistic, trees, self.forest(arm, leaf=8), np.full(len(trees), arm.mean())], arm)

    def baseline(self, y: np.ndarray) -> np.ndarray:
        model = RidgeCV(np.logspace(-1, 4, 11))
        ridge = self._cross_fitted(lambda rows: model.fit(self.flat[rows], y[rows]).predict(self.flat))
        trees = self.boosting(y, num_leaves=8 if len(y) < 2000 else 31, learning_rate=0.07, min_data_in_leaf=5)
        return self._stacked([ridge, trees, self.forest(y, leaf=2)], y)

    def effect(self, target: np.ndarray, weight: np.ndarray, untreated: np.ndarray) -> np.ndarray:
        curves = [
            _curve(each[:, 0]) if each.shape[1] == 1 and len(np.unique(each)) > 2 else each for each in self.blocks
        ]
        candidates = [
            np.full(len(self.flat), np.average(target, weights=weight)),
            self._bayesian([self.flat], target, weight),
            self._bayesian([*curves, _curve(untreated)], target, weight),
            self.boosting(target, weight, num_leaves=4, learning_rate=0.04, min_data_in_leaf=20),
            self.forest(target, weight, leaf=max(8, int(len(target) ** 0.5 / 2))),
        ]
        return self._stacked(candidates, target, weight, evenness=2.0)

    def boosting(self, target: np.ndarray, weight: np.ndarray | None = None, **settings: Any) -> np.ndarray:
        trees = Boosters(self.x, target, weight, **{"feature_fraction": 0.7, "min_data_in_leaf": 10} | settings)
        return np.append(trees.held_out, trees(self.new))

    def forest(self, target: np.ndarray, weight: np.ndarray | None = None, *, leaf: int) -> np.ndarray:
        model = ExtraTreesRegressor(40, min_samples_leaf=leaf, max_features=0.6, random_state=0)
        weight = np.ones(len(target)) if weight is None else weight
        return self._cross_fitted(
            lambda rows: model.fit(self.numbers[rows], target[rows], weight[rows]).predict(self.numbers)
        )

    def _bayesian(self, blocks: Sequence[np.ndarray], target: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """A linear model with a prior variance for each block of features, set by MacKay's updates."""
        features = np.hstack([np.ones((len(self.flat), 1)), *(block - block.mean(0) for block in blocks)])
        group = np.repeat(np.arange(1 + len(blocks)), [1, *(block.shape[1] for block in blocks)])

        def fit(rows: np.ndarray) -> np.ndarray:
            root = np.sqrt(weight[rows])
            inputs = features[rows] * root[:, None]
            outputs = target[rows] * root
            gram = inputs.T @ inputs
            reach = inputs.T @ outputs
            noise = outputs.var()
            precision = np.full(1 + len(blocks), 30 / noise)
            for _ in range(15):
                precision[0] = 0.1 / noise
                covariance = np.linalg.inv(gram / noise + np.diag(precision[group]))
                slopes = covariance @ reach / noise
                determined = np.bincount(group, 1 - precision[group] * covariance.diagonal())
                precision = np.minimum((determined + 0.3) / (np.bincount(group, slopes**2) + 1e-5 * noise), 1e7 / noise)
                noise = np.sum((outputs - inputs @ slopes) ** 2) / max(len(rows) - determined.sum(), 1)
            return features @ slopes

        return self._cross_fitted(fit)

    def _cross_fitted(self, fit: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        by_fold = np.array([fit(np.flatnonzero(self.fold != fold)) for fold in range(FOLDS)])
        return np.append(by_fold[self.fold, np.arange(len(self.x))], by_fold[:, len(self.x) :].mean(0))

    def _stacked(
        self, candidates: list[np.ndarray], target: np.ndarray, weight: Any = 1.0, evenness: float = 0.0
    ) -> np.ndarray:
        """Their best convex mixture on the held-out rows, with some nats' pull towards even weights."""
        misses = (np.array(candidates)[:, : len(target)] - target) * np.sqrt(weight)
        misses /= np.sqrt(2 * np.mean(misses**2, 1).min())
        count = len(candidates)
        system = np.vstack([misses.T, evenness**0.5 * np.eye(count), np.full(count, 1e4)])
        shares = nnls(system, np.append(np.zeros(len(system) - 1), 1e4))[0]
        return shares / shares.sum() @ candidates


def _standard(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() + 1e-12)


def _curve(values: np.ndarray) -> np.ndarray:
    """A line, and five cosines of the rank."""
    waves = np.arange(1, 6)
    return np.column_stack([_standard(values), np.cos(np.pi * np.outer(rankdata(values) / len(values), waves)) / waves])
