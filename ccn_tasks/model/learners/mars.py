"""Multivariate adaptive regression splines (MARS; Friedman, 1991), with steps as well as hinges."""

from dataclasses import dataclass

import numpy as np

from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.base import FoldLearner, Regression, most_relevant, under_each_arm
from ccn_tasks.model.learners.stepwise import stepwise

MOST_FEATURES = 300
OVERSHOOT = 0.25  # of the target's range: a product of hinges can grow far beyond anything seen


@dataclass(frozen=True)
class Mars(FoldLearner):
    """A MARS learner, for thresholds and sharp interactions. Each term applies either to every arm or to one."""

    robust: bool = False  # whether outlying residuals are pulled in, which a binary target never needs
    most_terms: int = 60

    def fit(self, rows: Rows, relevance: np.ndarray) -> Regression:
        columns = most_relevant(relevance, MOST_FEATURES)
        rows = rows.head(int(np.clip(2_000_000 // len(columns), 2000, 20_000)))
        robust = self.robust and not rows.binary
        expansion = stepwise(rows.x[:, columns], rows.design, rows.y, rows.weight, robust=robust, most=self.most_terms)
        expansion = expansion.reading(columns)
        designs = under_each_arm(rows.arms)
        margin = OVERSHOOT * np.ptp(rows.y)
        limits = rows.y.min() - margin, rows.y.max() + margin
        return Regression(
            lambda x: (designs @ expansion.heads(x, designs.shape[1])).clip(*limits), products=expansion.products
        )
