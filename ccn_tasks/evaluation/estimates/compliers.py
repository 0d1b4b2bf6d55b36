"""Effects of taking the treatment, on those who take it only because of their arm: the compliers.

Each is the arm's effect on something, over its effect on take-up (Imbens and Angrist, 1994; Abadie, 2002). Intervals
invert a test that never divides by the latter, as Anderson and Rubin's does, so a weak instrument cannot mislead.
"""

from typing import TypedDict

import numpy as np

from ccn_tasks.evaluation.crossfit.measures import Cdfs, UntakenCdfs
from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.estimates import effects
from ccn_tasks.evaluation.estimates.population import QUANTILES, Quantile, between, difference
from ccn_tasks.intervals import Averager, Interval, clipped, fieller


class Ratio(Interval):
    bounded: bool


class Compliers(TypedDict):
    compliance: dict[str, Interval]
    complier_effect: dict[str, Ratio]


def compliers(pooled: Pooled) -> Compliers:
    """Return each arm's effect on take-up, and the effect of taking the treatment on that arm's compliers."""
    return {
        "compliance": effects.on_average(pooled, pooled.outcome_valuers[-1]),
        "complier_effect": complier_effects(pooled, 0),
    }


def quantile_effects(pooled: Pooled) -> dict[str, dict[str, Interval]]:
    """Return each arm's quantile effects of the treatment on its compliers, for take-up that is 1 or 0."""
    on_mean = complier_effects(pooled, 0)
    has_quantiles = pooled.outcomes.is_exact and len(pooled.outcomes.values) > 2
    return {
        name: _quantile_effects(pooled, arm) if has_quantiles and on_mean[name]["bounded"] else {}
        for name, arm in pooled.contrasts.items()
    }


def complier_effects(pooled: Pooled, outcome: int) -> dict[str, Ratio]:
    """Return each arm's local average treatment effect (LATE) on the outcome at this position, per unit of take-up."""
    scores, take_up = (pooled.scores_by_outcome[at] - pooled.scores_by_outcome[at][pooled.base] for at in (outcome, -1))
    y = pooled.sample.outcomes[outcome]
    least_step = np.nanmin(np.diff(np.unique(pooled.sample.taken)))
    widest = float((np.nanmax(y) - np.nanmin(y)) / least_step)
    return {name: ratio(pooled.average, scores[arm], take_up[arm], widest) for name, arm in pooled.contrasts.items()}


def ratio(average: Averager, above: np.ndarray, below: np.ndarray, widest: float) -> Ratio:
    """Return mean(`above`) / mean(`below`), with Fieller's interval and the delta method's standard error.

    `bounded` is False if the denominator may be zero. The estimate and its limits are clipped to ±`widest`.
    """
    moves = np.stack([average.moves(above), average.moves(below)])
    interval = fieller(average.mean(above), average.mean(below), moves @ moves.T, average.critical)
    return {**clipped(interval, -widest, widest), "bounded": bool(np.isfinite(interval["low"]))}


class _Curve:
    """The CDF of the compliers' outcome with the treatment, if `taken`, or else without it.

    It is the arm's effect on the chance of making that choice and having at most y, over its effect on the choice.
    """

    def __init__(self, pooled: Pooled, arm: int, taken: bool) -> None:
        sample = pooled.sample
        untaken = pooled[UntakenCdfs].predicted
        self.average = pooled.average
        self.outcomes = outcomes = pooled.outcomes
        joint = pooled[Cdfs].predicted - untaken if taken else untaken
        weights = pooled.weighting.for_distributions * pooled.response_weights[-1]
        signed = weights[arm] - weights[pooled.base]
        own = joint[sample.arm, :, np.arange(len(sample))]
        self.predicted = (joint[arm] - joint[pooled.base]).T - signed[:, None] * own  # (rows, grid)
        self.seen = signed * (sample.taken == taken)
        weight = self.average.weight
        totals = np.bincount(outcomes.position, weight * self.seen).cumsum()
        totals += outcomes.filling @ (weight @ self.predicted)
        self.share = totals[-1] or 1e-300
        self.cdf = totals / self.share  # which need not rise

    def quantile(self, level: float) -> Quantile:
        """Return the compliers' quantile at this level, with an interval found by inverting a test of the CDF."""
        last = len(self.cdf) - 1
        at = min(int((self.cdf < level).sum()), last)
        places = [at]
        for _ in range(2):  # the margin is the widest of those at the estimate and at the ends
            reach = self.average.critical * max(self.average.error(self._scores(place, level)) for place in places)
            low = int(np.argmax(self.cdf >= level - reach))
            high = min(int(np.flatnonzero(self.cdf < level + reach).max(initial=-1)) + 1, last)
            places = [at, low, high]
        is_shared = np.count_nonzero(self.outcomes.position == at) > 1
        on_mass = is_shared and self.cdf[at] - (self.cdf[at - 1] if at else 0) > reach / self.average.critical
        return Quantile(between(self.average, *self.outcomes.values[places]), self._scores(at, level), bool(on_mass))

    def _scores(self, at: int, level: float) -> np.ndarray:
        """Return scores whose mean is the CDF at the distinct outcome in position `at`, less `level`."""
        filling = self.outcomes.filling
        predicted = self.predicted @ (filling[at] - level * filling[-1])
        return (predicted + self.seen * ((self.outcomes.position <= at) - level)) / self.share


def _quantile_effects(pooled: Pooled, arm: int) -> dict[str, Interval]:
    """Return an arm's complier quantile effects by level, omitting any whose interval has no width."""
    untreated, treated = (_Curve(pooled, arm, taken) for taken in (False, True))
    gaps = {str(q): difference(treated.quantile(q), untreated.quantile(q), pooled.average) for q in QUANTILES}
    return {level: gap for level, gap in gaps.items() if gap["low"] < gap["high"]}
