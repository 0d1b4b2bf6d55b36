"""The learner that ignores the covariates."""

from dataclasses import dataclass

import numpy as np

from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.base import FoldLearner, Regression, arm_means


@dataclass(frozen=True)
class Constant(FoldLearner):
    """A learner that predicts each arm's mean. It lets a stack shrink the other learners as far as it needs to."""

    def fit(self, rows: Rows, relevance: np.ndarray) -> Regression:
        means = arm_means(rows, rows.y)
        return Regression(lambda x: np.repeat(means[:, None], len(x), 1))
