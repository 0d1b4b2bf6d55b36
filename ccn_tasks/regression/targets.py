"""What the classical fits try to explain: the outcome on the latent scale, or its rank where atoms hold much of it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

KNOTS = 16


@dataclass(frozen=True)
class Target:
    latent: Callable[[np.ndarray], np.ndarray] | None
    grid: np.ndarray  # outcomes, sorted
    scores: np.ndarray  # the standardised rank of an outcome above the one before, and up to each of those

    @classmethod
    def of(cls, y: np.ndarray, latent: Callable[[np.ndarray], np.ndarray] | None) -> "Target":
        grid = np.unique([y.min(), *np.quantile(y, np.arange(1, KNOTS + 1) / KNOTS, method="lower")])
        grid = np.unique([*grid, y[y < y.max()].max()]) if (y == y.max()).sum() > 1 else grid
        counts = np.bincount(np.searchsorted(grid, y))
        ranks = counts.cumsum() - counts / 2
        ranks = ranks - np.average(ranks, weights=counts)
        return cls(latent, grid, ranks / np.sqrt(np.average(ranks**2, weights=counts)))

    @property
    def located(self) -> bool:
        return self.latent is not None

    def __call__(self, y: np.ndarray) -> np.ndarray:
        return self.scores[np.searchsorted(self.grid, y)] if self.latent is None else self.latent(y)

    def expected(self, cdf: np.ndarray) -> np.ndarray:
        """The mean rank, from a CDF at all but the last point of the grid, as (points, rows)."""
        return self.scores[-1] - np.diff(self.scores) @ cdf
