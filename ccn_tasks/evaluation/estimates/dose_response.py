"""The outcome's mean and quantiles across the population, if everyone got each dose."""

from typing import Any

import numpy as np
from scipy import special

from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.estimates.means import SIGNIFICANT
from ccn_tasks.evaluation.estimates.policy import floors
from ccn_tasks.evaluation.estimates.population import Curve, Outcomes
from ccn_tasks.model.stacks.propensity import THIN, THIN_DOSE


def dose_response(pooled: Pooled, outcomes: Outcomes) -> list[dict[str, Any]] | None:
    """The `dose_response` of metrics.json, or None for a study of arms.

    Each mean has its own interval, and the `band` holds at all the doses at once, by Bonferroni's rule.
    """
    sample = pooled.sample
    if not sample.arms.doses:
        return None
    average = pooled.average
    critical = special.stdtrit(average.freedom, 1 - SIGNIFICANT / 2 / len(sample.arms))
    reachable = pooled.propensities >= THIN_DOSE / THIN * floors(sample)[:, None]
    valuer = pooled.outcome_valuer()
    points = []
    for at, dose in enumerate(sample.arms.values):
        mean = valuer.interval(valuer.everyone(at))
        margin = critical * mean["se"]
        curve = Curve(pooled, outcomes, np.full(len(sample), at))
        points.append(
            {
                "dose": dose,
                "rows": int(np.count_nonzero(sample.near & (sample.arm == at))),
                "within_reach": average.share(reachable[at]),
                "mean": mean,
                "band": {"low": mean["estimate"] - margin, "high": mean["estimate"] + margin},
                "quantiles": {str(level): quantile.interval for level, quantile in curve.quantiles().items()},
            }
        )
    return points
