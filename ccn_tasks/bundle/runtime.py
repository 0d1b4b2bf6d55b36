"""Running a bundle's graphs in onnxruntime."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import onnxruntime

from ccn_tasks.bundle.manifest import input_name
from ccn_tasks.data.study.encodings.categories import Category
from ccn_tasks.data.study.encodings.encoding import Encoder
from ccn_tasks.outcome.predictor import Cells

WIDEST = "widest"  # in a graph's metadata: the most values for each row in any of its tensors
ROOM = 2**20  # most values in one tensor. With more, cache misses cost more than a longer block of rows saves


class Program(NamedTuple):
    """A serialised ONNX graph and its block size, which are the arguments that `run` needs besides the inputs."""

    graph: bytes
    block: int  # the rows to run at a time


@lru_cache(maxsize=8)
def session(graph: bytes) -> onnxruntime.InferenceSession:
    """Return a single-threaded onnxruntime session for a serialised graph. The last eight sessions are cached."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # batches run side by side instead, which scales better
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def feeds(encoder: Encoder, cells: Cells) -> dict[str, np.ndarray]:
    """Return the graph's input arrays by name, from the result of `Encoder.cells`. Category codes become text."""
    inputs = {}
    for column in encoder.inputs:
        values = cells[column.name]
        inputs[input_name(column.name)] = column.typed(values) if isinstance(column, Category) else values
    return inputs


def run(graph: bytes, inputs: dict[str, np.ndarray], block: int) -> dict[str, np.ndarray]:
    """Run a graph and return all its outputs by name. At most `block` rows run at a time, to fit the CPU cache."""
    runner = session(graph)
    rows = len(next(iter(inputs.values())))
    outputs = runner.get_outputs()
    if not rows:
        return {
            out.name: np.empty(
                [0 if size == "rows" else size for size in out.shape], bool if "bool" in out.type else float
            )
            for out in outputs
        }
    block = min(block, 1 + ROOM // int(runner.get_modelmeta().custom_metadata_map.get(WIDEST, 1)))
    parts = [
        runner.run(None, {name: values[start : start + block] for name, values in inputs.items()})
        for start in range(0, rows, block)
    ]
    return {out.name: np.concatenate(pieces, -1) for out, pieces in zip(outputs, zip(*parts, strict=True), strict=True)}
