"""Writing ONNX with array syntax, so that the formulas which NumPy runs also define the graphs.

onnxruntime drops the addition of a constant that is zero in single precision, even from doubles, and likewise a factor
that is one. So keep a value off zero with `maximum(x, 1e-300)`, and never with `x + 1e-300`.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ccn_tasks.arrays import NUMPY, InferenceOps
from ccn_tasks.bundle import folding
from ccn_tasks.bundle.runtime import WIDEST
from ccn_tasks.bundle.tensor import BOOL, DOUBLE, INDEX, ROWS, SINGLE, TEXT, Tensor

OPSET = 18
ML_OPSET = 3
IR_VERSION = 8
MATCHING_OPSET = 20  # the first opset with regular expressions. Only graphs that use them require it
MATCHING_IR_VERSION = 9


def _elementwise(op: str, result: np.dtype | None = None) -> Callable[..., "Tensor"]:
    return lambda graph, *args: graph.each(op, *args, result=result)


class Graph:
    """An ONNX graph under construction, empty or extending `base`. Its `InferenceOps` methods add nodes to it."""

    resolution = 2e-7

    def __init__(self, base: onnx.ModelProto | None = None) -> None:
        self._nodes = list(base.graph.node) if base else []
        self._constants = list(base.graph.initializer) if base else []
        self._prefix = "/more/" if base else "/"
        self._widest = next((int(p.value) for p in base.metadata_props if p.key == WIDEST), 1) if base else 1
        self._made: dict[tuple, Tensor] = {}
        self.inputs = {value.name: self._described(value) for value in base.graph.input} if base else {}
        self.outputs = {value.name: self._described(value) for value in base.graph.output} if base else {}

    @property
    def widest(self) -> int:
        """Return the largest number of values per data row in any tensor added so far."""
        return max(math.prod(tensor.shape) // ROWS for tensor in self._made.values())

    def input(self, name: str, dtype: np.dtype) -> Tensor:
        """Return the graph input of this name, which has one value for each row. Add the input if it is new."""
        return self.inputs.setdefault(name, Tensor(self, name, dtype, [ROWS]))

    def model(self, outputs: dict[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
        """Return the serialised ONNX model for `outputs`, without unneeded nodes. Unused inputs are still accepted."""
        renames = [helper.make_node("Identity", [t.name], [name]) for name, t in outputs.items() if t.name != name]
        needed = set(outputs)
        kept = []
        for node in reversed(self._nodes + renames):
            if needed.intersection(node.output):
                needed.update(_reads(node))
                kept.append(node)
        kept, constants = folding.merged_products(kept[::-1], self._constants)
        read = set(outputs).union(*map(_reads, kept))
        constants = [constant for constant in constants if constant.name in read]
        ends = ([_value_info(name, tensor) for name, tensor in side.items()] for side in (self.inputs, outputs))
        matches = any(node.op_type == "RegexFullMatch" for node in kept)
        opset = MATCHING_OPSET if matches else OPSET
        model = helper.make_model(
            helper.make_graph(kept, "ccn", next(ends), next(ends), constants),
            opset_imports=[helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", ML_OPSET)],
            ir_version=MATCHING_IR_VERSION if matches else IR_VERSION,
            producer_name="ccn-tasks",
        )
        helper.set_model_props(model, (metadata or {}) | {WIDEST: str(max(self.widest, self._widest))})
        return model.SerializeToString()

    def node(self, op: str, args: Sequence[Tensor], dtype: np.dtype, shape: Sequence[int], **attributes: Any) -> Tensor:
        """Add an operator node and return its result, of this type and shape. An identical earlier node is reused."""
        key = (op, *(arg.name for arg in args), repr(attributes))
        if key not in self._made:
            name = f"{self._prefix}{len(self._made)}"
            results = [name, f"{name}/indices"] if op == "TopK" else [name]
            self._nodes.append(helper.make_node(op, [arg.name for arg in args], results, **attributes))
            self._made[key] = made = Tensor(self, name, dtype, shape)
            made.op, made.args = op, args
        return self._made[key]

    def each(self, op: str, *args: Any, result: np.dtype | None = None) -> Tensor:
        """Add the element-wise operator `op` and return its result. Constants are cast to the tensors' type."""
        tensors = self._alike(args)
        shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
        return self.node(op, tensors, result or tensors[0].dtype, shape)

    def constant(self, value: Any, like: Tensor | None = None) -> Tensor:
        return self.cast(value, DOUBLE if like is None else like.dtype)

    def indices(self, value: Any, like: Tensor | None = None) -> Tensor:
        return self.cast(value, INDEX)

    def cast(self, value: Any, dtype: np.dtype) -> Tensor:
        """Return `value`, which is a tensor, a number or an array, as a tensor of type `dtype`."""
        if isinstance(value, Tensor):
            to = helper.np_dtype_to_tensor_dtype(dtype)
            return value if value.dtype == dtype else self.node("Cast", [value], dtype, value.shape, to=to)
        array = np.array(value, dtype=dtype)
        key = (array.tobytes(), array.shape, dtype.str)
        if key not in self._made:
            self._constants.append(numpy_helper.from_array(array, name := f"{self._prefix}{len(self._made)}"))
            self._made[key] = made = Tensor(self, name, dtype, array.shape)
            made.value = array
        return self._made[key]

    def for_values(self, values: Sequence[Any]) -> InferenceOps:
        return self if any(isinstance(value, Tensor) for value in values) else NUMPY

    abs = _elementwise("Abs")
    exp = _elementwise("Exp")
    floor = _elementwise("Floor")
    log = _elementwise("Log")
    maximum = _elementwise("Max")
    minimum = _elementwise("Min")
    power = _elementwise("Pow")
    sigmoid = _elementwise("Sigmoid")
    sqrt = _elementwise("Sqrt")
    tanh = _elementwise("Tanh")
    isnan = _elementwise("IsNaN", BOOL)
    equal = _elementwise("Equal", BOOL)

    def single(self, x: Any) -> Tensor:
        return self.cast(x, SINGLE)

    def double(self, x: Any) -> Tensor:
        return self.cast(x, DOUBLE)

    def asinh(self, x: Tensor) -> Tensor:
        """Return asinh(x), computed from log and sqrt because ONNX's Asinh operator is several times slower."""
        size = self.abs(x)
        capped = self.minimum(size, 1e9)  # so that its square does not overflow
        return self.log(size + self.sqrt(capped * capped + 1.0) + (size - capped)) * (x / (size + 1e-30))

    def isfinite(self, x: Tensor) -> Tensor:
        return self.abs(x) < math.inf

    def nan_to_zero(self, x: Tensor) -> Tensor:
        """Return x with NaN replaced by 0. ThresholdedRelu does this several times faster than Where."""
        above, below = (self.node("ThresholdedRelu", [side], x.dtype, x.shape, alpha=0.0) for side in (x, -x))
        return above - below

    def ndtr(self, x: Tensor) -> Tensor:
        return self.each("Erf", self.single(x) * math.sqrt(0.5)) * 0.5 + 0.5

    def elu(self, x: Tensor) -> Tensor:
        """Return the ELU activation of x, computed from exp because ONNX's Elu operator takes over twice as long."""
        return self.maximum(x, self.exp(self.clip(x, -80.0, 0.0)) - 1.0)

    def softmax(self, logits: Tensor) -> Tensor:
        """Return the softmax over axis 1, without ONNX's Softmax, whose transposes cost several times as much."""
        odds = self.exp(self.clip(logits, -80.0, 80.0))
        return odds / self.sum(odds, 1)[:, None]

    def silu(self, x: Tensor) -> Tensor:
        return x * self.sigmoid(x)

    def split(self, x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
        edges = np.cumsum([0, *sizes]).tolist()
        return [x[(*[slice(None)] * axis, slice(start, stop))] for start, stop in pairwise(edges)]

    def affine(self, weight: np.ndarray, x: Any, bias: np.ndarray | None = None) -> Any:
        if not isinstance(x, Tensor):
            return NUMPY.affine(weight, x, bias)
        if weight.ndim == 3 and len(x.shape) == 2:  # one product for all members reads x only once
            flat = self.affine(weight.reshape(-1, weight.shape[2]), x, None if bias is None else bias.reshape(-1, 1))
            return flat.reshape((*weight.shape[:2], -1))
        if weight.ndim == len(x.shape) == 2 and x.dtype == SINGLE:
            return folding.product(weight, x, 0.0 if bias is None else bias)
        product = self.constant(weight, x) @ x
        return product if bias is None else product + bias

    def gather(self, table: np.ndarray, index: Tensor) -> Tensor:
        return self.node("Gather", [self.single(table), index], SINGLE, (*table.shape[:-1], *index.shape), axis=-1)

    def lookup(self, x: Tensor, known: np.ndarray) -> Tensor:
        whole = self.cast(self.where(self.abs(x) < 2.0**53, x, 2.0**53), INDEX)
        attributes = {"keys_int64s": known.astype(int).tolist(), "values_int64s": list(range(len(known)))}
        return self.node("LabelEncoder", [whole], INDEX, x.shape, domain="ai.onnx.ml", default_int64=-1, **attributes)

    def clip(self, x: Tensor, low: Any, high: Any) -> Tensor:
        if isinstance(low, float) and isinstance(high, float):
            return self.each("Clip", x, low, high)
        return self.minimum(self.maximum(x, low), high)

    def where(self, condition: Any, yes: Any, no: Any) -> Tensor:
        tensors = [self.cast(condition, BOOL), *self._alike([yes, no])]
        return self.node("Where", tensors, tensors[1].dtype, np.broadcast_shapes(*(t.shape for t in tensors)))

    def ones(self, x: Tensor) -> Tensor:
        """Return a tensor of ones with the shape of `x[:1]`. The values of x must be finite."""
        return 0.0 * x[:1] + 1.0

    def sum(self, x: Tensor, axis: int) -> Tensor:
        if x.shape[axis] == 1:
            return x.reshape([*np.delete(x.shape, axis)[:-1], -1])
        if axis == len(x.shape) - 2:  # several times faster than ReduceSum
            return self.sum(self.constant(np.ones((1, x.shape[axis])), x) @ x, axis)
        return self.node("ReduceSum", [x, self.indices([axis])], x.dtype, np.delete(x.shape, axis).tolist(), keepdims=0)

    def max(self, x: Tensor, axis: int) -> Tensor:
        return self.node("ReduceMax", [x, self.indices([axis])], x.dtype, np.delete(x.shape, axis).tolist(), keepdims=0)

    def argmax(self, x: Tensor, axis: int) -> Tensor:
        return self.node("ArgMax", [x], INDEX, np.delete(x.shape, axis).tolist(), axis=axis, keepdims=0)

    def sort(self, x: Tensor) -> Tensor:
        """Return x sorted in ascending order along its first axis."""
        return self.node("TopK", [x, self.indices([x.shape[0]])], x.dtype, x.shape, axis=0, largest=0)

    def take(self, x: Tensor, indices: Sequence[int] | np.ndarray) -> Tensor:
        return folding.selection(x, np.asarray(indices))

    def concatenate(self, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return parts[0] if len(parts) == 1 else self.node("Concat", parts, parts[0].dtype, shape, axis=axis)

    def stack(self, parts: Sequence[Tensor]) -> Tensor:
        return self.concatenate(parts).reshape((len(parts), -1))

    def cumsum(self, x: Tensor, axis: int) -> Tensor:
        return self.node("CumSum", [x, self.indices(axis)], x.dtype, x.shape)

    def iterate(self, step: Callable[..., tuple[Tensor, list[Tensor]]], state: list[Tensor], most: int) -> list[Tensor]:
        """Add an ONNX Loop that applies `step` to `state` up to `most` times, and return the final state.

        `step` returns a mask of unconverged entries and the next state, and the loop stops once the mask is all false.
        Nodes that do not depend on the state are kept outside the loop, so they run once.
        """
        first = len(self._nodes)
        count = self._fresh(INDEX, ())
        going = self._fresh(BOOL, ())
        before = [self._fresh(each.dtype, each.shape) for each in state]
        unsettled, after = step(*before)
        results = [self.max(self.single(unsettled).reshape([-1]), 0) > 0.0, *after]
        inside = {each.name for each in before}
        body = []
        written = self._nodes[first:]
        del self._nodes[first:]
        for node in written:
            if inside.intersection(_reads(node)):
                inside.update(node.output)
                body.append(node)
            else:
                self._nodes.append(node)
        ends = [self._fresh(each.dtype, each.shape) for each in results]
        body += [helper.make_node("Identity", [a.name], [b.name]) for a, b in zip(results, ends, strict=True)]
        inputs, outputs = ([_value_info(each.name, each) for each in side] for side in ([count, going, *before], ends))
        final = [self._fresh(each.dtype, each.shape) for each in state]
        given = [self.indices(most), self.cast(True, BOOL), *state]
        loop = helper.make_graph(body, "step", inputs, outputs)
        self._nodes.append(helper.make_node("Loop", [t.name for t in given], [t.name for t in final], body=loop))
        return final

    def codes(self, text: Tensor, table: dict[str, int]) -> Tensor:
        """Return each string's integer code from `table`, or -1 for a string that is not in it."""
        attributes = {"keys_strings": list(table), "values_int64s": list(table.values()), "default_int64": -1}
        return self.node("LabelEncoder", [text], INDEX, text.shape, domain="ai.onnx.ml", **attributes)

    def matches(self, text: Tensor, pattern: str) -> Tensor:
        """Return whether each whole string matches a regular expression, in RE2's syntax."""
        return self.node("RegexFullMatch", [text], BOOL, text.shape, pattern=pattern)

    def recode(self, code: Callable[[Tensor], Tensor]) -> None:
        """Replace the base model's lookup from text to category codes with the function `code`, for each text input."""
        base = self._nodes
        self._nodes = []
        for node in base:
            if node.op_type == "LabelEncoder" and (name := node.input[0]) in self.inputs:
                codes = self.cast(code(self.inputs[name]), INDEX)
                self._nodes.append(helper.make_node("Identity", [codes.name], node.output))
            else:
                self._nodes.append(node)

    def fix_input(self, name: str, value: float) -> None:
        """Replace a base model's input with a constant `value`. Another input must remain, to give the row count."""
        del self.inputs[name]
        shape = helper.make_node("Shape", [next(iter(self.inputs))], [f"{name}/shape"])
        filling = numpy_helper.from_array(np.array([value], DOUBLE))
        self._nodes[:0] = [shape, helper.make_node("ConstantOfShape", shape.output, [name], value=filling)]

    def rename_output(self, name: str, new: str) -> None:
        """Rename an output of the base model to `new`, so that `name` can be reused. No node may read that output."""
        for node in self._nodes:
            node.output[:] = [new if each == name else each for each in node.output]
        self.outputs[name].name = new

    def take_codes_as_given(self) -> None:
        """Change each text input so that it takes integer category codes directly, skipping the lookup of strings."""
        for at, node in enumerate(self._nodes):
            if node.op_type == "LabelEncoder" and (name := node.input[0]) in self.inputs:
                self._nodes[at] = helper.make_node("Identity", node.input, node.output)
                self.inputs[name] = Tensor(self, name, INDEX, [ROWS])

    def names(self, codes: Tensor, names: Sequence[str]) -> Tensor:
        """Return `names[code]` for each code, or the empty string for a code that is out of range."""
        attributes = {"keys_int64s": list(range(len(names))), "values_strings": list(names), "default_string": ""}
        return self.node("LabelEncoder", [codes], TEXT, codes.shape, domain="ai.onnx.ml", **attributes)

    def _fresh(self, dtype: np.dtype, shape: Sequence[int]) -> Tensor:
        name = f"{self._prefix}{len(self._made)}"
        return self._made.setdefault((name,), Tensor(self, name, dtype, shape))

    def _alike(self, args: Sequence[Any]) -> list[Tensor]:
        types = [arg.dtype for arg in args if isinstance(arg, Tensor)]
        return [self.cast(arg, np.result_type(*types) if types else DOUBLE) for arg in args]

    def _described(self, value: onnx.ValueInfoProto) -> Tensor:
        kind = value.type.tensor_type
        shape = [ROWS if size.dim_param else size.dim_value for size in kind.shape.dim]
        return Tensor(self, value.name, helper.tensor_dtype_to_np_dtype(kind.elem_type), shape)


def _reads(node: onnx.NodeProto) -> list[str]:
    """Return the names of a node's inputs, including those read inside its subgraphs, such as a Loop's body."""
    return [*node.input, *(name for part in node.attribute for inner in part.g.node for name in _reads(inner))]


def _value_info(name: str, tensor: Tensor) -> onnx.ValueInfoProto:
    shape = ["rows" if size == ROWS else None if size > ROWS else size for size in tensor.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(tensor.dtype), shape)
