"""A doubly robust correction of each arm's level, which returns what the prior took from weak confounders."""

from dataclasses import replace

import numpy as np
import torch
from scipy.special import expit

from ccn_tasks.model.fitted import Fitted
from ccn_tasks.outcome.distributions import PARTS, Distribution
from ccn_tasks.regression.rows import Rows

NUDGE, MOST, BLOCK = 0.02, 0.5, 8192  # the first two on the latent scale
DETECTABLE = 3.0  # standard errors


@torch.no_grad()
def target_means(fitted: Fitted, rows: Rows) -> None:
    """Move each arm's location until held-out residuals average zero where the arms overlap.

    A gap that may be noise is closed only in part. The move must also suit the outcomes' ranks, so that a few wild
    values cannot drag an arm's distribution off its other rows. Last, arms that differ by no more than luck would
    give are drawn together.
    """
    weight = _balancing_weights(fitted, rows)

    def move(shift: np.ndarray | float) -> None:
        for network in fitted.networks:
            network.level[:, 0, 1:] += torch.tensor(shift, dtype=torch.float32)

    before, means = _residuals(fitted, rows)
    gap = before @ weight.T
    error = np.sqrt((before - gap[:, rows.arm]) ** 2 @ weight.T**2)
    move(NUDGE)
    slope = (gap - _residuals(fitted, rows)[0] @ weight.T) / NUDGE
    (by_mean, by_rank), (mean_error, rank_error) = (
        np.where(slope > 1e-6, v, 0) / np.maximum(slope, 1e-6) for v in (gap, error)
    )
    shift = by_mean**3 / (by_mean**2 + mean_error**2 / 2 + 1e-300)
    shift = np.clip(shift, np.minimum(by_rank - rank_error, 0), np.maximum(by_rank + rank_error, 0))
    if (slope[0] > 1e-6).all():
        errors = np.where(rank_error > 0, np.minimum(mean_error, rank_error), mean_error) * slope[0]
        shift -= chance_differences(means @ weight.sum(0) / rows.arms + shift * slope[0], errors) / slope[0]
    move(np.clip(shift, -MOST, MOST).round(6) - NUDGE)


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


def _balancing_weights(fitted: Fitted, rows: Rows) -> np.ndarray:
    """Overlap weights as (arms, rows), adjusted until the arms' covariate means all but agree.

    The propensity model is shrunk just as the outcome model is, so alone it would leave the same weak confounders.
    """
    inverse = 1 / np.maximum(fitted.propensity.predict(rows.x), 1e-4)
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


def _residuals(fitted: Fitted, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Each outcome less its mean, and its rank less a half, under the members that never saw it.

    Then the whole ensemble's means, as (arms, rows). Means are in standard deviations of the outcome.
    """
    means = np.empty((rows.arms, len(rows)))
    found, recipes = np.empty((2, len(rows))), np.array(fitted.members.weights)
    for start in range(0, len(rows), BLOCK):
        block = rows[start : start + BLOCK]
        for arm, law in enumerate(fitted.laws_of(block.x)):
            means[arm, start : start + BLOCK] = fitted.members.share @ law.mean()
            if len(own := np.flatnonzero(block.arm == arm)):
                members = np.arange(len(recipes))[:, None] * rows.folds + block.fold[own]
                parts = {name: part[members, :, own].mT for name in PARTS if (part := getattr(law, name)) is not None}
                outcome, y = Distribution(replace(law, **parts), recipes), block.y[own]
                found[:, start + own] = y - outcome.mean(), (outcome.cdf(y) + outcome.cdf_below(y) - 1) / 2
    return found / [[rows.y.std()], [1]], means / rows.y.std()
