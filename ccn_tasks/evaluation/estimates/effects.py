"""Effects on the outcome against the reference arm: on average, on the treated, and whether they vary."""

from typing import TypedDict

import numpy as np
from scipy.special import xlogy

from ccn_tasks.data.study.clusters import unit_means
from ccn_tasks.designs.identifications.plain import plain_scores
from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.inference.policy import Valuer, along
from ccn_tasks.intervals import Interval, Tested, clipped, fieller


class Heterogeneity(TypedDict):
    p: float
    against: str
    rate: dict[str, Tested]


def under_each_arm(pooled: Pooled, valuer: Valuer) -> dict[str, Interval]:
    """Return the mean of the `valuer`'s quantity if everyone got each arm, with its interval, by the arm's name."""
    return {name: valuer.interval(valuer.everyone(at)) for at, name in enumerate(pooled.sample.arms.names)}


def on_average(pooled: Pooled, valuer: Valuer) -> dict[str, Interval]:
    """Return each arm's average treatment effect (ATE) against the reference, with its interval."""
    base = valuer.everyone(pooled.base)
    return {name: valuer.interval(valuer.everyone(at) - base) for name, at in pooled.contrasts.items()}


def relative(pooled: Pooled, outcome: int) -> dict[str, Interval] | None:
    """Return each arm's average effect divided by the reference's mean: the lift, or the risk ratio less 1.

    It is None if that mean is not clearly above zero, or if the outcome is a change or a score, whose zero is
    arbitrary.
    """
    sample = pooled.sample
    valuer = pooled.outcome_valuers[outcome]
    base = valuer.interval(valuer.everyone(pooled.base))
    if base["low"] <= 0 or sample.roles.time or sample.roles.outcomes[outcome] in sample.notes.get("scores", ()):
        return None
    least = -1 if np.nanmin(sample.outcomes[outcome]) >= 0 else -np.inf
    means = under_each_arm(pooled, valuer)
    ratios = {}
    for name, effect in on_average(pooled, valuer).items():
        shared = (means[name]["se"] ** 2 - effect["se"] ** 2 - base["se"] ** 2) / 2
        covariance = np.array([[effect["se"] ** 2, shared], [shared, base["se"] ** 2]])
        ratios[name] = clipped(
            fieller(effect["estimate"], base["estimate"], covariance, pooled.average.critical), least, np.inf
        )
    return ratios


def plain_effect(pooled: Pooled) -> dict[str, Interval]:
    """Return each arm's effect by the design's textbook estimator, with no covariates and a cluster-robust interval."""
    scores, average = plain_scores(pooled.seen, pooled.design.identification)
    return {name: average.interval(scores[at] - scores[pooled.base]) for name, at in pooled.contrasts.items()}


def on_treated(pooled: Pooled) -> dict[str, Interval]:
    """Return each arm's effect on the treated (ATT): E[Y(a) - Y(reference) | A = a].

    The reference arm's rows, weighted by e_a / e_reference, correct the model.
    """
    average = pooled.average
    base = pooled.base
    means = pooled.held.means
    residual = pooled.held.y - along(means, pooled.sample.arm)
    chances, weights = pooled.design.identification.treated(pooled.sample, pooled.propensities, pooled.fitted)
    effects = {}
    for name, at in pooled.contrasts.items():
        treated = weights[at]
        signed = pooled.weighting.for_treated(treated - chances[at] * pooled.inverse[base], at, base)
        total = treated * (means[at] - means[base]) + signed * residual
        share = average.mean(treated)
        estimate = average.mean(total) / share
        error = average.error(total - estimate * treated, chances[at] ** 2 * pooled.outcome_unseen[base])
        effects[name] = average.around(estimate, error / share)
    return effects


def heterogeneity(pooled: Pooled) -> Heterogeneity:
    """Return each arm's rank-weighted average effect (RATE), which tests if those ranked higher gain more.

    It is Yadlowsky and others' AUTOC: the effect in the top share q less the average effect, averaged over q.
    """
    arms: dict[str, Tested] = {}
    weight = pooled.sample.weight
    unseen = pooled.outcome_unseen
    by_fold = [fold.rows for fold in pooled.folds]  # each fold has its own model, so rows are ranked within folds
    for name, at in pooled.contrasts.items():
        predicted = pooled.held.means[at] - pooled.held.means[pooled.base]
        scores = pooled.outcome_scores[at] - pooled.outcome_scores[pooled.base]
        emphasis = pooled.joined([_emphasis(predicted[rows], weight[rows]) for rows in by_fold])
        centred = scores - unit_means(pooled.fold, scores, weight)
        rate, p = pooled.average.ranked(emphasis * centred, emphasis**2 * (unseen[at] + unseen[pooled.base]))
        arms[name] = {**rate, "p": p}
    p = min(1.0, len(arms) * min(arm["p"] for arm in arms.values()))
    return {"p": p, "against": pooled.sample.arms.names[pooled.base], "rate": arms}


def _emphasis(priority: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return each row's AUTOC weight, -log(u) - 1, where u is the share that ranks above it. Ties share the mean."""
    tie = np.unique(-priority, return_inverse=True)[1]
    mass = np.bincount(tie, weight)
    edges = np.append(0, mass.cumsum())
    edges /= edges[-1]
    return (-np.diff(xlogy(edges, edges)) * mass.sum() / mass)[tie]
