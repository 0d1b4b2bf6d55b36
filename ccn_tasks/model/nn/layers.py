"""Layers, written once for torch, NumPy and ONNX. Activations are (features, rows).

A layer is frozen. At rest its weights are NumPy arrays, and `optimiser.Weights` makes the copy that trains.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np

from ccn_tasks.arrays import A, Ops

Weight = Annotated[Any, "learned"]  # a field that training may change


@dataclass(frozen=True)
class Layer:
    """The base class of network layers. Fields annotated `Weight` are trainable, as are those of nested layers."""

    def map(self, change: Callable[[Any], Any]) -> Self:
        """Return a copy with `change` applied to each trainable weight array, in nested layers too."""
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
        """Return all the trainable weights, flattened into one float32 vector."""
        weights: list[np.ndarray] = []
        self.map(weights.append)
        return np.concatenate([weight.ravel() for weight in weights]).astype(np.float32)

    def holding(self, vector: A) -> Self:
        """Return a copy of this layer whose weights are views of the flat `vector`."""
        used = 0

        def view(weight: A) -> A:
            nonlocal used
            start = used
            used += int(np.prod(weight.shape))
            return vector[start:used].reshape(tuple(weight.shape))

        return self.map(view)

    def positions(self) -> Self:
        """Return a copy of this layer in which each weight is replaced by its index in the flat `vector()`."""
        return self.holding(np.arange(len(self.vector())))


@dataclass(frozen=True)
class Dense(Layer):
    """A fully connected layer, which computes weight @ x + bias."""

    weight: Weight  # (outputs, inputs)
    bias: Weight  # (outputs, 1)

    @classmethod
    def random(cls, rng: np.random.Generator, outputs: int, inputs: int, sd: float, bias_sd: float = 0.3) -> "Dense":
        return cls(rng.normal(0, sd, (outputs, inputs)), rng.normal(0, bias_sd, (outputs, 1)))

    @classmethod
    def zeros(cls, outputs: int, inputs: int) -> "Dense":
        return cls(np.zeros((outputs, inputs)), np.zeros((outputs, 1)))

    def __call__(self, xp: Ops[A], x: A) -> A:
        return xp.affine(self.weight, x, self.bias)


@dataclass(frozen=True)
class Piecewise(Layer):
    """A piecewise-linear embedding: each number gets a few curves that are straight between its quantiles."""

    steps: Weight  # (numbers, curves, pieces): how far a curve moves along each piece
    knots: np.ndarray  # (numbers, pieces + 1, 1). A number with fewer pieces repeats its last
    middle: np.ndarray  # the mean of the larger of the number and each knot

    NARROWEST = 0.01  # standard deviations: a steeper piece would be beyond single precision

    @classmethod
    def flat(cls, x: np.ndarray, curves: int, pieces: int) -> "Piecewise":
        """Return an embedding whose curves are all zero, with knots at the quantiles of x, which is (numbers, rows)."""
        distinct = [np.unique(np.quantile(row, np.linspace(0, 1, pieces + 1), method="lower")) for row in x]
        count = max(map(len, distinct))
        knots = np.array([np.pad(own, (0, count - len(own)), "edge") for own in distinct], np.float32)[..., None]
        middle = np.clip(x[:, None, :2000], knots, knots[:, -1:]).mean(2, keepdims=True)
        return cls(np.zeros((len(x), curves, count - 1)), knots, middle)

    def __call__(self, xp: Ops[A], x: A) -> A:
        """Embed (numbers, rows) as (numbers * curves, rows). Each curve is a sum of hinges, one at each knot."""
        own = xp.for_values([self.steps])
        bends = self.steps @ own.constant(self._bends, self.steps)
        centres = bends @ own.constant(self.middle, bends)
        hinges = xp.maximum(xp.minimum(x, self.knots[:, -1])[:, None], self.knots)
        return xp.affine(bends, hinges, -centres).reshape((bends.shape[0] * bends.shape[1], -1))

    @cached_property
    def _bends(self) -> np.ndarray:
        """(numbers, pieces, knots): how a step of one along each piece changes the slope at each knot."""
        widths = np.diff(self.knots, axis=1)
        return -np.diff(np.eye(self.knots.shape[1]), axis=0) * (widths > 0) / np.maximum(widths, self.NARROWEST)
