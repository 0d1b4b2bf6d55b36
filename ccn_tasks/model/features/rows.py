"""Training rows as arrays."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

LEAST_ARM_ROWS = 300  # that `head` keeps of each arm


@dataclass(frozen=True)
class Rows:
    """Every array has the rows on its first axis, in random order."""

    x: np.ndarray  # (rows, features)
    arm: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    fold: np.ndarray
    arms: int
    folds: int
    groups: tuple[tuple[int, ...], ...] = ()  # the indicators of each category, as positions among the features
    censored: np.ndarray | None = None  # the time that an outcome is known to exceed, or NaN. There y is only a guess
    entry: np.ndarray | None = None  # when follow-up began, if late for any. One who had the event by then has no row
    blend: np.ndarray | None = None  # (rows, arms): for a dose that lies between arms, each one's part in `design`

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: slice | np.ndarray) -> "Rows":
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        chosen: dict[str, Any] = {name: part[rows] for name, part in parts.items() if isinstance(part, np.ndarray)}
        return replace(self, **chosen)

    def head(self, count: int) -> "Rows":
        """The first `count` rows, and more where an arm would have few. Each arm keeps its share of weight."""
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
        """With more features, given as (features, rows)."""
        return replace(self, x=np.hstack([self.x, features.T.astype(np.float32)])) if len(features) else self

    def with_target(self, target: np.ndarray, weight: np.ndarray | None = None) -> "Rows":
        """A regression of another target on the features alone, as if every row had the same arm."""
        weight = self.weight if weight is None else weight
        return replace(self, y=target, weight=weight, arm=np.zeros_like(self.arm), arms=1, censored=None)

    def factual(self, by_arm: np.ndarray) -> np.ndarray:
        """From (..., arms, rows), each row's value under the arm that it had."""
        return by_arm[..., self.arm, np.arange(len(self))]

    @property
    def seed(self) -> int:
        """For a learner's random choices. It follows the first rows' folds, so each fit and each member has its own."""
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
        """(arms, rows)."""
        return (self.arm == np.arange(self.arms)[:, None]).astype(np.float32)

    @property
    def design(self) -> np.ndarray:
        """(1 + arms, rows): ones for what the arms share, then an indicator of each arm. One arm needs only ones."""
        ones = np.ones((1, len(self)), np.float32)
        return ones if self.arms == 1 else np.vstack([ones, self.indicators if self.blend is None else self.blend.T])

    @property
    def slope_sets(self) -> np.ndarray:
        """(sets, arms): each arm's share in each set of g's slopes. Arms have a set each, and doses share two."""
        along = np.linspace(0, 1, self.arms)
        return np.eye(self.arms) if self.blend is None else np.stack([1 - along, along])
