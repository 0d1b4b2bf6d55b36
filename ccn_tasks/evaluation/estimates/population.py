"""The distribution of the outcome across the population under a policy, and effects on its quantiles."""

from typing import Literal, NamedTuple, TypedDict

import numpy as np

from ccn_tasks.evaluation.crossfit.distinct import Outcomes
from ccn_tasks.evaluation.crossfit.measures import Cdfs, SeenCdf
from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.inference.policy import along
from ccn_tasks.intervals import Averager, Interval, clipped

QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9)
TAILS = (0.1, 0.25)
DRAWN = np.linspace(0.005, 0.995, 100)
OF = (
    "These distributions are of the population: they show how outcomes spread across all people under each policy, "
    "and are no one person's risk."
)


class Quantile(NamedTuple):
    """A quantile of the population's outcomes, with what is needed to compare it with another."""

    interval: Interval
    scores: np.ndarray  # of the CDF at the quantile
    on_mass: bool  # whether it lies on a value that holds more mass than the CDF's standard error


class _OnGrid:
    """Rows' outcomes given as CDFs on the grid, either predicted or as unbiased scores of a censored time."""

    def __init__(self, outcomes: Outcomes, cdfs: np.ndarray) -> None:
        self.outcomes = outcomes
        self.cdfs = cdfs  # (..., rows, grid)

    def cdf(self, weight: np.ndarray) -> np.ndarray:
        """Return the weighted sum of the rows' CDFs, at each of the distinct outcomes."""
        return self.outcomes.filling @ (weight @ self.cdfs)

    def below(self, at: int) -> np.ndarray:
        """Return each row's probability of being at or below the distinct outcome in position `at`."""
        return self.cdfs @ self.outcomes.filling[at]

    def beyond(self, at: int, *, upwards: bool) -> np.ndarray:
        """Return each row's E max(Y - v, 0) if `upwards`, or else E max(v - Y, 0), where v is distinct outcome `at`."""
        tail = slice(at, len(self.outcomes.values) - 1) if upwards else slice(at)
        widths = np.diff(self.outcomes.values)[tail]
        area = self.cdfs @ (widths @ self.outcomes.filling[tail])
        return widths.sum() - area if upwards else area


class _Exactly:
    """Rows' exactly observed outcomes, with the same methods as `_OnGrid`."""

    def __init__(self, outcomes: Outcomes) -> None:
        self.outcomes = outcomes

    def cdf(self, weight: np.ndarray) -> np.ndarray:
        return np.bincount(self.outcomes.position, weight).cumsum()

    def below(self, at: int) -> np.ndarray:
        return self.outcomes.position <= at

    def beyond(self, at: int, *, upwards: bool) -> np.ndarray:
        above = self.outcomes.y - self.outcomes.values[at]
        return np.maximum(above if upwards else -above, 0)


class Curve:
    """The AIPW estimate of the outcome's CDF under a policy, which gives each row one of the `arms`.

    If `arms` is None, it is the CDF under current practice, which needs no weights.
    """

    def __init__(self, pooled: Pooled, arms: np.ndarray | None) -> None:
        had = pooled.sample.arm
        inverse = np.ones(len(had)) if arms is None else along(pooled.weighting.for_distributions, arms)
        self.shortfalls = 0.0 if arms is None else along(pooled.shortfalls, arms)
        self.noise = pooled.weighting.noise
        self.average = average = pooled.average
        self.outcomes = outcomes = pooled.outcomes
        self.lower_is_better = pooled.lower_is_better
        # (2, rows, grid): under the policy, and under the arm that each row had
        self.predicted = pooled[Cdfs].predicted[np.stack([had if arms is None else arms, had]), :, np.arange(len(had))]
        self.predicted = self.predicted.astype(float)
        self.predicted[..., -1] = 1
        self.inverse = inverse / (average.mean(inverse) or 1)
        self.seen = _Exactly(outcomes) if outcomes.is_exact else _OnGrid(outcomes, pooled[SeenCdf].scores.T)
        weight = average.weight * self.inverse
        correction = outcomes.filling @ (average.weight @ self.predicted[0] - weight @ self.predicted[1])
        self.cdf = np.clip(np.maximum.accumulate(self.seen.cdf(weight) + correction), 0, 1)

    @classmethod
    def under(cls, pooled: Pooled, arm: int) -> "Curve":
        """Return the population's CDF if everyone got this arm."""
        return cls(pooled, np.full(len(pooled.sample), arm))

    def scores_at(self, at: int) -> np.ndarray:
        """Return each row's AIPW score of the CDF at the distinct outcome in position `at`."""
        return self._scores(*self._below(at))

    def unseen_at(self, at: int) -> np.ndarray:
        """Return the variance that poor overlap hides in each row's score of the CDF at distinct outcome `at`."""
        return self._unseen(*self._below(at))

    def quantile(self, level: float) -> Quantile:
        """Return the quantile at this level, with Woodruff's (1952) interval, which inverts the CDF's interval."""
        at = self._find(level)
        scores = self.scores_at(at)
        # At a point mass the CDF has two sides, and either may be the less certain.
        error = max(self.average.error(self.scores_at(side), self.unseen_at(side)) for side in (at, max(at - 1, 0)))
        reach = self.average.critical * error
        low, high = (self.outcomes.values[self._find(level + side)] for side in (-reach, reach))
        is_shared = np.count_nonzero(self.outcomes.position == at) > 1
        on_mass = is_shared and self.cdf[at] - (self.cdf[at - 1] if at else 0) > error
        return Quantile(between(self.average, self.outcomes.values[at], low, high), scores, bool(on_mass))

    def quantiles(self) -> dict[float, Quantile]:
        """Return the quantiles at the levels `QUANTILES`, omitting any whose interval runs past the horizon."""
        every = {level: self.quantile(level) for level in QUANTILES}
        return {
            level: quantile for level, quantile in every.items() if quantile.interval["high"] <= self.outcomes.horizon
        }

    def cvar(self, level: float) -> Interval:
        """Return the CVaR, which is the mean of the worst `level` share of outcomes, with its interval.

        It is the maximum over v of v - E max(v - Y, 0) / level, or the mirror image if lower is better. The maximum is
        at the quantile, which is itself uncertain, so the interval also covers the values at the quantile's limits.
        """
        values = self.outcomes.values
        cut = self.quantile(self._edge(level)).interval
        places = np.searchsorted(values, [cut["estimate"], cut["low"], cut["high"]])
        interval, *others = (self._cvar_at(at, level) for at in places)
        if self.lower_is_better:
            interval["low"] = min(each["low"] for each in (interval, *others))
        else:
            interval["high"] = max(each["high"] for each in (interval, *others))
        return clipped(interval, values[0], values[-1])

    def _cvar_at(self, at: int, level: float) -> Interval:
        values = self.outcomes.values
        sign = -1 if self.lower_is_better else 1
        predicted = _OnGrid(self.outcomes, self.predicted).beyond(at, upwards=self.lower_is_better)
        beyond = self.seen.beyond(at, upwards=self.lower_is_better)
        interval = self.average.skewed_interval(values[at] - sign * self._scores(predicted, beyond) / level)
        return self.average.widened(interval, self._unseen(predicted, beyond) / level**2)

    def describe(self, mean: Interval, drawn: np.ndarray) -> "Described":
        """Return a summary with the given `mean`, the quantiles, the CVaRs, and the CDF at the outcomes `drawn`."""
        quantiles = self.quantiles()
        return {
            "mean": mean,
            "quantiles": {str(level): quantile.interval for level, quantile in quantiles.items()},
            "cvar": {str(level): self.cvar(level) for level in TAILS if self._edge(level) in quantiles},
            "cdf": self.cdf[np.searchsorted(self.outcomes.values, drawn)].round(5),
        }

    def _below(self, at: int) -> tuple[np.ndarray, np.ndarray]:
        """Return P(Y <= outcome `at`) as predicted under the policy and under the row's own arm, and as observed."""
        return _OnGrid(self.outcomes, self.predicted).below(at), self.seen.below(at)

    def _unseen(self, predicted: np.ndarray, seen: np.ndarray) -> np.ndarray:
        return np.asarray(self.shortfalls * self.average.mean(self.inverse * self.noise(seen - predicted[1]) ** 2))

    def _edge(self, share: float) -> float:
        """Return the quantile level that bounds the worst `share` of outcomes, whether those are low or high."""
        return 1 - share if self.lower_is_better else share

    def _find(self, level: float) -> int:
        return min(int(np.searchsorted(self.cdf, level - 1e-12)), len(self.cdf) - 1)

    def _scores(self, predicted: np.ndarray, seen: np.ndarray) -> np.ndarray:
        """Return AIPW scores with normalised (Hájek) weights, which centre the residuals on their weighted mean."""
        residual = seen - predicted[1]
        bias = self.average.mean(self.inverse * residual)
        return predicted[0] + bias + self.inverse * (residual - bias)


class Described(TypedDict):
    mean: Interval
    quantiles: dict[str, Interval]
    cvar: dict[str, Interval]
    cdf: np.ndarray


class Distributions(TypedDict):
    of: str
    outcomes: np.ndarray
    policy: Described
    treat_all: dict[str, Described]
    current_practice: Described
    rules: dict[str, Described]


class ChanceEffect(Interval):
    above: float


class DistributionEffects(TypedDict):
    quantile_effects: dict[str, dict[str, Interval]]
    chance_effects: dict[str, list[ChanceEffect]]


def distributions(pooled: Pooled) -> Distributions:
    """Return the outcome's distribution under our policy, each treat-all policy, current practice and each rule."""
    sample = pooled.sample
    outcomes = pooled.outcomes
    # Levels of the distinct values too, or an outcome that is mostly zero would be drawn as one point.
    drawn = np.unique([np.quantile(each, DRAWN, method="inverted_cdf") for each in (outcomes.y, outcomes.values)])
    drawn = drawn[drawn <= outcomes.horizon]

    valuer = pooled.outcome_valuers[0]

    def under(arms: np.ndarray) -> Described:
        return Curve(pooled, arms).describe(valuer.interval(valuer.giving(arms)), drawn)

    practice = Curve(pooled, None).describe(pooled.average.interval(pooled.held.y), drawn)
    return {
        "of": OF,
        "outcomes": drawn,
        "policy": under(pooled.chosen),
        "treat_all": dict(zip(sample.arms.names, map(under, pooled.treat_all), strict=True)),
        "current_practice": practice,
        "rules": {name: under(arms) for name, arms in pooled.rules.items()},
    }


def distribution_effects(pooled: Pooled) -> DistributionEffects:
    """Return each arm's effects on the outcome's quantiles, and on the probability of exceeding several values.

    A quantile hides any change within a point mass. So a level is left out if both arms' quantiles are pinned to one
    value each, and every level is left out for an outcome with two values. The probabilities show those changes.
    """
    average = pooled.average
    outcomes = pooled.outcomes
    base = Curve.under(pooled, pooled.base)
    bases = base.quantiles() if len(outcomes.values) > 2 else {}
    cuts = np.quantile(outcomes.position, QUANTILES, method="inverted_cdf")
    cuts = np.unique(np.minimum(cuts, len(outcomes.values) - 2))
    quantiles = {}
    exceedances: dict[str, list[ChanceEffect]] = {}
    for name, arm in pooled.contrasts.items():
        own = Curve.under(pooled, arm)
        gaps = {
            str(level): difference(quantile, bases[level], average)
            for level, quantile in own.quantiles().items()
            if level in bases
        }
        quantiles[name] = {level: gap for level, gap in gaps.items() if gap["low"] < gap["high"]}
        exceedances[name] = []
        for at in cuts:
            effect = average.interval(base.scores_at(at) - own.scores_at(at), base.unseen_at(at) + own.unseen_at(at))
            exceedances[name].append({"above": outcomes.values[at], **effect})
    return {"quantile_effects": quantiles, "chance_effects": exceedances}


def difference(own: Quantile, base: Quantile, average: Averager) -> Interval:
    """Return the difference of two quantiles, with Zou and Donner's (2008) interval, which keeps each one's skew."""
    first = average.moves(own.scores)
    second = average.moves(base.scores)
    # Quantiles that move in jumps do not move together as their CDFs do.
    correlation = 0.0
    if not (own.on_mass or base.on_mass):
        correlation = first @ second / max(float(np.linalg.norm(first) * np.linalg.norm(second)), 1e-300)

    def reach(own_end: Literal["low", "high"], base_end: Literal["low", "high"]) -> float:
        a = abs(own.interval[own_end] - own.interval["estimate"])
        b = abs(base.interval[base_end] - base.interval["estimate"])
        return np.sqrt(max(a * a + b * b - 2 * correlation * a * b, 0))

    estimate = own.interval["estimate"] - base.interval["estimate"]
    return between(average, estimate, estimate - reach("low", "high"), estimate + reach("high", "low"))


def between(average: Averager, estimate: float, low: float, high: float) -> Interval:
    """Return an interval with these ends, and the standard error that its width implies."""
    return {"estimate": estimate, "low": low, "high": high, "se": (high - low) / (2 * average.critical)}
