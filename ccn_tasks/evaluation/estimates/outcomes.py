"""Each of several outcomes: its average under each arm and under our policy, its effects and its calibration."""

from typing import Any

from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.estimates import calibration, effects
from ccn_tasks.evaluation.estimates.compliers import complier_effects


def each_outcome(pooled: Pooled) -> dict[str, Any] | None:
    """The `outcomes` of metrics.json, or None for a study of one."""
    names = pooled.sample.roles.outcomes
    return {name: _outcome(pooled, at) for at, name in enumerate(names)} if len(names) > 1 else None


def _outcome(pooled: Pooled, at: int) -> dict[str, Any]:
    sample = pooled.sample
    held = pooled.held
    arms = sample.arms
    valuer = pooled.outcome_valuer(at)
    known = sample.has([at])
    pit = [held.pit, *held.further_pit][at]
    crps = [held.crps, *held.further_crps][at]
    has_compliers = sample.roles.received not in (None, sample.roles.outcomes[at])
    return {
        "rows": int(known.sum()),
        "average_outcome": effects.under_each_arm(pooled, valuer),
        "average_effect": None if arms.reference is None else effects.on_average(pooled, valuer),
        "complier_effect": complier_effects(pooled, at) if has_compliers else None,
        "policy": valuer.interval(valuer.giving(pooled.chosen)),
        "treat_all": {
            name: valuer.interval(valuer.giving(given))
            for name, given in zip(arms.names, pooled.treat_all, strict=True)
        },
        "calibration": calibration.by_arm(sample[known], pit[:, known], {"crps": crps[known]}),
    }
