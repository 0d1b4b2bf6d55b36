"""Steps, hinges and their products: the numeric embedding that lets a small network follow sharp structure.

A term is a product of up to three factors, each `clip(slope * x[column] + shift, low, high)`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import mul
from typing import NamedTuple

import numpy as np

from ccn_tasks.arrays import A, Ops


class Factor(NamedTuple):
    column: int
    slope: float
    shift: float
    low: float
    high: float

    def of(self, x: np.ndarray) -> np.ndarray:
        return np.clip(self.slope * x[:, self.column] + self.shift, self.low, self.high)


ONE = Factor(0, 0.0, 1.0, 1.0, 1.0)


class Term(NamedTuple):
    row: int  # of the design: 0 if the term acts in every arm
    factors: tuple[Factor, ...]

    def of(self, x: np.ndarray, design: np.ndarray) -> np.ndarray:
        return reduce(mul, (factor.of(x) for factor in self.factors), design[self.row])


@dataclass(frozen=True)
class Expansion:
    """Chosen terms and their least-squares coefficients. The first terms are the arms' intercepts."""

    terms: list[Term]
    coefficients: np.ndarray

    def predict(self, x: np.ndarray, design: np.ndarray) -> np.ndarray:
        return self.coefficients @ np.stack([term.of(x, design) for term in self.terms])

    def relevance(self, x: np.ndarray, design: np.ndarray) -> np.ndarray:
        """For each column, the spread of the terms that read it."""
        squares = np.zeros(x.shape[1])
        for term, coefficient in zip(self.terms, self.coefficients, strict=True):
            squares[[factor.column for factor in term.factors]] += coefficient**2 * term.of(x, design).var()
        return np.sqrt(squares)

    @property
    def products(self) -> list[tuple[Factor, ...]]:
        return list(dict.fromkeys(term.factors for term in self.terms if term.factors))


@dataclass(frozen=True)
class Terms:
    """Products of factors, as a layer with no weights."""

    factors: np.ndarray  # (the fields of `Factor`, order, terms), padded with ones

    @classmethod
    def of(cls, products: Sequence[tuple[Factor, ...]]) -> "Terms":
        """Runs of equally long products are computed together, so the caller does well to sort them by length."""
        table = np.tile(np.array(ONE), (len(products), max(map(len, products), default=1), 1))
        for position, factors in enumerate(products):
            table[position, : len(factors)] = factors
        return cls(table.T.astype(np.float32))

    def __len__(self) -> int:
        return self.factors.shape[2]

    def __getitem__(self, which: np.ndarray) -> "Terms":
        return Terms(self.factors[..., which])

    def __call__(self, xp: Ops[A], x: A) -> A:
        """The features, (features, rows), and after them the terms."""
        if not len(self):
            return x
        distinct, runs = self._plan
        slope, shift, low, high = (xp.constant(field[:, None], x) for field in distinct[1:])
        values = xp.clip(xp.take(x, distinct[0].astype(int)) * slope + shift, low, high)
        return xp.concatenate([x, *(reduce(mul, (xp.take(values, at) for at in places)) for places in runs)])

    @cached_property
    def _plan(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """The distinct factors, and for each run of terms the positions of its factors among those."""
        distinct, places = np.unique(self.factors.reshape(len(ONE), -1), axis=1, return_inverse=True)
        lengths = (self.factors != np.array(ONE)[:, None, None]).any(0).sum(0)
        runs = np.split(np.arange(len(self)), np.flatnonzero(np.diff(lengths)) + 1)
        return distinct, [places.reshape(self.factors.shape[1:])[: lengths[run[0]], run] for run in runs]
