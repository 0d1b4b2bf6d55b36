"""A single-index model, in which each arm's mean follows one linear score and its exponential."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import expit

from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.base import FoldLearner, Regression, arm_means, most_relevant, noise_variance
from ccn_tasks.model.learners.gauss_newton import GaussNewton
from ccn_tasks.model.learners.ridge import bayesian_ridge
from ccn_tasks.model.learners.terms import Units

STEPS = 24
FREE_STEPS = 8  # before the slopes' priors are first re-estimated
FIRST_SD = 0.6  # of the index
HEADROOM = 1.5  # the exponential stops growing this far beyond the training rows
LINK_PRECISION = 0.3
STEEPEST = 12.0  # the index beyond which the exponential never grows
MOST_FEATURES = 60
MOST_ROWS = 20_000


@dataclass(frozen=True)
class SingleIndex(FoldLearner):
    """A single-index learner: mean = a + b u + c exp(u), where u = slopes . x, and each arm has its own a, b and c.

    So covariates may add, as in a linear model, or multiply, as in a log-linear one. Each slope has a spike-and-slab
    prior, which is approximated by a normal one that gives the same posterior mean.
    """

    def fit(self, rows: Rows, relevance: np.ndarray) -> Regression:
        rows = rows.head(MOST_ROWS)
        columns = most_relevant(relevance, MOST_FEATURES)
        count = len(columns)
        x = rows.x[:, columns].astype(np.float64)
        means = arm_means(rows, rows.y)
        unit = rows.y.std() + 1e-12
        target = (rows.y - means[rows.arm]) / unit
        indicators = rows.indicators

        def residual_at(weights: np.ndarray, root: np.ndarray | float = 1.0) -> np.ndarray:
            links = weights[count:].reshape(rows.arms, 3)
            return root * (target - (links[rows.arm] * _basis(x @ weights[:count]).T).sum(1))

        solver = GaussNewton(_start(x, target, rows))
        precision = np.repeat([count / FIRST_SD**2 / 2, LINK_PRECISION], [count, 3 * rows.arms])
        for step in range(STEPS):
            links = solver.weights[count:].reshape(rows.arms, 3)[rows.arm]
            basis = _basis(x @ solver.weights[:count])
            residual = residual_at(solver.weights)
            root = np.sqrt(rows.weight / (noise_variance(residual, rows.weight) + 1e-6))
            by_slope = x.T * (links[:, 1] + links[:, 2] * (basis[2] + 1))
            by_link = (indicators[:, None] * basis).reshape(-1, len(rows))
            jacobian = np.vstack([by_slope, by_link]) * root
            solver.step(jacobian, residual * root, precision, partial(residual_at, root=root))
            if step >= FREE_STEPS:
                wanted = _spike_and_slab(solver.weights[:count], solver.variances()[:count], precision[:count])
                precision[:count] = np.sqrt(precision[:count] * wanted)

        slopes = np.zeros(rows.x.shape[1])
        slopes[columns] = solver.weights[:count]
        links = solver.weights[count:].reshape(rows.arms, 3) * unit
        ceiling = min(float((rows.x @ slopes).max()) + HEADROOM, STEEPEST)
        units = Units(slopes[None], np.zeros((1, 1)), np.array([[ceiling]]))
        return Regression(lambda x: links @ _basis(x @ slopes, ceiling) + means[:, None], units=units)


def _basis(index: np.ndarray, ceiling: float = STEEPEST) -> np.ndarray:
    return np.stack([np.ones_like(index), index, np.expm1(np.minimum(index, ceiling))])


def _start(x: np.ndarray, target: np.ndarray, rows: Rows) -> np.ndarray:
    """Return initial weights: the index's slopes from a ridge regression, then each arm's least-squares a, b and c."""
    slopes = bayesian_ridge(x.astype(np.float32), rows)[0]
    slopes *= FIRST_SD / ((x @ slopes).std() + 1e-12)
    basis = (rows.indicators[:, None] * _basis(x @ slopes, 3.0)).reshape(-1, len(rows))
    links = np.linalg.solve(basis @ basis.T + np.eye(len(basis)), basis @ target)
    return np.append(slopes, links)


def _spike_and_slab(slopes: np.ndarray, variances: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """The precision of the normal prior that shrinks each slope as far as a spike-and-slab prior would."""
    information = np.maximum(1 / variances - precision, 1e-3)
    estimate = slopes / variances / information
    slab = (slopes @ slopes + 1e-6) / max(float((1 - precision * variances).sum()), 1.0)
    kept = slab * information / (1 + slab * information)
    chance = np.full(len(slopes), 0.5)
    for _ in range(3):
        odds = (chance.sum() + 1) / (len(chance) - chance.sum() + 1)
        chance = expit(np.log(odds) + 0.5 * np.log1p(-kept) + 0.5 * kept * information * estimate**2)
    return information * (1 / np.clip(chance * kept, 1e-3, 1 - 1e-9) - 1)
