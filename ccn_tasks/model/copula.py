"""Fitting a Gaussian copula in each arm, by the pairwise likelihood of held-out probability integral transforms.

An outcome's PIT is known only to lie in a span: the jump of the CDF at a point mass, or all that is left after a
censored time. The likelihood is that of the spans, so two binary outcomes get their tetrachoric correlation. PITs that
were drawn at random from the spans would understate it.
"""

from itertools import combinations

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import ndtr

from ccn_tasks.arrays import NUMPY
from ccn_tasks.outcome.copula import normal_score

MOST_ROWS = 50_000  # for each pair of outcomes in each arm
NODES = 16
LEAST_WIDTH = 0.02  # of a PIT's span, in normal scores, since a continuous outcome's span has no width
FLOOR = 1e-9  # on a row's likelihood, so that no outlier decides a correlation
STRONGEST = 0.99
# The standard deviations of normal priors on Fisher's z:
POOLED_SD = 1.0  # of the correlation in all arms, about zero
ARM_SD = 0.3  # of an arm's correlation, about the pooled one


def fit_copula(spans: np.ndarray, arm: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return the copula's correlations as (arms, outcomes, outcomes), from each PIT's ends as (outcomes, 2, rows).

    The ends are NaN where an outcome is missing. The rows are in random order.
    """
    arms = int(arm.max()) + 1
    correlations = np.tile(np.eye(len(spans)), (arms, 1, 1))
    for first, second in combinations(range(len(spans)), 2):
        known = ~np.isnan(spans[first, 0] + spans[second, 0])
        rows = [np.flatnonzero(known & (arm == at))[:MOST_ROWS] for at in range(arms)]
        pairs = [_Pair(spans[first][:, own], spans[second][:, own], weight[own]) for own in rows]
        pooled = _most_probable(pairs, 0.0, POOLED_SD)
        by_arm = np.tanh([_most_probable([pair], pooled, ARM_SD) for pair in pairs])
        correlations[:, first, second] = correlations[:, second, first] = by_arm
    return np.stack([_positive_definite(matrix) for matrix in correlations])


class _Pair:
    """The copula likelihood of two outcomes in one arm, by quadrature over each row's narrower PIT span only."""

    def __init__(self, first: np.ndarray, second: np.ndarray, weight: np.ndarray) -> None:
        is_narrower = first[1] - first[0] <= second[1] - second[0]
        narrow = np.where(is_narrower, first, second)
        points, shares = np.polynomial.legendre.leggauss(NODES)
        self.shares = shares / 2
        self.scores = normal_score(NUMPY, narrow[0] + (narrow[1] - narrow[0]) * (points[:, None] + 1) / 2)
        self.low, high = normal_score(NUMPY, np.where(is_narrower, second, first))
        self.high = np.maximum(high, self.low + LEAST_WIDTH)
        self.weight = weight * weight.sum() / max(weight @ weight, 1e-300)  # so that they sum to the effective rows

    def log_likelihood(self, correlation: float) -> float:
        centres = correlation * self.scores
        spread = np.sqrt(1 - correlation**2)
        chances = ndtr((self.high - centres) / spread) - ndtr((self.low - centres) / spread)
        return float(self.weight @ np.log(self.shares @ chances + FLOOR))


def _most_probable(pairs: list[_Pair], centre: float, sd: float) -> float:
    """Return the MAP estimate of Fisher's z for the correlation that these pairs share, under a normal prior."""

    def loss(z: float) -> float:
        return 0.5 * ((z - centre) / sd) ** 2 - sum(pair.log_likelihood(np.tanh(z)) for pair in pairs)

    reach = np.arctanh(STRONGEST)
    return float(minimize_scalar(loss, bounds=(-reach, reach), options={"xatol": 1e-3}).x)


def _positive_definite(matrix: np.ndarray) -> np.ndarray:
    """Return a positive definite correlation matrix near this one, whose entries were fitted pair by pair."""
    values, vectors = np.linalg.eigh(matrix)
    raised = vectors * np.maximum(values, 1 - STRONGEST) @ vectors.T
    return raised / np.sqrt(np.outer(raised.diagonal(), raised.diagonal()))
