"""Training rows as arrays."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Rows:
    """Every array has the rows on its first axis, in random order. A row of weight one holds one row's evidence."""

    x: np.ndarray  # (rows, features)
    arm: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    fold: np.ndarray
    arms: int
    folds: int
    codes: np.ndarray | None = None  # (rows, categories): each one's level, or -1
    e: np.ndarray | None = None  # (rows, arms): the propensities
    known: np.ndarray | None = None  # (rows, arms): those that the study recorded, or NaN
    base: np.ndarray | None = None  # (rows, outputs): what a baseline that never saw the row says of its outcome
    censored: np.ndarray | None = None  # the time that an outcome is known to exceed, or NaN. There y is only a guess

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: slice | np.ndarray) -> "Rows":
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        chosen: dict[str, Any] = {name: part[rows] for name, part in parts.items() if isinstance(part, np.ndarray)}
        return replace(self, **chosen)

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

    def extended(self, features: np.ndarray) -> "Rows":
        """With more features, given as (features, rows)."""
        return replace(self, x=np.hstack([self.x, features.T.astype(np.float32)])) if len(features) else self

    def own(self, by_member: np.ndarray | list[np.ndarray]) -> np.ndarray:
        """From (members, rows), each row's value under the member that never saw it."""
        return np.asarray(by_member)[self.fold, np.arange(len(self))]

    @property
    def shares(self) -> np.ndarray:
        return np.bincount(self.arm, self.weight, self.arms) / self.weight.sum()

    @property
    def indicators(self) -> np.ndarray:
        """(arms, rows)."""
        return (self.arm == np.arange(self.arms)[:, None]).astype(np.float32)

    @property
    def design(self) -> np.ndarray:
        """(1 + arms, rows): ones for what the arms share, then an indicator of each arm.

        On a baseline the indicators are less the propensities, so that its errors cannot pass for an effect.
        """
        given = self.indicators if self.base is None or self.e is None else self.indicators - self.e.T
        return np.vstack([np.ones(len(self)), given]).astype(np.float32)
