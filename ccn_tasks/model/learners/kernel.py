"""Gaussian process regression with a Matérn 3/2 kernel, by the Nyström approximation (Williams and Seeger, 2001)."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.base import FoldLearner, Regression, most_relevant
from ccn_tasks.model.learners.ranks import Ranks
from ccn_tasks.model.learners.ridge import FARTHEST, bayesian_ridge

MOST_FEATURES = 60
MOST_ROWS = 50_000
JITTER = 1e-3


@dataclass(frozen=True)
class Kernel(FoldLearner):
    """A Gaussian process learner, for smooth interactions. Inverse squared length scales follow relevance ** power."""

    centres: int
    length: float
    power: float
    even: float  # the part of the distance that the features share evenly

    def fit(self, rows: Rows, relevance: np.ndarray) -> Regression:
        rows = rows.head(MOST_ROWS)
        columns = most_relevant(relevance, MOST_FEATURES)
        share = relevance[columns] ** self.power
        share = (1 - self.even) * share / share.sum() + self.even / len(share)
        ranks = Ranks(rows.x[:, columns])
        rank_sd = np.maximum(ranks(rows.x[:, columns]).std(0), 0.2)

        def place(x: np.ndarray) -> np.ndarray:
            """Return the kernel's inputs: the mean of each feature and its standardised rank, over its length scale."""
            both = ranks(x[:, columns]) / rank_sd + x[:, columns].clip(-FARTHEST, FARTHEST)
            return both * (np.sqrt(share) / (2 * self.length)).astype(np.float32)

        centres = place(rows.x[: self.centres])
        inner = _matern(centres.astype(np.float64), centres.astype(np.float64)) + JITTER * np.eye(len(centres))
        whiten = linalg.lapack.dtrtri(linalg.cholesky(inner))[0].astype(np.float32)
        slopes, intercepts = bayesian_ridge(_matern(place(rows.x), centres) @ whiten, rows)
        weights = (whiten @ slopes).astype(np.float32)
        return Regression(lambda x: _matern(place(x), centres) @ weights + intercepts[:, None])


def _matern(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    squares = (points**2).sum(1)[:, None] + (centres**2).sum(1) - 2 * points @ centres.T
    distance = np.sqrt(3 * np.maximum(squares, 0))
    return (1 + distance) * np.exp(-distance)
