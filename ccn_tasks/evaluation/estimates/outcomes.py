"""Each of several outcomes: its average under each arm and under our policy, its effects and its calibration."""

from typing import Any

from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.estimates import calibration, effects
from ccn_tasks.evaluation.estimates.compliers import complier_effects
from ccn_tasks.evaluation.estimates.policy import along


def each_outcome(pooled: Pooled) -> dict[str, Any] | None:
    """The `outcomes` of metrics.json, or None for a study of one."""
    names = pooled.sample.roles.outcomes
    return {name: _outcome(pooled, at) for at, name in enumerate(names)} if len(names) > 1 else None


def _outcome(pooled: Pooled, at: int) -> dict[str, Any]:
    sample = pooled.sample
    average = pooled.average
    held = pooled.held
    arms = sample.arms
    scores = pooled.scores_by_outcome[at]
    known = sample.has([at])
    pit = [held.pit, *held.further_pit][at]
    crps = [held.crps, *held.further_crps][at]
    has_compliers = sample.roles.received not in (None, sample.roles.outcomes[at])
    return {
        "rows": int(known.sum()),
        "average_outcome": dict(zip(arms.names, map(average.interval, scores), strict=True)),
        "average_effect": None if arms.reference is None else effects.on_average(pooled, scores, average),
        "complier_effect": complier_effects(pooled, at) if has_compliers else None,
        "policy": average.interval(along(scores, pooled.chosen)),
        "treat_all": {
            name: average.interval(along(scores, given))
            for name, given in zip(arms.names, pooled.treat_all, strict=True)
        },
        "calibration": calibration.by_arm(sample[known], pit[:, known], {"crps": crps[known]}),
    }
