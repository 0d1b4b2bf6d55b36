"""Logistic regression, for a target of zeros and ones."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.base import FoldLearner, Regression
from ccn_tasks.model.learners.ridge import FARTHEST, MOST_CELLS, prior_scales

INTERCEPT_SD = 5.0


@dataclass(frozen=True)
class Logistic(FoldLearner):
    """Logistic regression with a fixed normal prior on the slopes, and an intercept for each arm."""

    prior_sd: float  # of the log-odds, which the features share

    def suits(self, rows: Rows) -> bool:
        return rows.binary

    def fit(self, rows: Rows, relevance: np.ndarray) -> Regression:
        rows = rows.head(MOST_CELLS // rows.x.shape[1])
        features = rows.x.shape[1]
        inputs = np.hstack([rows.x.clip(-FARTHEST, FARTHEST), rows.indicators.T])
        shares = prior_scales(rows) ** 2
        precision = np.append(shares.sum() / shares / self.prior_sd**2, [INTERCEPT_SD**-2] * rows.arms)

        def cost(weights: np.ndarray) -> tuple[float, np.ndarray]:
            logit = (inputs @ weights.astype(np.float32)).astype(np.float64)
            loss = rows.weight @ (np.logaddexp(0, logit) - rows.y * logit) + precision @ weights**2 / 2
            slope = rows.weight * (expit(logit) - rows.y)
            return loss, slope.astype(np.float32) @ inputs + precision * weights

        weights = minimize(cost, np.zeros(len(precision)), jac=True, method="L-BFGS-B", tol=1e-6).x
        slopes, intercepts = np.split(weights, [features])
        return Regression(lambda x: expit(x.clip(-FARTHEST, FARTHEST) @ slopes + intercepts[:, None]))
