"""Basis functions that learners find, and that a distilled network holds as layers with no weights to train."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import mul
from typing import NamedTuple

import numpy as np

from ccn_tasks.arrays import A, Ops

STEEP = 200.0  # the slope of a step
OPEN = 1e4  # stands for no limit


class Factor(NamedTuple):
    """clip(slope * x[column] + shift, low, high)."""

    column: int
    slope: float
    shift: float
    low: float
    high: float

    @classmethod
    def step(cls, column: int, knot: float, sign: int) -> "Factor":
        """One above the knot, or with a negative sign below it."""
        return cls(column, sign * STEEP, 0.5 - sign * STEEP * knot, 0.0, 1.0)

    @classmethod
    def hinge(cls, column: int, knot: float, sign: int) -> "Factor":
        """The distance above the knot, or with a negative sign below it."""
        return cls(column, float(sign), -sign * knot, 0.0, OPEN)

    @classmethod
    def line(cls, column: int) -> "Factor":
        return cls(column, 1.0, 0.0, -OPEN, OPEN)

    def of(self, x: np.ndarray) -> np.ndarray:
        """For features of shape (rows, features)."""
        return np.clip(self.slope * x[:, self.column] + self.shift, self.low, self.high)


Product = tuple[Factor, ...]
ONE = Factor(0, 0.0, 1.0, 1.0, 1.0)


@dataclass(frozen=True)
class Products:
    """Products of up to three factors, all worked out at once."""

    factors: np.ndarray  # (the fields of `Factor`, order, products), padded with ones

    @classmethod
    def of(cls, products: Sequence[Product]) -> "Products":
        """Runs of equally long products are computed together, so the caller does well to sort them by length."""
        table = np.tile(np.array(ONE), (len(products), max(map(len, products), default=1), 1))
        for position, factors in enumerate(products):
            table[position, : len(factors)] = factors
        return cls(table.T.astype(np.float32))

    def __len__(self) -> int:
        return self.factors.shape[2]

    def __getitem__(self, which: np.ndarray) -> "Products":
        return Products(self.factors[..., which])

    def __call__(self, xp: Ops[A], x: A) -> list[A]:
        """Blocks of shape (products, rows), for features of shape (features, rows)."""
        if not len(self):
            return []
        distinct, runs = self._plan
        slope, shift, low, high = (xp.constant(field[:, None], x) for field in distinct[1:])
        values = xp.clip(xp.take(x, distinct[0].astype(int)) * slope + shift, low, high)
        return [reduce(mul, (xp.take(values, at) for at in places)) for places in runs]

    @cached_property
    def _plan(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """The distinct factors, and for each run of products the positions of its factors among those."""
        distinct, places = np.unique(self.factors.reshape(len(ONE), -1), axis=1, return_inverse=True)
        lengths = (self.factors != np.array(ONE)[:, None, None]).any(0).sum(0)
        runs = np.split(np.arange(len(self)), np.flatnonzero(np.diff(lengths)) + 1)
        return distinct, [places.reshape(self.factors.shape[1:])[: lengths[run[0]], run] for run in runs]


@dataclass(frozen=True)
class Units:
    """Hidden units. The first are tanh, and the last are exponentials, one for each `ceiling`."""

    weight: np.ndarray  # (units, features)
    bias: np.ndarray  # (units, 1)
    ceiling: np.ndarray  # (exponentials, 1): the input at which each stops growing

    @classmethod
    def joined(cls, parts: Sequence["Units"], features: int) -> "Units":
        """All their units. Each part has one kind, and may read fewer features."""
        parts = sorted(parts, key=lambda part: len(part.ceiling))
        weights = [np.pad(part.weight, ((0, 0), (0, features - part.weight.shape[1]))) for part in parts]
        return cls(
            np.vstack([np.empty((0, features)), *weights]),
            np.vstack([np.empty((0, 1)), *(part.bias for part in parts)]),
            np.vstack([np.empty((0, 1)), *(part.ceiling for part in parts)]),
        )

    def __len__(self) -> int:
        return len(self.bias)

    def __getitem__(self, which: np.ndarray) -> "Units":
        """`which` is a mask."""
        return Units(self.weight[which], self.bias[which], self.ceiling[which[len(self) - len(self.ceiling) :]])

    def __call__(self, xp: Ops[A], x: A) -> list[A]:
        """Blocks of shape (units, rows), for features of shape (features, rows)."""
        if not len(self):
            return []
        bounded = len(self) - len(self.ceiling)
        inputs = xp.affine(self.weight, x, self.bias)
        blocks = [xp.tanh(inputs[:bounded])] if bounded else []
        return blocks + ([xp.exp(xp.minimum(inputs[bounded:], self.ceiling))] if len(self.ceiling) else [])
