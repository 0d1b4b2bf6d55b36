"""The rank transform, which lets a learner treat a skewed feature as it does an even one."""

import numpy as np

LEVELS = np.linspace(0, 1, 33)
MOST_ROWS = 20_000


class Ranks:
    """Each feature's empirical CDF, from 0 to 1, interpolated between a few quantiles. Ties get their middle rank."""

    def __init__(self, x: np.ndarray) -> None:
        self._curves = []
        for quantiles in np.quantile(x[:MOST_ROWS], LEVELS, axis=0).T:
            values, which = np.unique(quantiles, return_inverse=True)
            self._curves.append((values, np.bincount(which, LEVELS) / np.bincount(which)))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Return each value's rank, from 0 to 1, within its feature. Input and result are both (rows, features)."""
        ranks = np.empty(x.shape, np.float32, order="F")
        for at, curve in enumerate(self._curves):
            ranks[:, at] = np.interp(x[:, at], *curve)
        return ranks


def takes_many_values(x: np.ndarray) -> np.ndarray:
    """Whether each feature has more than two values, so that a curve in it could fit better than a line.

    Zero does not count, since it is what an indicator holds for a category's unnamed levels.
    """
    few = x[:MOST_ROWS]
    return ((few > few.min(0)) & (few < few.max(0)) & (few != 0)).any(0)
