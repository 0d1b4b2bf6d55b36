"""A symbolic tensor in an ONNX graph under construction."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from ccn_tasks.bundle.graph import Graph

ROWS = 1_000_003  # stands for the number of rows while shapes are worked out
SINGLE = np.dtype(np.float32)
DOUBLE = np.dtype(np.float64)
BOOL = np.dtype(np.bool_)
INDEX = np.dtype(np.int64)
TEXT = np.dtype(object)


def _method(op: str, *, swap: bool = False, result: np.dtype | None = None) -> Callable[["Tensor", Any], "Tensor"]:
    return lambda self, other: self.graph.each(op, *((other, self) if swap else (self, other)), result=result)


class Tensor:
    """A symbolic `Array` in an ONNX graph under construction. Its arithmetic operators add nodes to the graph.

    `op` and `args` are the operator and the inputs that made it. A constant has a `value` instead.
    """

    __array_ufunc__ = None  # makes NumPy hand `array * tensor` to us

    def __init__(self, graph: "Graph", name: str, dtype: np.dtype, shape: Sequence[int]) -> None:
        self.graph = graph
        self.name = name
        self.dtype = dtype
        self.shape = tuple(shape)
        self.op = ""
        self.args: Sequence[Tensor] = ()
        self.value: np.ndarray | None = None

    __add__ = _method("Add")
    __radd__ = _method("Add", swap=True)
    __sub__ = _method("Sub")
    __rsub__ = _method("Sub", swap=True)
    __mul__ = _method("Mul")
    __rmul__ = _method("Mul", swap=True)
    __truediv__ = _method("Div")
    __rtruediv__ = _method("Div", swap=True)
    __lt__ = _method("Less", result=BOOL)
    __le__ = _method("LessOrEqual", result=BOOL)
    __gt__ = _method("Greater", result=BOOL)
    __ge__ = _method("GreaterOrEqual", result=BOOL)
    __and__ = _method("And")
    __or__ = _method("Or")
    __ror__ = _method("Or")

    def __eq__(self, other: Any) -> "Tensor":  # type: ignore[override]
        return self.graph.each("Equal", self, other, result=BOOL)

    def __ne__(self, other: Any) -> "Tensor":  # type: ignore[override]
        return self.graph.each("Not", self == other)

    def __neg__(self) -> "Tensor":
        return self.graph.each("Neg", self)

    def __matmul__(self, other: "Tensor") -> "Tensor":
        shape = (*np.broadcast_shapes(self.shape[:-2], other.shape[:-2]), self.shape[-2], other.shape[-1])
        return self.graph.node("MatMul", [self, other], self.dtype, shape)

    def __getitem__(self, index: Any) -> "Tensor":
        graph = self.graph
        result = self
        axis = 0
        for part in index if isinstance(index, tuple) else (index,):
            before = result.shape[:axis]
            after = result.shape[axis:]
            if part is None:
                result = graph.node("Unsqueeze", [result, graph.indices([axis])], self.dtype, (*before, 1, *after))
            elif isinstance(part, int):
                result = graph.node("Gather", [result, graph.indices(part)], self.dtype, before + after[1:], axis=axis)
                continue
            elif (span := part.indices(after[0])[:2]) != (0, after[0]):
                bounds = [graph.indices([value]) for value in (*span, axis)]
                result = graph.node("Slice", [result, *bounds], self.dtype, (*before, span[1] - span[0], *after[1:]))
            axis += 1
        return result

    def reshape(self, shape: Sequence[int]) -> "Tensor":
        """Return the tensor with a new shape, as in NumPy. One size may be -1."""
        known = [size if size > 0 else math.prod(self.shape) // -math.prod(shape) for size in shape]
        return self.graph.node("Reshape", [self, self.graph.indices(shape)], self.dtype, known)
