"""Effects on the outcome against the reference arm: on average, on the treated, and whether they vary."""

from typing import Any

import numpy as np
from scipy.special import xlogy

from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.estimates.means import Interval
from ccn_tasks.evaluation.estimates.policy import Valuer, along
from ccn_tasks.evaluation.estimates.within_units import matched_weights


def under_each_arm(pooled: Pooled, valuer: Valuer) -> dict[str, Interval]:
    """The mean if everyone got each arm."""
    return {name: valuer.interval(valuer.everyone(at)) for at, name in enumerate(pooled.sample.arms.names)}


def on_average(pooled: Pooled, valuer: Valuer) -> dict[str, Interval]:
    """Each arm's average treatment effect (ATE) against the reference."""
    base = valuer.everyone(pooled.base)
    return {name: valuer.interval(valuer.everyone(at) - base) for name, at in pooled.contrasts.items()}


def on_treated(pooled: Pooled) -> dict[str, Interval]:
    """The effect on the treated (ATT): E[Y(a) - Y(reference) | A = a].

    The reference arm's rows, weighted by e_a / e_reference, correct the model.
    """
    sample = pooled.sample
    average = pooled.average
    base = pooled.base
    means = pooled.held.means
    y = pooled.held.y
    unseen = pooled.noise(means, y)[base] * pooled.shortfalls[base]
    effects = {}
    for name, at in pooled.contrasts.items():
        treated = (sample.arm == at) & sample.near
        controls = pooled.propensities[at] * pooled.inverse[base]
        signed = matched_weights(sample, controls, treated) if pooled.compares_within_units else treated - controls
        total = treated * (means[at] - means[base]) + signed * (y - along(means, sample.arm))
        share = average.mean(treated)
        estimate = average.mean(total) / share
        error = average.error(total - estimate * treated, pooled.propensities[at] ** 2 * unseen) / share
        effects[name] = average.around(estimate, error)
    return effects


def heterogeneity(pooled: Pooled) -> dict[str, Any]:
    """Whether those whom the model ranks higher gain more: the rank-weighted average effect (RATE) of each arm.

    It is Yadlowsky and others' AUTOC: the effect in the top share q less the average effect, averaged over q.
    """
    arms = {}
    weight = pooled.sample.weight
    unseen = pooled.noise(pooled.held.means, pooled.held.y) * pooled.shortfalls
    for name, at in pooled.contrasts.items():
        predicted = pooled.held.means[at] - pooled.held.means[pooled.base]
        scores = pooled.outcome_scores[at] - pooled.outcome_scores[pooled.base]
        # Each fold has its own model, so rows are ranked within folds.
        by_fold = [fold.rows for fold in pooled.folds]
        weighted = pooled.joined([_rank_weighted(scores[rows], predicted[rows], weight[rows]) for rows in by_fold])
        emphasis = pooled.joined([_emphasis(predicted[rows], weight[rows]) for rows in by_fold])
        rate, p = pooled.average.ranked(weighted, emphasis**2 * (unseen[at] + unseen[pooled.base]))
        arms[name] = rate | {"p": p}
    p = min(1.0, len(arms) * min(arm["p"] for arm in arms.values()))
    return {"p": p, "against": pooled.sample.arms.names[pooled.base], "rate": arms}


def _rank_weighted(scores: np.ndarray, priority: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return _emphasis(priority, weight) * (scores - np.average(scores, weights=weight))


def _emphasis(priority: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """-log(u) - 1, for the share u that ranks above. Ties get its mean over their ranks."""
    tie = np.unique(-priority, return_inverse=True)[1]
    mass = np.bincount(tie, weight)
    edges = np.append(0, mass.cumsum())
    edges /= edges[-1]
    return (-np.diff(xlogy(edges, edges)) * mass.sum() / mass)[tie]
