"""Training rows as arrays."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

LEAST_ARM_ROWS = 300  # that `head` keeps of each arm


@dataclass(frozen=True)
class Rows:
    """Encoded training rows, in random order. Every array has the rows on its first axis."""

    x: np.ndarray  # (rows, features)
    arm: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    fold: np.ndarray
    arms: int
    folds: int
    groups: tuple[tuple[int, ...], ...] = ()  # the indicators of each category, as positions among the features
    censored: np.ndarray | None = None  # the time that an outcome is known to exceed, or NaN. There y is only a guess
    entry: np.ndarray | None = None  # with late entry, when each row's follow-up began. Earlier events have no row
    blend: np.ndarray | None = None  # (rows, arms): for a dose that lies between arms, each one's part in `design`

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: slice | np.ndarray) -> "Rows":
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        chosen: dict[str, Any] = {name: part[rows] for name, part in parts.items() if isinstance(part, np.ndarray)}
        return replace(self, **chosen)

    def head(self, count: int) -> "Rows":
        """Return the first `count` rows, and more of any small arm, reweighted so that each arm keeps its share."""
        if count >= len(self):
            return self
        wanted = np.arange(len(self)) < count
        weight = self.weight.copy()
        for arm in np.unique(self.arm):
            own = np.flatnonzero(self.arm == arm)
            wanted[own[:LEAST_ARM_ROWS]] = True
            weight[own] *= len(own) / wanted[own].sum() * count / len(self)
        return replace(self, weight=weight)[wanted]

    def extended(self, features: np.ndarray) -> "Rows":
        """Return a copy with these features, given as (features, rows), appended to `x`."""
        return replace(self, x=np.hstack([self.x, features.T.astype(np.float32)])) if len(features) else self

    def with_target(self, target: np.ndarray, weight: np.ndarray | None = None) -> "Rows":
        """Return a copy with `target` as y and all rows in one arm, for a regression on the features alone."""
        weight = self.weight if weight is None else weight
        return replace(self, y=target, weight=weight, arm=np.zeros_like(self.arm), arms=1, censored=None)

    def factual(self, by_arm: np.ndarray) -> np.ndarray:
        """Select from values of shape (..., arms, rows) each row's value under its observed arm."""
        return by_arm[..., self.arm, np.arange(len(self))]

    @property
    def seed(self) -> int:
        """A random seed for a learner. It comes from the first rows' folds, so it differs between fits and members."""
        first = self.fold[:20]
        return int(first @ 4 ** np.arange(len(first)))

    @property
    def binary(self) -> bool:
        """Whether y holds zeros and ones, and nothing else."""
        return bool(self.y.min() == 0 and self.y.max() == 1 and (self.y == self.y.round()).all())

    @property
    def shares(self) -> np.ndarray:
        """Each arm's share of the weight."""
        return np.bincount(self.arm, self.weight, self.arms) / self.weight.sum()

    @property
    def indicators(self) -> np.ndarray:
        """The one-hot encoding of each row's arm, as (arms, rows)."""
        return (self.arm == np.arange(self.arms)[:, None]).astype(np.float32)

    @property
    def design(self) -> np.ndarray:
        """The (1 + arms, rows) design matrix: ones, then an indicator of each arm. With one arm, only the ones."""
        ones = np.ones((1, len(self)), np.float32)
        return ones if self.arms == 1 else np.vstack([ones, self.indicators if self.blend is None else self.blend.T])

    @property
    def slope_sets(self) -> np.ndarray:
        """Each arm's weight on each set of the network g's slopes, as (sets, arms). Doses interpolate two sets."""
        along = np.linspace(0, 1, self.arms)
        return np.eye(self.arms) if self.blend is None else np.stack([1 - along, along])
