"""Fitting a skewed, non-negative target on the log scale."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.base import Learner, Regression, arm_means


@dataclass(frozen=True)
class OnLogScale(Learner):
    """Another learner, fitted to log(y + c), where c is zero unless y can be.

    It predicts factor * exp(fit) - c. Each arm's smearing factor (Duan, 1983) makes the predictions match the mean
    outcome of the rows that the fit was trained on.
    """

    learner: Learner

    def suits(self, rows: Rows) -> bool:
        return self.learner.suits(rows)

    def cross_fit(self, rows: Rows, relevance: Sequence[np.ndarray]) -> list[Regression]:
        offset = 0.0 if rows.y.min() > 0 else float(np.quantile(rows.y[rows.y > 0], 0.1))
        logs = np.log(rows.y + offset).astype(np.float32).astype(np.float64)
        fits = self.learner.cross_fit(replace(rows, y=logs), relevance)
        held_out = np.empty(len(rows))
        for fold, fit in enumerate(fits):
            held = rows[rows.fold == fold]
            held_out[rows.fold == fold] = held.factual(fit(held.x))
        limits = logs.min(), logs.max()
        naive = np.exp(held_out.clip(*limits))

        def smeared(fold: int) -> Regression:
            seen = rows.fold != fold
            factor = arm_means(rows[seen], rows.y[seen] + offset) / arm_means(rows[seen], naive[seen])
            return replace(fits[fold], predict=lambda x: factor[:, None] * np.exp(fits[fold](x).clip(*limits)) - offset)

        return [smeared(fold) for fold in range(rows.folds)]
