"""Layers, written once for torch, NumPy and ONNX. Activations are (members, features, rows).

A layer is frozen. At rest its weights are NumPy arrays, and `optimiser.Weights` makes the copy that trains.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Self

import numpy as np

from ccn_tasks.arrays import A, Ops

Weight = Annotated[Any, "learned"]  # a field that training may change


@dataclass(frozen=True)
class Layer:
    def map(self, change: Callable[[Any], Any]) -> Self:
        """A copy with each weight changed, in inner layers too."""
        changed: dict[str, Any] = {}
        for each in fields(self):
            value = getattr(self, each.name)
            if isinstance(value, Layer):
                changed[each.name] = value.map(change)
            elif isinstance(value, tuple) and all(isinstance(part, Layer) for part in value):
                changed[each.name] = tuple(part.map(change) for part in value)
            elif each.type is Weight and value is not None:
                changed[each.name] = change(value)
        return replace(self, **changed)

    def vector(self) -> np.ndarray:
        """Every weight, end to end."""
        found: list[np.ndarray] = []
        self.map(found.append)
        return np.concatenate([weight.ravel() for weight in found]).astype(np.float32)

    def holding(self, vector: A) -> Self:
        """The same layer, with views of this vector for its weights."""
        used = 0

        def view(weight: A) -> A:
            nonlocal used
            start, used = used, used + int(np.prod(weight.shape))
            return vector[start:used].reshape(tuple(weight.shape))

        return self.map(view)

    def positions(self) -> Self:
        """The same layer, with each weight's place in `vector` for its value."""
        return self.holding(np.arange(len(self.vector())))


@dataclass(frozen=True)
class Dense(Layer):
    weight: Weight  # (members, outputs, inputs)
    bias: Weight  # (members, outputs, 1)

    @classmethod
    def random(cls, rng: np.random.Generator, shape: tuple[int, int, int], sd: float, bias_sd: float) -> "Dense":
        return cls(rng.normal(0, sd, shape), rng.normal(0, bias_sd, (*shape[:2], 1)))

    def __call__(self, xp: Ops[A], x: A) -> A:
        return xp.affine(self.weight, x, self.bias)


@dataclass(frozen=True)
class Piecewise(Layer):
    """Embeds each number as a curve that is straight between its quantiles, and flat beyond the outer ones."""

    steps: Weight  # (members, numbers, size, pieces): how far the curve moves along each piece
    low: np.ndarray  # (numbers, pieces, 1)
    high: np.ndarray
    middle: np.ndarray  # the mean of a number once it is clipped to the piece

    NARROWEST = 0.01  # standard deviations: a steeper piece would be beyond single precision

    @classmethod
    def blank(cls, x: np.ndarray, members: int, size: int, pieces: int) -> "Piecewise":
        """For numbers of shape (numbers, rows)."""
        knots = [np.unique(np.quantile(row, np.linspace(0, 1, pieces + 1), method="lower")) for row in x]
        low, high = np.zeros((2, len(x), max(map(len, knots)) - 1, 1), np.float32)
        for at, own in enumerate(knots):
            low[at, : len(own) - 1, 0] = own[:-1]
            high[at, : len(own) - 1, 0] = own[1:]
        middle = np.clip(x[:, None, :2000], low, high).mean(2, keepdims=True)
        return cls(np.zeros((members, len(x), size, low.shape[1])), low, high, middle)

    def __call__(self, xp: Ops[A], x: A) -> A:
        own = xp.for_values([self.steps])
        slopes = self.steps * own.constant(1 / np.maximum(self.high - self.low, self.NARROWEST).mT, self.steps)
        curves = xp.affine(
            slopes, xp.clip(x[:, :, None], self.low, self.high), -(slopes @ own.constant(self.middle, slopes))
        )
        return curves.reshape((slopes.shape[0], slopes.shape[1] * slopes.shape[2], -1))


@dataclass(frozen=True)
class Ranks:
    """Some features' places among the training rows."""

    columns: np.ndarray
    curves: Piecewise

    PIECES, STRAIGHT = 12, 0.99  # a feature that has this correlation with its rank needs none

    @classmethod
    def learn(cls, x: np.ndarray, among: np.ndarray) -> "Ranks | None":
        """For features of shape (rows, features)."""
        ordered = {at: np.sort(x[:, at]) for at in among}

        def rank(at: int, values: np.ndarray) -> np.ndarray:
            return (ordered[at].searchsorted(values) + ordered[at].searchsorted(values, "right")) / (2 * len(x))

        columns = [at for at in among if np.corrcoef(ordered[at], rank(at, ordered[at]))[0, 1] < cls.STRAIGHT]
        if not columns:
            return None
        blank = Piecewise.blank(x[:, columns].T, 1, 1, cls.PIECES)
        steps = [rank(at, high) - rank(at, low) for at, low, high in zip(columns, blank.low, blank.high, strict=True)]
        return cls(np.array(columns), replace(blank, steps=np.array(steps).mT[None]))

    def __call__(self, xp: Ops[A], x: A) -> A:
        return self.curves(xp, xp.take(x, self.columns)[None])[0]


@dataclass(frozen=True)
class Embedding(Layer):
    """A vector for each level of each category. Each category's first is for the levels that it does not name."""

    table: Weight  # (members, size, levels)
    starts: np.ndarray  # (categories, 1)

    @classmethod
    def blank(cls, codes: np.ndarray, members: int, size: int) -> "Embedding":
        """For codes of shape (categories, rows)."""
        edges = np.cumsum([0, *(codes.max(1) + 2)])
        return cls(np.zeros((members, size, edges[-1])), edges[:-1, None] + 1)

    def __call__(self, xp: Ops[A], codes: A) -> A:
        """`codes` is (members or 1, categories, rows)."""
        members, size, _ = self.table.shape
        index = codes + xp.indices(self.starts, codes)
        return xp.gather(self.table, index).reshape((members, size * len(self.starts), -1))
