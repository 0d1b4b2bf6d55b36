"""Training rows as arrays."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Rows:
    """Encoded covariates (rows, features), and for each row its arm's index, outcome, weight and fold."""

    x: np.ndarray
    arm: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    fold: np.ndarray
    arms: int
    folds: int

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: slice | np.ndarray) -> "Rows":
        parts = (self.x, self.arm, self.y, self.weight, self.fold)
        x, arm, y, weight, fold = (part[rows] for part in parts)
        return Rows(x, arm, y, weight, fold, self.arms, self.folds)

    def head(self, count: int) -> "Rows":
        """The first `count` rows, and more where an arm would otherwise have fewer than a few hundred."""
        if count >= len(self):
            return self
        wanted = np.arange(len(self)) < count
        weight = self.weight.copy()
        for arm in range(self.arms):
            own = np.flatnonzero(self.arm == arm)
            wanted[own[:300]] = True
            weight[own] *= len(own) / wanted[own].sum() * count / len(self)
        return replace(self, weight=weight)[wanted]

    @property
    def design(self) -> np.ndarray:
        """(1 + arms, rows): ones for what the arms share, then an indicator of each arm."""
        return np.vstack([np.ones(len(self)), self.arm == np.arange(self.arms)[:, None]]).astype(np.float32)
