"""The array operations that formulas are written in.

Encoding, distributions and utilities are each written once, against this interface. With `NUMPY` they compute;
with `ccn_tasks.bundle.graph.Graph` the same code writes ONNX nodes.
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

    def ndtr(self, x: Array) -> Array:
        """The standard normal CDF."""
        if np.size(x) <= 20_000:  # importing SciPy takes longer than scoring a small cohort
            return 0.5 * np.asarray(_erfc(-x / math.sqrt(2)), dtype=np.float64)
        from scipy.special import ndtr

        return ndtr(x)


NUMPY = NumPy()
