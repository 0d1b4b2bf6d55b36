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

    `relevance` is each feature's part in the fit, if the learner can tell. `products` and `units` are basis functions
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
    """Subclasses are frozen dataclasses whose fields are their hyperparameters."""

    def suits(self, rows: Rows) -> bool:
        """Whether to run at all. This may depend on the table's size and kind, but never on how well anything fits."""
        return True

    def within(self, run: Run) -> Self:
        """The same learner, under a fit's steps and device. Only a network trained by gradient needs them."""
        return self

    @abstractmethod
    def cross_fit(self, rows: Rows, relevance: Sequence[np.ndarray]) -> list[Regression]:
        """One regression for each fold, fitted without it. `relevance` has an earlier learner's for each fold."""


class FoldLearner(Learner):
    """A learner that needs no held-out rows, so that each fold's fit stands alone."""

    @abstractmethod
    def fit(self, rows: Rows, relevance: np.ndarray) -> Regression:
        """The weights average one, and so does `relevance`."""

    def cross_fit(self, rows: Rows, relevance: Sequence[np.ndarray]) -> list[Regression]:
        return in_threads([partial(self._fit_without, rows, fold, relevance[fold]) for fold in range(rows.folds)])

    def _fit_without(self, rows: Rows, fold: int, relevance: np.ndarray) -> Regression:
        seen = rows[rows.fold != fold]
        return self.fit(replace(seen, weight=seen.weight / seen.weight.mean()), relevance)


def arm_means(rows: Rows, values: np.ndarray) -> np.ndarray:
    """Each arm's weighted mean of values that have the rows first. An arm with no rows gets the mean of all."""
    weight = rows.indicators * rows.weight + 1e-12 * rows.weight
    weight /= weight.sum(1, keepdims=True)
    return weight.astype(values.dtype) @ values


def noise_variance(residual: np.ndarray, weight: np.ndarray) -> float:
    """The variance of a row of weight one, in the sandwich form that suits precision and sampling weights alike."""
    return float((weight * residual) @ (weight * residual) / weight.sum()) + 1e-30


def most_relevant(relevance: np.ndarray, count: int) -> np.ndarray:
    """The positions of up to `count` features, in order."""
    return np.sort(np.argsort(-relevance, kind="stable")[:count])


def extended_relevance(relevance: Sequence[np.ndarray], count: int = 1) -> list[np.ndarray]:
    """Each fold's relevance, and then that of `count` appended features, which are as relevant as any."""
    return [np.append(each, [each.max()] * count) for each in relevance]


def under_each_arm(arms: int) -> np.ndarray:
    """(arms, rows of the design): `Rows.design` for one row under each arm."""
    return np.ones((1, 1)) if arms == 1 else np.hstack([np.ones((arms, 1)), np.eye(arms)])


def with_arm(x: np.ndarray, arm: np.ndarray | int, arms: int) -> np.ndarray:
    """The features, and then an indicator of each arm but the first."""
    indicators = np.reshape(arm, (-1, 1)) == np.arange(1, arms)
    return np.hstack([x, np.broadcast_to(indicators, (len(x), arms - 1))])
