"""Turning a graph that takes a dose as an input into a graph with one arm for each of several fixed doses."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ccn_tasks.bundle.manifest import DOSE, SUPPORTED_BY_ARM


def at_doses(model: onnx.ModelProto, doses: Sequence[float]) -> onnx.ModelProto:
    """Return a copy of a dose model's graph that has no dose input, and one arm's outputs for each of `doses`.

    The `supported` output is left out, since it follows from the support by arm. Only the nodes that depend on the dose
    are repeated for each dose, so the networks that read the covariates run once.
    """
    graph = model.graph
    varying = {DOSE, *(output.name for output in graph.output)}
    nodes = []
    repeated = []
    for node in graph.node:
        if varying.intersection([*node.input, *node.output]):
            varying.update(node.output)
            repeated.append(node)
        else:
            nodes.append(node)

    by_arm = [output for output in graph.output if output.name not in ("supported", SUPPORTED_BY_ARM)]
    constants = list(graph.initializer)
    outputs = []
    renamings = []
    for arm, dose in enumerate(doses):
        names = {name: f"{DOSE}/{arm}/{name}" for name in varying}
        names |= {output.name: f"{output.name.removesuffix('_0')}_{arm}" for output in by_arm}
        constants.append(numpy_helper.from_array(np.array([dose], np.float64), names[DOSE]))
        nodes += [_renamed(node, names) for node in repeated]
        outputs += [helper.make_value_info(names[output.name], output.type) for output in by_arm]
        renamings.append(names)

    nodes.append(helper.make_node("Concat", [each[SUPPORTED_BY_ARM] for each in renamings], [SUPPORTED_BY_ARM], axis=0))
    outputs.append(helper.make_tensor_value_info(SUPPORTED_BY_ARM, onnx.TensorProto.BOOL, [len(doses), "rows"]))
    inputs = [each for each in graph.input if each.name != DOSE]
    copied = helper.make_model(helper.make_graph(nodes, graph.name, inputs, outputs, constants))
    copied.metadata_props.extend(model.metadata_props)
    return copied


def _renamed(node: onnx.NodeProto, names: dict[str, str]) -> onnx.NodeProto:
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.input[:] = [names.get(name, name) for name in node.input]
    copy.output[:] = [names[name] for name in node.output]
    return copy
