"""Competing risks: each arm's cumulative incidence of every cause, beside Aalen and Johansen's plain estimate.

The cause of interest has the model's own doubly robust scores. For the others, the scores are weighted for censoring
and for the arm, around a quick model of the time that the cause takes away.
"""

from typing import TypedDict

import numpy as np

from ccn_tasks.designs.nuisances import Nuisances
from ccn_tasks.designs.responses.censored import horizon, round_times
from ccn_tasks.designs.responses.censoring import Censoring
from ccn_tasks.designs.responses.competing import any_cause, causes
from ccn_tasks.designs.responses.follow_up import aalen_johansen
from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.estimates import effects
from ccn_tasks.evaluation.estimates.population import Curve
from ccn_tasks.evaluation.inference.policy import Valuer
from ccn_tasks.intervals import Interval, clipped


class BesidePlain(Interval):
    aalen_johansen: float


class ByArm(TypedDict):
    arms: dict[str, BesidePlain]
    effects: dict[str, Interval] | None


class Incidence(ByArm):
    time: float


class Cause(TypedDict):
    incidence: list[Incidence]  # the last is at the horizon
    time_lost: ByArm  # the area under the cumulative incidence, up to the horizon


def each_cause(pooled: Pooled) -> dict[str, Cause]:
    """Return each arm's cumulative incidence and time lost for each cause, with the cause of interest first."""
    sample = any_cause(pooled.seen)
    times = np.union1d(round_times(sample), horizon(sample))
    first, *others = causes(sample)
    censoring = Censoring.of(sample)
    valuers = {first: _of_interest(pooled, times)} | {
        name: _of_other(pooled, censoring, name, times) for name in others
    }
    results: dict[str, Cause] = {}
    for name, (*by_time, of_time_lost) in valuers.items():
        plain = np.empty((len(sample.arms), len(times) + 1))
        for arm, own in enumerate(sample.given):
            rows = sample[own]
            cause = np.asarray(rows.cause)
            steps, rises = aalen_johansen(rows.y, cause != "", cause == name, rows.weight)
            plain[arm] = _summaries(steps, times) @ rises
        incidence = [
            Incidence(time=time, **_by_arm(pooled, valuer, plain[:, at], 1.0))
            for at, (time, valuer) in enumerate(zip(times, by_time, strict=True))
        ]
        results[name] = {"incidence": incidence, "time_lost": _by_arm(pooled, of_time_lost, plain[:, -1], times[-1])}
    return results


def _summaries(y: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return an indicator of `y` <= t for each of the `times`, and then the time lost: the last time less `y`."""
    return np.vstack([y <= times[:, None], np.maximum(times[-1] - y, 0)])


def _of_interest(pooled: Pooled, times: np.ndarray) -> list[Valuer]:
    curves = [Curve.under(pooled, arm) for arm in range(len(pooled.sample.arms))]
    valuers = []
    for at in np.searchsorted(pooled.outcomes.values, times):
        unseen = np.stack([curve.unseen_at(at) for curve in curves])
        valuers.append(Valuer(np.stack([curve.scores_at(at) for curve in curves]), pooled.average, None, unseen))
    return [*valuers, Valuer(times[-1] - pooled.outcome_scores, pooled.average, None, pooled.outcome_unseen)]


def _of_other(pooled: Pooled, censoring: Censoring, cause: str, times: np.ndarray) -> list[Valuer]:
    sample = any_cause(pooled.seen)
    seen = [
        censoring.marginal_scores(each, sample.weight) for each in _summaries(sample.y, times) * (sample.cause == cause)
    ]
    prognosis = Nuisances(sample.covariates, sample.arm, sample.weight, sample.units).prognosis(seen[-1])
    design = np.column_stack([np.eye(len(sample.arms))[sample.arm], prognosis])
    valuers = []
    for realised in seen:
        *levels, slope = np.linalg.lstsq(design, realised)[0]
        predicted = np.array(levels)[:, None] + slope * prognosis
        valuers.append(
            Valuer(pooled.aipw_scores(predicted, realised), pooled.average, None, pooled.unseen(predicted, realised))
        )
    return valuers


def _by_arm(pooled: Pooled, valuer: Valuer, plain: np.ndarray, most: float) -> ByArm:
    means = effects.under_each_arm(pooled, valuer).items()
    return {
        "arms": {arm: {**clipped(mean, 0, most), "aalen_johansen": plain[at]} for at, (arm, mean) in enumerate(means)},
        "effects": None if pooled.sample.arms.reference is None else effects.on_average(pooled, valuer),
    }
