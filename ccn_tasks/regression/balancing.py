"""Weights that make the arms alike, and the shrinking of differences that luck could explain."""

import numpy as np
from scipy.special import expit

from ccn_tasks.regression.rows import Rows

DETECTABLE = 3.0  # standard errors


def balancing_weights(rows: Rows) -> np.ndarray:
    """Overlap weights as (arms, rows), adjusted until the arms' covariate means all but agree.

    The propensities are shrunk just as the outcome model is, so alone they would leave the same weak confounders.
    """
    rows = rows.extended(_known(rows))
    assert rows.e is not None
    inverse = 1 / np.maximum(rows.e, 1e-4)
    overlap = rows.weight / inverse.sum(1)
    x, weights = rows.x - np.average(rows.x, 0, overlap).astype(np.float32), np.zeros((rows.arms, len(rows)))
    for arm in range(rows.arms):
        own = rows.arm == arm
        weight = overlap[own] * inverse[own, arm]
        weight /= weight.sum()
        gap = weight @ x[own]
        centred = x[own] - gap.astype(np.float32)
        spread = (centred.T * weight.astype(np.float32)) @ centred + np.eye(len(gap)) * len(gap) * (weight @ weight)
        weights[arm, own] = weight * (1 - centred @ np.linalg.solve(spread, gap))
    return weights


def unexplained(residuals: np.ndarray, rows: Rows) -> np.ndarray:
    """Residuals, as (kinds, rows), less what recorded propensities explain: balancing takes that out of any mean."""
    inputs = np.vstack([_known(rows), rows.indicators]).T
    return residuals if rows.known is None else residuals - (inputs @ np.linalg.lstsq(inputs, residuals.T)[0]).T


def _known(rows: Rows) -> np.ndarray:
    """The recorded propensities as features, since they may stand for something that the covariates lack."""
    if rows.known is None:
        return np.empty((0, len(rows)))
    known = rows.known[:, ~np.isnan(rows.known).any(0)].T
    return known / (known.std(1, keepdims=True) + 1e-3)


def chance_differences(means: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Each arm's distance from the common mean, times the chance that it differs from the rest by luck alone.

    At even odds, an arm is like the rest, or differs by about what the study could detect. What is taken back is
    always less than one standard error, and never changes a sign.
    """
    precision = 1 / (errors**2 + 1e-30)
    away = means - np.average(means, weights=precision)
    squared_t = away**2 / np.maximum(1 / precision - 1 / precision.sum(), 1e-30)
    ratio = 1 + DETECTABLE**2
    return away * expit(0.5 * np.log(ratio) - 0.5 * squared_t * (1 - 1 / ratio))
