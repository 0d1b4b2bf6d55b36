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
    """A basis function of one feature, such as a step, hinge or line: clip(slope * x[column] + shift, low, high)."""

    column: int
    slope: float
    shift: float
    low: float
    high: float

    @classmethod
    def step(cls, column: int, knot: float, sign: int) -> "Factor":
        """Return a steep step that is 1 above the knot and 0 below it, or the reverse if `sign` is negative."""
        return cls(column, sign * STEEP, 0.5 - sign * STEEP * knot, 0.0, 1.0)

    @classmethod
    def hinge(cls, column: int, knot: float, sign: int) -> "Factor":
        """Return the hinge max(0, x - knot), or max(0, knot - x) if `sign` is negative."""
        return cls(column, float(sign), -sign * knot, 0.0, OPEN)

    @classmethod
    def line(cls, column: int) -> "Factor":
        return cls(column, 1.0, 0.0, -OPEN, OPEN)

    def of(self, x: np.ndarray) -> np.ndarray:
        """Evaluate this factor on features of shape (rows, features), and return one value for each row."""
        return (self.slope * x[:, self.column] + self.shift).clip(self.low, self.high)


Product = tuple[Factor, ...]
ONE = Factor(0, 0.0, 1.0, 1.0, 1.0)


@dataclass(frozen=True)
class Products:
    """A layer of fixed basis functions, each a product of up to three factors, which are evaluated together."""

    factors: np.ndarray  # (the fields of `Factor`, order, products), padded with ones

    @classmethod
    def of(cls, products: Sequence[Product]) -> "Products":
        """Pack the products into one layer. Sort them by length first, since equally long neighbours are batched."""
        table = np.tile(np.array(ONE), (len(products), max(map(len, products), default=1), 1))
        for position, factors in enumerate(products):
            table[position, : len(factors)] = factors
        return cls(table.T.astype(np.float32))

    def __len__(self) -> int:
        return self.factors.shape[2]

    def __getitem__(self, which: np.ndarray) -> "Products":
        return Products(self.factors[..., which])

    def __call__(self, xp: Ops[A], x: A) -> list[A]:
        """Evaluate the products on (features, rows), and return a list of blocks of shape (products, rows)."""
        if not len(self):
            return []
        distinct, runs = self._plan
        slope, shift, low, high = (xp.constant(field[:, None], x) for field in distinct[1:])
        values = xp.clip(xp.take(x, distinct[0].astype(int)) * slope + shift, low, high)
        return [reduce(mul, (xp.take(values, at) for at in places)) for places in runs]

    @cached_property
    def _plan(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """The distinct factors, and for each run of equally long products the indices of its factors among those."""
        distinct, places = np.unique(self.factors.reshape(len(ONE), -1), axis=1, return_inverse=True)
        lengths = (self.factors != np.array(ONE)[:, None, None]).any(0).sum(0)
        runs = np.split(np.arange(len(self)), np.flatnonzero(np.diff(lengths)) + 1)
        return distinct, [places.reshape(self.factors.shape[1:])[: lengths[run[0]], run] for run in runs]


@dataclass(frozen=True)
class Units:
    """A layer of fixed hidden units: first tanh units, and then an exponential unit for each `ceiling`."""

    weight: np.ndarray  # (units, features)
    bias: np.ndarray  # (units, 1)
    ceiling: np.ndarray  # (exponentials, 1): the input at which each stops growing

    @classmethod
    def joined(cls, parts: Sequence["Units"], features: int) -> "Units":
        """Concatenate the parts' units into one layer of this many features. No part may mix tanh and exponentials."""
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
        """Return the units that the boolean mask `which` selects."""
        return Units(self.weight[which], self.bias[which], self.ceiling[which[len(self) - len(self.ceiling) :]])

    def __call__(self, xp: Ops[A], x: A) -> list[A]:
        """Evaluate the units on (features, rows), and return a list of blocks of shape (units, rows)."""
        if not len(self):
            return []
        bounded = len(self) - len(self.ceiling)
        inputs = xp.affine(self.weight, x, self.bias)
        blocks = [xp.tanh(inputs[:bounded])] if bounded else []
        return blocks + ([xp.exp(xp.minimum(inputs[bounded:], self.ceiling))] if len(self.ceiling) else [])
