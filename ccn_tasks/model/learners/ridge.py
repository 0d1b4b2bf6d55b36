"""Ridge regression, averaged over its penalty by the marginal likelihood."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.base import FoldLearner, Regression, arm_means, noise_variance

PENALTIES = np.logspace(-3, 4, 29)  # times the features' total variance
FARTHEST = 4.0  # standard deviations, at which a feature is clipped
MOST_CELLS = 20_000_000


@dataclass(frozen=True)
class Ridge(FoldLearner):
    """Bayesian ridge regression, for many weak linear effects. The arms share the slopes, and differ in intercept."""

    def fit(self, rows: Rows, relevance: np.ndarray) -> Regression:
        rows = rows.head(MOST_CELLS // rows.x.shape[1])
        scales = prior_scales(rows)
        slopes, intercepts = bayesian_ridge(rows.x.clip(-FARTHEST, FARTHEST) * scales, rows)
        return Regression(lambda x: x.clip(-FARTHEST, FARTHEST) @ (scales * slopes) + intercepts[:, None])


def prior_scales(rows: Rows) -> np.ndarray:
    """Return a scale for each feature that gives a category's indicators together the prior weight of one number."""
    scales = np.ones(rows.x.shape[1], np.float32)
    for group in map(list, rows.groups):
        scales[group] = max(rows.x[:, group].var(0).sum(), 1.0) ** -0.5
    return scales


def bayesian_ridge(features: np.ndarray, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Fit y on (rows, features) by ridge, averaged over penalties. Return the slopes and each arm's intercept."""
    root = np.sqrt(rows.weight).astype(np.float32)
    feature_means = arm_means(rows, features)
    target_means = arm_means(rows, rows.y)
    centred = (features - feature_means[rows.arm]) * root[:, None]
    residual = rows.y - target_means[rows.arm]
    target = residual * root

    values, vectors = np.linalg.eigh((centred.T @ centred).astype(np.float64))
    values = values.clip(0)
    reach = vectors.T @ (centred.T @ target.astype(np.float32))
    penalty = PENALTIES[:, None] * (values.sum() / len(rows) + 1e-9)
    total = target @ target + 1e-30
    left = np.maximum(total - (reach**2 / (values + penalty)).sum(1), 1e-7 * total)
    effective_rows = total / noise_variance(residual, rows.weight)
    evidence = -0.5 * np.log1p(values / penalty).sum(1) - 0.5 * effective_rows * np.log(left)
    slopes = vectors @ (softmax(evidence) @ (reach / (values + penalty)))
    return slopes, target_means - feature_means @ slopes
