"""Each of several outcomes: its average under each arm and under our policy, its effects and its calibration."""

from typing import TypedDict

from ccn_tasks.evaluation.crossfit.measures import Forecasts, Further
from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.estimates import effects
from ccn_tasks.evaluation.estimates.compliers import Ratio, complier_effects
from ccn_tasks.evaluation.inference import calibration
from ccn_tasks.intervals import Interval


class OneOutcome(TypedDict):
    rows: int
    average_outcome: dict[str, Interval]
    average_effect: dict[str, Interval] | None
    relative_effect: dict[str, Interval] | None
    complier_effect: dict[str, Ratio] | None
    policy: Interval
    treat_all: dict[str, Interval]
    calibration: calibration.Calibration


def each_outcome(pooled: Pooled) -> dict[str, OneOutcome]:
    """Return each outcome's means, effects, policy values and calibration, by the outcome's name."""
    return {name: _outcome(pooled, at) for at, name in enumerate(pooled.sample.roles.outcomes)}


def _outcome(pooled: Pooled, at: int) -> OneOutcome:
    sample = pooled.sample
    arms = sample.arms
    valuer = pooled.outcome_valuers[at]
    known = sample.has([at])
    pit = [pooled[Forecasts].pit, *pooled[Further].pit][at]
    crps = [pooled[Forecasts].crps, *pooled[Further].crps][at]
    has_compliers = sample.roles.received not in (None, sample.roles.outcomes[at])
    return {
        "rows": int(known.sum()),
        "average_outcome": effects.under_each_arm(pooled, valuer),
        "average_effect": None if arms.reference is None else effects.on_average(pooled, valuer),
        "relative_effect": None if arms.reference is None else effects.relative(pooled, at),
        "complier_effect": complier_effects(pooled, at) if has_compliers else None,
        "policy": valuer.interval(valuer.giving(pooled.chosen)),
        "treat_all": {
            name: valuer.interval(valuer.giving(given))
            for name, given in zip(arms.names, pooled.treat_all, strict=True)
        },
        "calibration": calibration.by_arm(pooled.comparable[known], pit[:, known], {"crps": crps[known]}),
    }
