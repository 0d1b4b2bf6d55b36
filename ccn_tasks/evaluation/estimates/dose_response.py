"""The outcome's mean and quantiles across the population, if everyone got each dose."""

from typing import TypedDict

from scipy import special

from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.estimates import effects
from ccn_tasks.evaluation.estimates.population import Curve
from ccn_tasks.intervals import SIGNIFICANT, Interval


class DosePoint(TypedDict):
    dose: float
    rows: int
    within_reach: float
    mean: Interval
    band: dict[str, float]
    quantiles: dict[str, Interval]


def dose_response(pooled: Pooled) -> list[DosePoint]:
    """Return the mean and quantiles at each dose, with pointwise intervals and a Bonferroni band for the means."""
    sample = pooled.sample
    average = pooled.average
    critical = special.stdtrit(average.freedom, 1 - SIGNIFICANT / 2 / len(sample.arms))
    means = effects.under_each_arm(pooled, pooled.outcome_valuers[0]).values()
    return [
        {
            "dose": sample.arms.values[at],
            "rows": int(sample.given[at].sum()),
            "within_reach": average.share(pooled.reachable[at]),
            "mean": mean,
            "band": {"low": mean["estimate"] - critical * mean["se"], "high": mean["estimate"] + critical * mean["se"]},
            "quantiles": {str(level): each.interval for level, each in Curve.under(pooled, at).quantiles().items()},
        }
        for at, mean in enumerate(means)
    ]
