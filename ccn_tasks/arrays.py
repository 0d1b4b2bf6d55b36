"""The array types and operations that formulas are written in.

Encoding, networks, distributions and utilities are each written once, against `Array` and `Ops`. With `NUMPY` they
compute, with torch's operations they train, and with `ccn_tasks.bundle.graph.Graph` they write ONNX nodes.

>>> def softplus(xp: Ops, x: Array) -> Array:
...     return xp.log(1.0 + xp.exp(x))
>>> softplus(NUMPY, np.array([0.0, 10.0])).round(3)
array([ 0.693, 10.   ])
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeVar

import numpy as np


class Array(Protocol):
    """The operators that a formula may use on a NumPy array, a torch tensor, or a tensor of an ONNX graph.

    The other side of an operator is an array of the same kind, a NumPy array or a number.
    """

    @property
    def shape(self) -> Sequence[int]: ...
    def reshape(self, shape: Sequence[int], /) -> Self: ...
    def __getitem__(self, index: Any, /) -> Self: ...
    def __neg__(self) -> Self: ...
    def __add__(self, other: Any, /) -> Self: ...
    def __radd__(self, other: Any, /) -> Self: ...
    def __sub__(self, other: Any, /) -> Self: ...
    def __rsub__(self, other: Any, /) -> Self: ...
    def __mul__(self, other: Any, /) -> Self: ...
    def __rmul__(self, other: Any, /) -> Self: ...
    def __truediv__(self, other: Any, /) -> Self: ...
    def __rtruediv__(self, other: Any, /) -> Self: ...
    def __matmul__(self, other: Any, /) -> Self: ...
    def __lt__(self, other: Any, /) -> Any: ...
    def __le__(self, other: Any, /) -> Any: ...
    def __gt__(self, other: Any, /) -> Any: ...
    def __ge__(self, other: Any, /) -> Any: ...
    def __and__(self, other: Any, /) -> Any: ...
    def __or__(self, other: Any, /) -> Any: ...


A = TypeVar("A", bound=Array)
Constant = np.ndarray | float  # may stand beside an array of any backend
Operand = Array | float  # a number stands for the same value everywhere


class Ops(Protocol[A]):
    """The array operations that NumPy, torch and ONNX graphs all provide. Training can differentiate through them.

    `Ops[np.ndarray]` and `Ops[torch.Tensor]` say which arrays they give. A bare `Ops` stands for any backend. Most
    are named as in NumPy, and take their arguments by position.
    """

    def for_values(self, values: Sequence[Any], /) -> "Ops":
        """Return the operations to use on these values: NumPy's if all are constants, and else this backend's."""

    def constant(self, value: Any, like: Any = None, /) -> A:
        """Convert numbers to this backend's array, in the precision of `like`, or else in double precision."""

    def indices(self, value: Any, like: Any, /) -> A:
        """Convert whole numbers to an array that can be added to the index array `like`."""

    def double(self, x: A, /) -> A:
        """Convert x to double precision. True becomes 1 and false becomes 0."""

    def single(self, x: A, /) -> A:
        """Convert x to single precision for speed, except with NumPy, which keeps double precision."""

    def abs(self, x: A, /) -> A: ...
    def exp(self, x: A, /) -> A: ...
    def log(self, x: A, /) -> A: ...
    def sqrt(self, x: A, /) -> A: ...
    def tanh(self, x: A, /) -> A: ...
    def sigmoid(self, x: A, /) -> A: ...
    def elu(self, x: A, /) -> A: ...
    def silu(self, x: A, /) -> A: ...
    def maximum(self, x: A, low: A | Constant, /) -> A: ...
    def minimum(self, x: A, high: A | Constant, /) -> A: ...
    def clip(self, x: A, low: A | Constant, high: A | Constant, /) -> A: ...
    def sum(self, x: A, axis: int, /) -> A: ...
    def concatenate(self, parts: Sequence[A], axis: int = 0, /) -> A: ...

    def ndtr(self, x: A, /) -> A:
        """The standard normal CDF."""

    def softmax(self, logits: A, /) -> A:
        """Return the softmax over axis 1."""

    def split(self, x: A, sizes: list[int], axis: int, /) -> Sequence[A]:
        """Split x along the axis into pieces of these sizes."""

    def take(self, x: A, indices: Sequence[int] | np.ndarray, /) -> A:
        """Select the entries of x at these indices along its first axis."""

    def affine(self, weight: Any, x: A, bias: Any = None, /) -> A:
        """Return `weight @ x + bias`. If only `weight` has an axis of ensemble members, they all read the same x."""

    def gather(self, table: Any, index: A, /) -> A:
        """Select the entries at these indices along the table's last axis. The index -1 selects the last entry."""


class InferenceOps(Ops[A], Protocol[A]):
    """`Ops` plus the operations that only NumPy and ONNX graphs provide, for encoding covariates and scoring."""

    resolution: float  # the least difference between probabilities that can be trusted

    def for_values(self, values: Sequence[Any], /) -> "InferenceOps": ...
    def asinh(self, x: A, /) -> A: ...
    def floor(self, x: A, /) -> A: ...
    def power(self, x: A, exponent: A | Constant, /) -> A: ...
    def equal(self, x: A, other: A | Constant, /) -> A: ...
    def isfinite(self, x: A, /) -> A: ...
    def isnan(self, x: A, /) -> A: ...
    def nan_to_zero(self, x: A, /) -> A: ...
    def where(self, condition: A, yes: A | Constant, no: A | Constant, /) -> A: ...
    def max(self, x: A, axis: int, /) -> A: ...
    def argmax(self, x: A, axis: int, /) -> A: ...
    def cumsum(self, x: A, axis: int, /) -> A: ...
    def stack(self, parts: Sequence[A], /) -> A: ...

    def sort(self, x: A, /) -> A:
        """Sort x along its first axis."""

    def lookup(self, x: A, known: np.ndarray, /) -> A:
        """The position of each value's whole part among the sorted whole numbers `known`, or -1."""

    def iterate(self, step: Callable[..., tuple[Any, list[A]]], state: list[A], most: int, /) -> list[A]:
        """Apply `step` to the state until every row has converged, at most `most` times, and return the state.

        `step` returns a mask of the rows that have not converged, and the next state.
        """


_erfc = np.frompyfunc(math.erfc, 1, 1)


class NumPy:
    """The NumPy backend of `InferenceOps`, which computes eagerly and in double precision."""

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
    tanh = np.tanh
    stack = staticmethod(np.stack)
    equal = np.equal
    resolution = 1e-14

    def for_values(self, values: Sequence[Any]) -> InferenceOps:
        return self

    def constant(self, value: Any, like: Any = None) -> np.ndarray:
        return np.asarray(value, dtype=np.float64)

    def double(self, x: Constant) -> np.ndarray:
        return np.asarray(x, dtype=np.float64)

    def single(self, x: Constant) -> np.ndarray:
        return self.double(x)

    def where(self, condition: np.ndarray, yes: Constant, no: Constant) -> np.ndarray:
        return np.where(condition, yes, no)

    def clip(self, x: np.ndarray, low: Constant, high: Constant) -> np.ndarray:
        return np.clip(x, low, high)

    def nan_to_zero(self, x: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(x), 0.0, x)

    def sum(self, x: np.ndarray, axis: int) -> np.ndarray:
        return x.sum(axis)

    def max(self, x: np.ndarray, axis: int) -> np.ndarray:
        return x.max(axis)

    def argmax(self, x: np.ndarray, axis: int) -> np.ndarray:
        return x.argmax(axis)

    def take(self, x: np.ndarray, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        return x[list(indices)]

    def cumsum(self, x: np.ndarray, axis: int) -> np.ndarray:
        return x.cumsum(axis)

    def iterate(
        self, step: Callable[..., tuple[np.ndarray, list[np.ndarray]]], state: list[np.ndarray], most: int
    ) -> list[np.ndarray]:
        for _ in range(most):
            unsettled, state = step(*state)
            if not unsettled.any():
                break
        return state

    def sigmoid(self, x: np.ndarray) -> np.ndarray:
        return 0.5 + 0.5 * np.tanh(0.5 * x)

    def elu(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(x, np.expm1(np.minimum(x, 0.0)))

    def silu(self, x: np.ndarray) -> np.ndarray:
        return x * self.sigmoid(x)

    def softmax(self, logits: np.ndarray) -> np.ndarray:
        odds = np.exp(np.clip(logits - logits.max(1, keepdims=True), -80.0, 0.0))
        return odds / odds.sum(1, keepdims=True)

    def sort(self, x: np.ndarray) -> np.ndarray:
        return np.sort(x, 0)

    def split(self, x: np.ndarray, sizes: Sequence[int], axis: int) -> list[np.ndarray]:
        return np.split(x, np.cumsum(sizes)[:-1], axis)

    def affine(self, weight: np.ndarray, x: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        return weight @ x if bias is None else weight @ x + bias

    def gather(self, table: np.ndarray, index: np.ndarray) -> np.ndarray:
        return self.double(table[..., index])

    def indices(self, value: Any, like: Any = None) -> np.ndarray:
        return np.asarray(value, dtype=np.int64)

    def lookup(self, x: np.ndarray, known: np.ndarray) -> np.ndarray:
        at = np.minimum(np.searchsorted(known, np.trunc(x)), len(known) - 1)
        return np.where(known[at] == np.trunc(x), at, -1)

    def ndtr(self, x: np.ndarray) -> np.ndarray:
        if np.size(x) <= 20_000:  # importing SciPy takes longer than scoring a small cohort
            return 0.5 * np.asarray(_erfc(-x / math.sqrt(2)), dtype=np.float64)
        from scipy.special import ndtr

        return ndtr(x)


NUMPY: InferenceOps[np.ndarray] = NumPy()
