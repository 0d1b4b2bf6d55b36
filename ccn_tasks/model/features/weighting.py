"""The weights that rows train with."""

from dataclasses import replace

import numpy as np
from scipy.stats import rankdata

from ccn_tasks.model.features.rows import Rows

MOST_RATIO = 20.0


def unconfounded(rows: Rows, e: np.ndarray, known: np.ndarray) -> Rows:
    """Return the rows reweighted by the fitted propensity `e` over the `known` one. Both are (arms, rows).

    The known propensity may depend on columns that the model lacks. Under these weights the arm depends on the
    covariates alone, and where it did so anyway the weights are near one.
    """
    ratio = np.minimum(rows.factual(e) / np.maximum(rows.factual(known), 1e-9), MOST_RATIO)
    weight = rows.weight * ratio
    return replace(rows, weight=weight / weight.mean())


def evidence_weights(rows: Rows) -> np.ndarray:
    """Return the rows' weights, rescaled so that a weighted loss acts as a log-likelihood, in nats.

    The loss's curvature then equals the variance of its gradient.

    Uneven weights usually leave less evidence than there are rows. Weights that undo a sampling of common outcomes
    leave more, since the rare ones, which say the most, were all kept.
    """
    squares = (rows.y - np.average(rows.y, weights=rows.weight)) ** 2
    return rows.weight * (rows.weight @ squares) / (rows.weight**2 @ squares)


def effective_rows(rows: Rows) -> list[float]:
    """Kish's effective sample size, for each arm."""
    return (np.bincount(rows.arm, rows.weight) ** 2 / np.bincount(rows.arm, rows.weight**2)).tolist()


def design_effect(rows: Rows, residual: np.ndarray, keys: np.ndarray) -> float:
    """The factor by which clustering raises the variance of a difference between the arms' residuals (Kish, 1965).

    Rows that share a key are one cluster. It is about 1 unless whole clusters got their arms.
    """
    rank = rankdata(residual) / len(rows)
    scores = (rows.indicators - rows.shares[:, None]) * rows.weight * (rank - np.average(rank, weights=rows.weight))
    cluster = np.unique(keys, return_inverse=True)[1]
    by_cluster = np.stack([np.bincount(cluster, each) for each in scores])
    return max(float(np.sum(by_cluster**2) / (np.sum(scores**2) + 1e-300)), 1.0)
