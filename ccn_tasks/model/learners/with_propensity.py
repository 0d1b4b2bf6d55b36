"""A learner that also reads the propensity, as the Bayesian causal forest does (Hahn, Murray and Carvalho, 2020)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.base import Learner, Regression, extended_relevance


@dataclass(frozen=True)
class WithPropensity(Learner):
    """Another learner, which is given the estimated propensities as extra features.

    Where people were treated for their prognosis, the outcome follows the propensity, and a learner without it would
    credit the arm. `e` takes a fold and features, and gives that member's propensities as (arms, rows).
    """

    learner: Learner
    e: Callable[[int, np.ndarray], np.ndarray]
    held_out: np.ndarray

    def cross_fit(self, rows: Rows, relevance: Sequence[np.ndarray]) -> list[Regression]:
        features = rows.x.shape[1]
        read = _features(self.held_out)
        fits = self.learner.cross_fit(rows.extended(read), extended_relevance(relevance, len(read)))

        def on_features(fold: int) -> Regression:
            fit = fits[fold]
            products = [each for each in fit.products if all(factor.column < features for factor in each)]
            return replace(
                fit, predict=lambda x: fit(np.hstack([x, _features(self.e(fold, x)).T])), products=products, units=None
            )

        return [on_features(fold) for fold in range(rows.folds)]


def _features(e: np.ndarray) -> np.ndarray:
    """Rescale (arms, rows) propensities to features between -2 and 2. With two arms, only the second's is kept."""
    return (4 * e[int(len(e) == 2) :] - 2).astype(np.float32)
