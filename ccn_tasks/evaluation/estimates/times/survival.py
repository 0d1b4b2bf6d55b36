"""Each arm's survival curve, three ways: by Kaplan-Meier, by AIPW, and from the model alone."""

from dataclasses import replace
from typing import Any

import numpy as np

from ccn_tasks.evaluation.crossfit.held_out import round_times
from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.estimates.population import Curve, Outcomes
from ccn_tasks.evaluation.estimates.times.censoring import kaplan_meier


def survival(pooled: Pooled, outcomes: Outcomes) -> dict[str, Any] | None:
    """The curves at a few round times, or None if the outcome is not a time to an event."""
    sample = pooled.sample
    average = pooled.average
    if sample.horizon is None:
        return None
    times = round_times(sample)
    places = np.searchsorted(outcomes.values, times)
    as_given = replace(sample, weight=sample.weight * pooled.entered)
    arms = {}
    for arm, name in enumerate(sample.arms.names):
        curve = Curve(pooled, outcomes, np.full(len(sample), arm))
        plain = kaplan_meier(as_given[sample.arm == arm], times)
        arms[name] = [
            {"time": time, "kaplan_meier": 1 - cdf, "model": 1 - average.mean(curve.predicted @ outcomes.filling[at])}
            | _as_probability(average.interval(1 - curve.scores_at(at), curve.unseen_at(at)))
            for time, cdf, at in zip(times, plain, places, strict=True)
        ]
    return {"horizon": sample.horizon, "weights_capped": sum(fold.capped for fold in pooled.folds), "arms": arms}


def _as_probability(interval: dict[str, float]) -> dict[str, float]:
    return interval | {end: float(np.clip(interval[end], 0, 1)) for end in ("estimate", "low", "high")}
