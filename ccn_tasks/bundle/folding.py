"""Making a graph's matrix products cheap.

Reading a wide input costs a matrix product more than its arithmetic does. So constant scalings, selections and
concatenations of the input are folded into the weights, and products that read the same input are merged into one.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ccn_tasks.bundle.tensor import Tensor

WIDE = 48  # features. Narrower inputs are concatenated, which is cheaper than a product for each
MOST_GROWTH = 3.0  # a selection is folded into the weights unless its source is over this many times as wide

Term = tuple[np.ndarray, Tensor | None]  # a matrix and the tensor that it multiplies, or None for a row of ones


def product(weight: np.ndarray, x: Tensor, bias: np.ndarray | float) -> Tensor:
    """Return `weight @ x + bias` for x of shape (features, rows), folding linear steps that made x into `weight`."""
    graph = x.graph
    bias = bias + np.zeros((len(weight), 1))
    by_source: dict[str, tuple[np.ndarray, Tensor]] = {}
    for matrix, source in _terms(weight.astype(np.float64), x):
        if source is None:
            bias = bias + matrix
        else:
            by_source[source.name] = matrix + by_source.get(source.name, (0.0,))[0], source
    terms = sorted(by_source.values(), key=lambda term: -term[1].shape[0])
    if narrow := [term for term in terms if term[1].shape[0] < WIDE]:
        matrices, sources = zip(*narrow, strict=True)
        terms[-len(narrow) :] = [(np.hstack(matrices), graph.concatenate(sources))]
    total = graph.constant(bias, x)
    for matrix, source in terms:
        total = graph.node("Gemm", [graph.constant(matrix, x), source, total], x.dtype, (len(weight), x.shape[1]))
    return total


def selection(x: Tensor, indices: np.ndarray) -> Tensor:
    """Return `x[indices]`, selecting before any scaling or concatenation so that unused entries are not computed."""
    graph = x.graph
    if np.array_equal(indices, np.arange(x.shape[0])):
        return x
    if _is_stacked(x):
        starts = np.cumsum([0, *(part.shape[0] for part in x.args)])
        owners = np.searchsorted(starts, indices, "right") - 1
        runs = groupby(zip(owners, indices - starts[owners], strict=True), itemgetter(0))
        if (np.diff(owners) >= 0).all():
            return graph.concatenate([selection(x.args[at], np.array([own for _, own in run])) for at, run in runs])
    if x.op in ("Add", "Sub", "Mul") and all(len(arg.shape) == 2 and arg.shape[0] == x.shape[0] for arg in x.args):
        parts = (selection(arg, indices) if arg.value is None else arg.value[indices] for arg in x.args)
        if x.args[1].value is not None or _is_scaled(x.args[1]):
            return graph.each(x.op, *parts)
    return graph.node("Gather", [x, graph.indices(indices)], x.dtype, (len(indices), *x.shape[1:]), axis=0)


def merged_products(
    nodes: list[onnx.NodeProto], constants: list[onnx.TensorProto]
) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
    """Merge matrix products that share an input into one product and a split. Return the new nodes and constants."""
    stored = {constant.name: constant for constant in constants}
    by_input = defaultdict(list)
    for node in nodes:
        if node.op_type == "Gemm" and node.input[0] in stored and node.input[2] in stored:
            by_input[node.input[1]].append(node)
    replaced: dict[str, list[onnx.NodeProto]] = {}
    for source, products in by_input.items():
        if len(products) == 1:
            continue
        outputs = [node.output[0] for node in products]
        weights, biases = ([numpy_helper.to_array(stored[node.input[at]]) for node in products] for at in (0, 2))
        weight, bias, sizes, whole = (f"{outputs[0]}/{part}" for part in ("weight", "bias", "sizes", "merged"))
        arrays = {weight: np.vstack(weights), bias: np.vstack(biases), sizes: np.array(list(map(len, weights)))}
        stored |= {name: numpy_helper.from_array(array, name) for name, array in arrays.items()}
        replaced |= {output: [] for output in outputs}
        replaced[outputs[0]] = [
            helper.make_node("Gemm", [weight, source, bias], [whole]),
            helper.make_node("Split", [whole, sizes], outputs, axis=0),
        ]
    return [new for node in nodes for new in replaced.get(node.output[0], [node])], list(stored.values())


def _terms(weight: np.ndarray, x: Tensor) -> Iterator[Term]:
    """Yield (matrix, tensor) pairs whose products sum to `weight @ x`, tracing x back through its linear steps."""
    if _is_stacked(x):
        matrices = np.split(weight, np.cumsum([part.shape[0] for part in x.args[:-1]]), 1)
        for matrix, part in zip(matrices, x.args, strict=True):
            yield from _terms(matrix, part)
    elif _is_scaled(x):
        source, constant = x.args
        column = np.broadcast_to(np.asarray(constant.value), (x.shape[0], 1))
        yield from _terms(weight * column.T if x.op == "Mul" else weight, source)
        if x.op != "Mul":
            yield weight @ (column if x.op == "Add" else -column), None
    elif x.op == "Sub" and all(arg.shape == x.shape and _is_scaled(arg) for arg in x.args):
        yield from _terms(weight, x.args[0])
        yield from _terms(-weight, x.args[1])
    elif _is_selected(x):
        source, indices = x.args
        scattered = np.zeros((source.shape[0], len(weight)))
        np.add.at(scattered, np.asarray(indices.value), weight.T)
        yield from _terms(scattered.T, source)
    else:
        yield weight, x


def _is_stacked(x: Tensor) -> bool:
    return x.op == "Concat" and len(x.shape) == 2 and all(part.shape[1] == x.shape[1] for part in x.args)


def _is_scaled(x: Tensor) -> bool:
    """Return whether x was made by adding, subtracting or multiplying a per-feature constant into another tensor."""
    if x.op not in ("Add", "Sub", "Mul"):
        return False
    source, constant = x.args
    return constant.value is not None and source.shape == x.shape and constant.shape in ((), (x.shape[0], 1))


def _is_selected(x: Tensor) -> bool:
    if x.op != "Gather" or x.args[1].value is None:
        return False
    source = x.args[0]
    return source.shape[1:] == x.shape[1:] and source.shape[0] <= MOST_GROWTH * x.shape[0]
