"""Making a study of doses into a study of arms, so that it can be evaluated as one.

A held-out outcome y at the dose t is moved to the nearest evaluated dose d by the model's quantile map,

    y' = Q(x, d, F(x, t, y))

so it keeps its rank. The model's error then biases an AIPW estimate only as far as it differs between t and d.

Where rows are compared within clusters, a continuous outcome is shifted by the difference of the model's means. The
quantile map would stretch each cluster's own level too, which then would not cancel.

The model says nothing of times past the horizon, so a censored time is multiplied by one factor for each row, as in an
accelerated failure time model. Its event flag then still holds.
"""

import numpy as np

from ccn_tasks.arrays import NUMPY
from ccn_tasks.data.study.arms import Arms
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.predictor import Predictor
from ccn_tasks.outcome.scores import pit

FARTHEST = 1e-6  # an outcome in a tail of less than this probability keeps its distance beyond that quantile
RIDGE = 0.05  # on a local slope, so that rows at nearly one dose are not extrapolated far from it


def moved_outcomes(model: Predictor, test: Sample, *, keep_levels: bool) -> np.ndarray:
    """Return the outcomes, as (outcomes, rows), each moved by the model from the row's dose to its arm's dose."""
    assert test.dose is not None
    rng = np.random.default_rng([*test.key[:1].tolist(), 1])
    outcomes = np.stack(list(test.outcomes.values()))
    target = np.array(test.arms.values, float)[test.arm]
    rows = np.flatnonzero(test.dose != target)
    if not len(rows):
        return outcomes
    cells = model.encoder.cells(test.covariates.iloc[rows])
    for y, *laws in zip(
        outcomes, model.laws_at(cells, test.dose[rows]), model.laws_at(cells, target[rows]), strict=True
    ):
        known = ~np.isnan(y[rows])
        seen = y[rows[known]]
        before, after = (Distribution(law, model.members.share)[known] for law in laws)
        if before.support.horizon is not None:
            y[rows[known]] = _accelerated(seen, before, after, rng)
            continue
        if keep_levels and before.support.body:
            y[rows[known]] = _shifted(seen, before, after, rng)
            continue
        rank = pit(before, seen, rng)
        level = rank.clip(FARTHEST, 1 - FARTHEST)
        beyond = np.where((rank == level) | (not before.support.body), 0.0, seen - before.quantile(level))
        y[rows[known]] = after.quantile(level) + beyond
    return outcomes


def _shifted(y: np.ndarray, before: Distribution, after: Distribution, rng: np.random.Generator) -> np.ndarray:
    """Return `y` moved by the change in mean (a ratio on a log scale), within the support and rounded to its step."""
    support = before.support
    shifted = y * after.mean() / before.mean() if support.log else y + after.mean() - before.mean()
    return np.clip(_rounded(shifted, support.step, rng), support.low, None if support.log else support.high)


def _accelerated(y: np.ndarray, before: Distribution, after: Distribution, rng: np.random.Generator) -> np.ndarray:
    """Return the times scaled by the ratio of `after`'s quantile to `before`'s, at a level within the follow-up."""
    support = before.support
    at_once, by_horizon = (np.stack([each.cdf(time) for each in (before, after)]) for time in (0.0, support.end))
    level = np.clip((at_once.max(0) + by_horizon.min(0)) / 2, FARTHEST, 1 - FARTHEST)
    first, second = (
        support.outcome(NUMPY, each.law.latent_quantile(_of_body(each, level))[0]) for each in (before, after)
    )
    return _rounded(y * second / first, support.step, rng)


def _of_body(outcome: Distribution, level: np.ndarray) -> np.ndarray:
    """Convert a quantile level of a time to the level within its continuous part, as (1, rows)."""
    return (level - outcome.cdf(0.0)) / np.maximum(outcome.law.probability_below(None), 1e-30)


def _rounded(y: np.ndarray, step: float | None, rng: np.random.Generator) -> np.ndarray:
    return step * np.floor(y / step + rng.random(len(y))) if step else y


def local_linear(sample: Sample, inverse: np.ndarray) -> np.ndarray:
    """Return local linear weights, as (arms, rows): `inverse` tilted so that each arm's mean dose is its own dose.

    Otherwise a model's wrong slope would bias a dose at the end of the range, whose rows all lie to one side.
    """
    assert sample.dose is not None
    weight = inverse * sample.weight
    weight /= weight.sum(1, keepdims=True) + 1e-300
    away = sample.dose - np.array(sample.arms.values, float)[:, None]
    gap = (weight * away).sum(1, keepdims=True)
    variance = (weight * (away - gap) ** 2).sum(1, keepdims=True)
    return inverse * (1 - (away - gap) * gap / (variance + RIDGE * gap**2 + 1e-300))


def chances_near(sample: Sample, groups: Arms) -> np.ndarray:
    """Return the share of each dose group's rows near each arm, as (arms, groups), for converting propensities."""
    assert sample.dose is not None
    group = groups.nearest(sample.dose)
    chances = np.zeros((len(sample.arms), len(groups)))
    np.add.at(chances, (sample.arm, group), sample.weight * sample.near)
    return chances / np.bincount(group, sample.weight, len(groups)).clip(1e-300)
