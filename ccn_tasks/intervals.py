"""Weighted means with 95% intervals that respect clusters."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypedDict

import numpy as np
from scipy import special

SIGNIFICANT = 0.05
LEAST_UNITS = 8  # the fewest clusters that an evaluation needs
MOST_SKEW = 0.4  # the cap on a mean's skewness. Past it, Hall's transformation flattens and the interval jumps


class Interval(TypedDict):
    """An estimate, the ends of its 95% interval, and its standard error."""

    estimate: float
    low: float
    high: float
    se: float


class Tested(Interval):
    """An `Interval` with a p-value for the hypothesis that the quantity is zero."""

    p: float


def clipped(interval: Interval, least: float, most: float) -> Interval:
    """Return the interval with its estimate and both ends clipped to [least, most]. The standard error is kept."""
    estimate, low, high = np.clip([interval["estimate"], interval["low"], interval["high"]], least, most).tolist()
    return {"estimate": estimate, "low": low, "high": high, "se": interval["se"]}


def scaled(interval: Interval, factor: float) -> Interval:
    """Return the estimate, interval and standard error of the quantity multiplied by `factor`."""
    low, high = sorted(factor * interval[end] for end in ("low", "high"))
    return {"estimate": factor * interval["estimate"], "low": low, "high": high, "se": abs(factor) * interval["se"]}


def fieller(top: float, bottom: float, covariance: np.ndarray, critical: float) -> Interval:
    """Return the ratio top / bottom, with Fieller's (1954) interval and the delta method's standard error.

    `covariance` is that of the two estimates, and `critical` is the t or normal critical value. The interval is the
    whole line if the denominator is not significantly different from zero.
    """
    bottom = bottom or 1e-300
    ratio = top / bottom
    # The ratios r for which top - r * bottom is within its margin of zero are those where a quadratic is negative.
    (constant, middle), (_, leading) = np.outer([top, bottom], [top, bottom]) - critical**2 * covariance
    ends = np.array([-np.inf, np.inf])
    if leading > 0:
        ends = (middle + np.sign(ends) * np.sqrt(max(middle**2 - constant * leading, 0))) / leading
    with np.errstate(over="ignore", invalid="ignore"):
        error = np.sqrt(np.maximum([1, -ratio] @ covariance @ [1, -ratio], 0)) / abs(bottom)
    return {"estimate": ratio, "low": float(ends[0]), "high": float(ends[1]), "se": float(error)}


def is_positive(interval: Interval, tries: int = 1) -> bool:
    """Whether the interval lies above zero after a Bonferroni correction for `tries` comparisons."""
    widening = special.ndtri(SIGNIFICANT / 2 / tries) / special.ndtri(SIGNIFICANT / 2)
    return bool(interval["estimate"] > widening * (interval["estimate"] - interval["low"]))


@dataclass(frozen=True)
class Averager:
    """Weighted means with cluster-robust intervals. Indexing selects rows.

    Rows that share a `unit` (a cluster, or one person's id) may err together.

    >>> average = Averager.of(np.ones(4), np.array([7, 7, 8, 8]))
    >>> interval = average.interval(np.array([1.0, 1.0, 3.0, 3.0]))
    >>> interval["estimate"], round(interval["se"], 6)
    (2.0, 1.0)
    """

    weight: np.ndarray
    unit: np.ndarray

    @classmethod
    def of(cls, weight: np.ndarray, keys: np.ndarray) -> "Averager":
        """Build an `Averager` from each row's weight, on any scale, and the key of its unit (its cluster or id)."""
        return cls(weight / weight.sum(), np.unique(keys, return_inverse=True)[1])

    def __getitem__(self, rows: np.ndarray) -> "Averager":
        return Averager.of(self.weight[rows], self.unit[rows])

    @cached_property
    def shares(self) -> np.ndarray:
        """Each unit's (cluster's) share of the total weight."""
        return np.bincount(self.unit, self.weight)

    @property
    def units(self) -> int:
        """The number of distinct units (clusters)."""
        return len(self.shares)

    @property
    def freedom(self) -> int:
        """The degrees of freedom of Student's t."""
        return max(self.units - 1, 1)

    @property
    def critical(self) -> float:
        """How many standard errors a 95% interval reaches to each side."""
        return float(special.stdtrit(self.freedom, 1 - SIGNIFICANT / 2))

    def mean(self, values: np.ndarray) -> float:
        """The weighted mean."""
        return float(self.weight @ values)

    def share(self, flags: np.ndarray) -> float:
        """Return the weighted share of rows that are flagged. It is exactly 1 if all are, with no rounding error."""
        return 1.0 if flags.all() else self.mean(flags)

    def moves(self, values: np.ndarray) -> np.ndarray:
        """Return each unit's jackknife influence on the mean, scaled so that the squares sum to the variance."""
        totals = np.bincount(self.unit, self.weight * (values - self.mean(values)))
        return totals / np.maximum(1 - self.shares, 1e-9) * np.sqrt(1 - 1 / self.units)

    def error(self, values: np.ndarray, unseen: np.ndarray | float = 0.0) -> float:
        """Return the jackknife standard error of the mean over units, or NaN if there is only one unit.

        `unseen` is any further variance of each row that its value does not show, as where overlap is poor.
        """
        return self._with_unseen(float(np.linalg.norm(self.moves(values))), unseen) if self.units > 1 else np.nan

    def interval(self, values: np.ndarray, unseen: np.ndarray | float = 0.0) -> Interval:
        """Return the weighted mean, its standard error and its 95% interval. `unseen` is extra variance per row."""
        return self.around(self.mean(values), self.error(values, unseen))

    def widened(self, interval: Interval, unseen: np.ndarray | float) -> Interval:
        """Return a mean's interval, widened for `unseen`: further variance of each row that its value does not show."""
        error = self._with_unseen(interval["se"], unseen)
        more = self.critical * (error - interval["se"])
        return interval | {"low": interval["low"] - more, "high": interval["high"] + more, "se": error}

    def _with_unseen(self, error: float, unseen: np.ndarray | float) -> float:
        return float(np.sqrt(error**2 + max(np.sum(self.weight**2 * unseen), 0.0)))

    def skewed_interval(self, values: np.ndarray) -> Interval:
        """Return the mean with a 95% interval corrected for skew (Hall, 1992), for when a few values dominate it."""
        symmetric = self.interval(values)
        if not symmetric["se"] > 0:
            return symmetric
        skew = np.clip(((self.moves(values) / symmetric["se"]) ** 3).sum(), -MOST_SKEW, MOST_SKEW)
        shifted = np.array([self.critical, -self.critical]) - skew / 6
        root = np.cbrt(1 + skew * shifted)
        low, high = symmetric["estimate"] - symmetric["se"] * 3 * shifted / (root**2 + root + 1)
        return symmetric | {"low": float(low), "high": float(high)}

    def around(self, estimate: float, error: float) -> Interval:
        """The 95% t interval for an estimate with this standard error."""
        margin = self.critical * error
        return {"estimate": estimate, "low": estimate - margin, "high": estimate + margin, "se": error}

    def p_above_zero(self, estimate: float, error: float) -> float:
        """Return the one-sided p-value for the quantity being above zero. It is 1 if the standard error is zero."""
        return float(special.stdtr(self.freedom, -estimate / error)) if error > 0 else 1.0

    def p_either_way(self, estimate: float, error: float) -> float:
        """Return the two-sided p-value of a t test that the quantity is zero."""
        return min(1.0, 2 * self.p_above_zero(abs(estimate), error))

    def ranked(self, values: np.ndarray, unseen: np.ndarray | float = 0.0) -> tuple[Interval, float]:
        """Return the interval and one-sided p-value of a mean that depends on a cross-fitted ranking of the rows.

        The variance is doubled. Each fold's rows train the other folds' rankings, which can double the true variance
        where there is no real signal.
        """
        estimate = self.mean(values)
        error = np.sqrt(2) * self.error(values, unseen)
        return self.around(estimate, error), self.p_above_zero(estimate, error)
