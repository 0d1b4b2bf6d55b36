"""Weighted means with 95% intervals that respect clusters."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

Interval = dict[str, float]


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

    def mean(self, values: np.ndarray) -> float:
        return float(self.weight @ values)

    def error(self, values: np.ndarray) -> float:
        """The standard error of the mean, by the jackknife over units."""
        totals, shares = (
            np.bincount(self.unit, self.weight * (values - self.mean(values))),
            np.bincount(self.unit, self.weight),
        )
        if len(totals) < 2:
            return np.nan
        return float(np.sqrt(((totals / np.maximum(1 - shares, 1e-9)) ** 2).sum() * (1 - 1 / len(totals))))

    def interval(self, values: np.ndarray) -> Interval:
        return self.around(self.mean(values), self.error(values))

    def around(self, estimate: float, error: float) -> Interval:
        margin = float(stats.t.ppf(0.975, max(self.unit.max(), 1))) * error
        return {"estimate": estimate, "low": estimate - margin, "high": estimate + margin, "se": error}
