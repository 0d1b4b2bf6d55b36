"""Each arm's survival curve, three ways: by Kaplan-Meier, by AIPW, and from the model alone."""

from typing import TypedDict

import numpy as np

from ccn_tasks.designs.responses.censored import horizon, round_times
from ccn_tasks.designs.responses.censoring import kaplan_meier
from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.estimates.population import Curve
from ccn_tasks.intervals import Interval, clipped


class SurvivalPoint(Interval):
    time: float
    kaplan_meier: float
    model: float


class Survival(TypedDict):
    horizon: float
    weights_capped: int
    arms: dict[str, list[SurvivalPoint]]


def survival(pooled: Pooled) -> Survival:
    """Return each arm's AIPW, Kaplan-Meier and model-only survival probabilities at a few round times."""
    sample = pooled.seen
    average = pooled.average
    times = round_times(sample)
    places = np.searchsorted(pooled.outcomes.values, times)
    arms: dict[str, list[SurvivalPoint]] = {}
    for arm, name in enumerate(sample.arms.names):
        curve = Curve.under(pooled, arm)
        arms[name] = []
        for time, cdf, at in zip(times, kaplan_meier(sample[sample.arm == arm], times), places, strict=True):
            model = 1 - average.mean(curve.predicted[0] @ pooled.outcomes.filling[at])
            interval = clipped(average.interval(1 - curve.scores_at(at), curve.unseen_at(at)), 0, 1)
            arms[name].append({"time": time, "kaplan_meier": 1 - cdf, "model": model, **interval})
    return {"horizon": horizon(sample), "weights_capped": sum(fold.capped for fold in pooled.folds), "arms": arms}
