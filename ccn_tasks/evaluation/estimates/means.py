"""Weighted means with 95% intervals that respect clusters."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

Interval = dict[str, float]
SIGNIFICANT = 0.05
MOST_SKEW = 0.4  # of a mean. Past this, Hall's transformation nears its flat point and the interval leaps


@dataclass(frozen=True)
class Averager:
    """Rows that share a `unit` (a cluster, or one person's id) may err together."""

    weight: np.ndarray
    unit: np.ndarray

    @classmethod
    def of(cls, weight: np.ndarray, keys: np.ndarray) -> "Averager":
        return cls(weight / weight.sum(), np.unique(keys, return_inverse=True)[1])

    def __getitem__(self, rows: np.ndarray) -> "Averager":
        return Averager.of(self.weight[rows], self.unit[rows])

    @cached_property
    def shares(self) -> np.ndarray:
        """Each unit's share of the weight."""
        return np.bincount(self.unit, self.weight)

    @property
    def units(self) -> int:
        return len(self.shares)

    @property
    def freedom(self) -> int:
        return max(self.units - 1, 1)

    @property
    def critical(self) -> float:
        """How many standard errors a 95% interval reaches to each side."""
        return float(special.stdtrit(self.freedom, 1 - SIGNIFICANT / 2))

    def mean(self, values: np.ndarray) -> float:
        return float(self.weight @ values)

    def share(self, flags: np.ndarray) -> float:
        """Exactly 1 where all rows are flagged, which a sum of weights need not be."""
        return 1.0 if flags.all() else self.mean(flags)

    def moves(self, values: np.ndarray) -> np.ndarray:
        """How far leaving out each unit moves the mean, scaled so that the squares sum to the jackknife's variance."""
        totals = np.bincount(self.unit, self.weight * (values - self.mean(values)))
        return totals / np.maximum(1 - self.shares, 1e-9) * np.sqrt(1 - 1 / self.units)

    def error(self, values: np.ndarray) -> float:
        """The standard error of the mean, by the jackknife over units."""
        return float(np.linalg.norm(self.moves(values))) if self.units > 1 else np.nan

    def interval(self, values: np.ndarray) -> Interval:
        return self.around(self.mean(values), self.error(values))

    def skewed_interval(self, values: np.ndarray) -> Interval:
        """For a mean that rests on a few far values. Hall's transformation takes the skew out of the t statistic."""
        found = self.interval(values)
        if not found["se"] > 0:
            return found
        skew = np.clip(((self.moves(values) / found["se"]) ** 3).sum(), -MOST_SKEW, MOST_SKEW)
        shifted = np.array([self.critical, -self.critical]) - skew / 6
        root = np.cbrt(1 + skew * shifted)
        low, high = found["estimate"] - found["se"] * 3 * shifted / (root**2 + root + 1)
        return found | {"low": float(low), "high": float(high)}

    def around(self, estimate: float, error: float) -> Interval:
        margin = self.critical * error
        return {"estimate": estimate, "low": estimate - margin, "high": estimate + margin, "se": error}

    def p_above_zero(self, estimate: float, error: float) -> float:
        """The one-sided p-value. An estimate that cannot vary is no evidence."""
        return float(special.stdtr(self.freedom, -estimate / error)) if error > 0 else 1.0

    def p_either_way(self, estimate: float, error: float) -> float:
        return min(1.0, 2 * self.p_above_zero(abs(estimate), error))

    def ranked(self, values: np.ndarray) -> tuple[Interval, float]:
        """The interval and one-sided p-value of a mean that rests on how the folds rank or sort their rows.

        Each fold trains the others' rankings, which with no real signal can double the variance.
        """
        estimate = self.mean(values)
        error = np.sqrt(2) * self.error(values)
        return self.around(estimate, error), self.p_above_zero(estimate, error)
