"""What every learner is: a way to estimate E[y | x, arm] from weighted rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.terms import Product, Units
from ccn_tasks.model.parallel import in_threads
from ccn_tasks.model.run import Run

BLOCK = 16_384  # rows that are predicted at a time, which bounds the memory


@dataclass(frozen=True)
class Regression:
    """A fitted learner. Calling it on features of shape (rows, features) gives means of shape (arms, rows).

    `relevance` is each feature's importance, if the learner measures that. `products` and `units` are basis functions
    that it found, which a distilled network may take over as they are.
    """

    predict: Callable[[np.ndarray], np.ndarray]
    relevance: np.ndarray | None = None
    products: Sequence[Product] = ()
    units: Units | None = None

    def __call__(self, x: np.ndarray) -> np.ndarray:
        blocks = np.array_split(x, 1 + len(x) // BLOCK)
        return np.hstack([self.predict(block) for block in blocks])


class Learner(ABC):
    """A way to estimate E[y | x, arm]. Subclasses are frozen dataclasses whose fields are their hyperparameters."""

    def suits(self, rows: Rows) -> bool:
        """Whether to fit this learner to these rows, judged by their size and kind, and never by quality of fit."""
        return True

    def within(self, run: Run) -> Self:
        """Return this learner set to use the run's steps and device. Only those trained by gradient descent change."""
        return self

    @abstractmethod
    def cross_fit(self, rows: Rows, relevance: Sequence[np.ndarray]) -> list[Regression]:
        """Return one regression per fold, fitted without it. `relevance` holds each fold's feature importances."""


class FoldLearner(Learner):
    """A learner that needs no validation rows, so that each fold's regression is fitted independently, by `fit`."""

    @abstractmethod
    def fit(self, rows: Rows, relevance: np.ndarray) -> Regression:
        """Fit one regression to the rows. Their weights average one, as do the feature importances in `relevance`."""

    def cross_fit(self, rows: Rows, relevance: Sequence[np.ndarray]) -> list[Regression]:
        return in_threads([partial(self._fit_without, rows, fold, relevance[fold]) for fold in range(rows.folds)])

    def _fit_without(self, rows: Rows, fold: int, relevance: np.ndarray) -> Regression:
        seen = rows[rows.fold != fold]
        return self.fit(replace(seen, weight=seen.weight / seen.weight.mean()), relevance)


def arm_means(rows: Rows, values: np.ndarray) -> np.ndarray:
    """Return each arm's weighted mean of `values`, whose first axis is the rows. An empty arm gets the overall mean."""
    weight = rows.indicators * rows.weight + 1e-12 * rows.weight
    weight /= weight.sum(1, keepdims=True)
    return weight.astype(values.dtype) @ values


def noise_variance(residual: np.ndarray, weight: np.ndarray) -> float:
    """Return the residual variance for a row of weight one, in a form that suits precision and sampling weights."""
    return float((weight * residual) @ (weight * residual) / weight.sum()) + 1e-30


def most_relevant(relevance: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` features with the highest relevance, sorted by index."""
    return np.sort(np.argsort(-relevance, kind="stable")[:count])


def extended_relevance(relevance: Sequence[np.ndarray], count: int = 1) -> list[np.ndarray]:
    """Return each fold's feature importances with `count` more appended, each equal to that fold's highest."""
    return [np.append(each, [each.max()] * count) for each in relevance]


def under_each_arm(arms: int) -> np.ndarray:
    """Return a matrix with each arm's design vector as a row: a one, then the arms' indicators if there are several."""
    return np.ones((1, 1)) if arms == 1 else np.hstack([np.ones((arms, 1)), np.eye(arms)])


def with_arm(x: np.ndarray, arm: np.ndarray | int, arms: int) -> np.ndarray:
    """Return the features, (rows, features), with an indicator column appended for each arm but the first."""
    indicators = np.reshape(arm, (-1, 1)) == np.arange(1, arms)
    return np.hstack([x, np.broadcast_to(indicators, (len(x), arms - 1))])
