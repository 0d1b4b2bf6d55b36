"""Compiling a utility into a graph that goes from raw columns to the decision."""

import json

import numpy as np
import onnx

from ccn_tasks.bundle.graph import DOUBLE, TEXT, Graph
from ccn_tasks.bundle.manifest import input_name
from ccn_tasks.data.names import Header
from ccn_tasks.decision.goal import Goal
from ccn_tasks.outcome.predictor import Predictor, make_law


def compile_goal(model: Predictor, base: bytes, goal: Goal, *, choose: bool) -> tuple[bytes, dict[str, str]]:
    """The graph, and the inputs that it adds to the model's, each with its column.

    With `choose`, the outputs are those of a decision graph. Without, they are the fields of `Expectations`, and
    categories go in as the codes of `Encoder.cells`.
    """
    g, covariates = Graph(onnx.load_from_string(base)), Header(model.encoder.names)
    columns, added = {}, {}
    for column in goal.columns:
        name = input_name(covariates.get(column) or column)
        if name in g.inputs and g.inputs[name].dtype == TEXT:
            name = f"column:number:{column}"
        if name not in g.inputs:
            added[name] = column
        columns[column] = g.input(name, DOUBLE)

    utilities = []
    for arm, utility in enumerate(goal.utilities):
        parts = (g.outputs.get(f"{part}_{arm}") for part in ("chance", "location", "scale"))
        law = make_law(g, model.support, *parts).pooled(model.members.share)
        with np.errstate(all="ignore"):
            utilities.append(utility.value(law, columns)[0])
    table, means = g.stack(utilities), {name: tensor for name, tensor in g.outputs.items() if name.startswith("mean_")}
    outputs = {"/utilities": table, "/means": g.stack(list(means.values()))}
    if choose:
        best = g.argmax(table, 0)
        others = g.where(g.equal(best[None], np.arange(len(utilities))[:, None]), -np.inf, table)
        broken = g.isnan(g.sum(table, 0))
        decision = g.where(broken, g.indices(-1), best)
        gain = g.where(broken, np.nan, g.max(table, 0) - g.max(others, 0))
        outputs = {"decision": decision, "arm": g.names(decision, model.arms.names), "gain": gain}
        outputs |= {f"utility_{arm}": utility for arm, utility in enumerate(utilities)} | means
    else:
        g.take_codes_as_given()  # handing onnxruntime strings is slow, and holds Python's lock
    outputs["supported"] = g.outputs["supported"]
    return g.model(outputs, {"arms": json.dumps(model.arms.names), "goal": json.dumps(goal.describe())}), added
