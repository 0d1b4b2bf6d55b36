"""The array operations that formulas are written in.

Encoding, networks, distributions and utilities are each written once, against this interface. With `NUMPY` they
compute, with `ccn_tasks.model.tensors.TORCH` they train, and with `ccn_tasks.bundle.graph.Graph` they write ONNX nodes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Array = Any  # a NumPy array, or a tensor of a graph being written
Ops = Any  # `NUMPY` or a `Graph`

_erfc = np.frompyfunc(math.erfc, 1, 1)


class NumPy:
    abs = np.abs
    asinh = np.arcsinh
    concatenate = staticmethod(np.concatenate)
    exp = np.exp
    floor = np.floor
    isfinite = np.isfinite
    isnan = np.isnan
    log = np.log
    maximum = np.maximum
    minimum = np.minimum
    power = np.power
    sqrt = np.sqrt
    stack = staticmethod(np.stack)
    where = staticmethod(np.where)
    clip = staticmethod(np.clip)
    equal = np.equal
    resolution = 1e-14  # the least difference between probabilities that can be trusted

    def for_values(self, values: Sequence[Array]) -> Ops:
        """The operations to use on these values. A graph hands constants back to NumPy."""
        return self

    def constant(self, value: Any, like: Array = None) -> Array:
        return np.asarray(value, dtype=np.float64)

    def double(self, x: Array) -> Array:
        return np.asarray(x, dtype=np.float64)

    def single(self, x: Array) -> Array:
        """Allow single precision from here on. NumPy keeps double; a graph takes the speed."""
        return self.double(x)

    def nan_to_zero(self, x: Array) -> Array:
        return np.where(np.isnan(x), 0.0, x)

    def sum(self, x: Array, axis: int) -> Array:
        return x.sum(axis)

    def max(self, x: Array, axis: int) -> Array:
        return x.max(axis)

    def argmax(self, x: Array, axis: int) -> Array:
        return x.argmax(axis)

    def take(self, x: Array, indices: Sequence[int]) -> Array:
        return x[list(indices)]

    def cumsum(self, x: Array, axis: int) -> Array:
        return x.cumsum(axis)

    def iterate(self, step: Callable[..., tuple[Array, list[Array]]], state: list[Array], most: int) -> list[Array]:
        """Repeat a step, which gives whether each row is unsettled and the next state, until every row has settled."""
        for _ in range(most):
            unsettled, state = step(*state)
            if not unsettled.any():
                break
        return state

    def tanh(self, x: Array) -> Array:
        return np.tanh(x)

    def sigmoid(self, x: Array) -> Array:
        return 0.5 + 0.5 * np.tanh(0.5 * x)

    def elu(self, x: Array) -> Array:
        return np.maximum(x, np.expm1(np.minimum(x, 0.0)))

    def silu(self, x: Array) -> Array:
        return x * self.sigmoid(x)

    def softmax(self, logits: Array) -> Array:
        """Over axis 1."""
        odds = np.exp(np.clip(logits - logits.max(1, keepdims=True), -80.0, 0.0))
        return odds / odds.sum(1, keepdims=True)

    def sort(self, x: Array) -> Array:
        """Along the first axis."""
        return np.sort(x, 0)

    def split(self, x: Array, sizes: Sequence[int], axis: int) -> list[Array]:
        return np.split(x, np.cumsum(sizes)[:-1], axis)

    def affine(self, weight: Array, x: Array, bias: Array = None) -> Array:
        """`weight @ x + bias`. Every member reads an x that has no axis of members."""
        return weight @ x if bias is None else weight @ x + bias

    def gather(self, table: Array, index: Array) -> Array:
        """A table's last axis at these indices, where -1 is its end."""
        return self.double(table[..., index])

    def indices(self, value: Any, like: Array = None) -> Array:
        return np.asarray(value, dtype=np.int64)

    def lookup(self, x: Array, known: np.ndarray) -> Array:
        """The position of each value's whole part among the sorted whole numbers `known`, or -1."""
        at = np.minimum(np.searchsorted(known, np.trunc(x)), len(known) - 1)
        return np.where(known[at] == np.trunc(x), at, -1)

    def ndtr(self, x: Array) -> Array:
        """The standard normal CDF."""
        if np.size(x) <= 20_000:  # importing SciPy takes longer than scoring a small cohort
            return 0.5 * np.asarray(_erfc(-x / math.sqrt(2)), dtype=np.float64)
        from scipy.special import ndtr

        return ndtr(x)


NUMPY = NumPy()
