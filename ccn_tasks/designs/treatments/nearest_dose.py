"""Making a study of doses into a study of arms, so that it can be evaluated as one.

A held-out outcome y at the dose t is moved to the nearest evaluated dose d by the model's quantile map,

    y' = Q(x, d, F(x, t, y))

so it keeps its rank. The model's error then biases an AIPW estimate only as far as it differs between t and d.

Where rows are compared within clusters, a continuous outcome is shifted by the difference of the model's means. The
quantile map would stretch each cluster's own level too, which then would not cancel.
"""

import numpy as np

from ccn_tasks.data.study.arms import Arms
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.moving import moved
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.predictor import Predictor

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
        before, after = (Distribution(law, model.members.share) for law in laws)
        y[rows] = moved(y[rows], before, after, rng, keep_levels=keep_levels)
    return outcomes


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
