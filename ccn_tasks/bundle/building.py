"""Building a trained model's ONNX graphs, and checking that each gives the same answers as the model."""

import json
import operator
from functools import reduce
from typing import Any

import numpy as np

from ccn_tasks.bundle import runtime
from ccn_tasks.bundle.graph import Graph
from ccn_tasks.bundle.manifest import (
    COMPLIERS,
    DOSE,
    ENSEMBLE,
    MODEL,
    SUPPORTED_BY_ARM,
    complier_name,
    input_name,
    output_name,
)
from ccn_tasks.bundle.tensor import DOUBLE, TEXT, Tensor
from ccn_tasks.data.study.encodings.encoding import Category
from ccn_tasks.errors import quote
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.predictor import Cells

ROWS = 200  # made-up rows on which each graph is checked
TOLERANCE = 1e-4
CLOSE_ROWS = 0.95  # share that must be within TOLERANCE. Near a step, single-precision rounding is magnified


def build_graphs(fitted: Fitted) -> dict[str, bytes]:
    """Return the model's serialised ONNX graphs by file name. Raise RuntimeError if one disagrees with the model."""
    graphs = _graphs(fitted)
    if fitted.teacher:
        graphs[ENSEMBLE] = _graphs(fitted.teacher)[MODEL]
    if any(each.compliers for each in (fitted, *fitted.further)):
        graphs[COMPLIERS] = _compliers(fitted)
    return graphs


def _inputs(g: Graph, fitted: Fitted) -> dict[str, Tensor]:
    cells = {}
    for column in fitted.encoder.inputs:
        if isinstance(column, Category):
            levels = list(enumerate(column.levels))
            spellings = {case(level): at for case in (str.lower, str.upper, str.title, str) for at, level in levels}
            cells[column.name] = g.codes(g.input(input_name(column.name), TEXT), spellings)
        else:
            cells[column.name] = g.input(input_name(column.name), DOUBLE)
    return cells


def _made_up(fitted: Fitted, rows: int) -> Cells:
    """Return random encoded rows for testing a graph, drawn from each column's deciles, categories and gaps."""
    rng = np.random.default_rng(0)
    return {column.name: column.made_up(rng, rows) for column in fitted.encoder.inputs}


def _compliers(fitted: Fitted) -> bytes:
    g = Graph()
    inputs = _inputs(g, fitted)
    models = {at: (each, each.compliers) for at, each in enumerate((fitted, *fitted.further)) if each.compliers}
    graph = g.model({complier_name(at): of(g, each.representation(g, inputs)[0]) for at, (each, of) in models.items()})
    cells = _made_up(fitted, ROWS)
    outputs = runtime.run(graph, runtime.feeds(fitted.encoder, cells), ROWS)
    for at, (each, _) in models.items():
        expected = np.asarray(fitted.complier_effects(cells, at))
        if not np.allclose(outputs[complier_name(at)], expected, 0, 100 * TOLERANCE * each.study["outcome_sd"], True):
            raise RuntimeError("The ONNX graph of the effect on compliers disagrees with the model.")
    return graph


def _graphs(fitted: Fitted) -> dict[str, bytes]:
    g = Graph()
    cells = _inputs(g, fitted)
    # A dose model's graph has a single arm, whose dose is an input with one value for each row.
    amounts = [g.input(DOSE, DOUBLE)] if fitted.arms.doses else []
    names = [DOSE] if amounts else fitted.arms.names
    models = (fitted, *fitted.further)
    by_outcome, supported_by_outcome = zip(*(each.forward(g, cells, amounts) for each in models), strict=True)
    supported = reduce(operator.and_, supported_by_outcome)

    outputs = dict[str, Any]()
    for outcome, every in enumerate(by_outcome):
        for arm, law in enumerate(every):
            own = {"chance": g.concatenate([part for part in (law.mass, law.weight) if part is not None], 1)}
            if law.support.body:
                own |= {"location": law.location, "scale": law.scale}
            own["mean"] = g.sum(law.mean() * fitted.members.share[:, None], 0)
            outputs |= {output_name(f"{part}_{arm}", outcome): tensor for part, tensor in own.items()}
    outputs["supported"] = g.sum(g.single(supported), 0) >= float(len(names))
    outputs[SUPPORTED_BY_ARM] = supported
    graphs = {MODEL: g.model(outputs, {"arms": json.dumps(names)})}
    z = g.input("z", DOUBLE)[None]
    for arm, name in enumerate(names):
        cdfs = {}
        for outcome, support in enumerate(fitted.supports):
            cdf = by_outcome[outcome][arm].pooled(fitted.members.share).cdf(z)
            cdf = g.where(z > support.end, np.nan, cdf)
            cdfs[output_name("cdf", outcome)] = cdf[0]
        graphs[f"g{arm}.onnx"] = g.model(cdfs, {"arm": name})
    for outcome, each in enumerate(models):
        _check(each, outcome, graphs, names)
    return graphs


def _check(fitted: Fitted, position: int, graphs: dict[str, bytes], names: list[str]) -> None:
    """Raise RuntimeError if the graphs' means or CDFs differ from those of one outcome's model, on made-up rows."""
    rows = 8 if fitted.settings.architecture == "paper" else ROWS
    cells = _made_up(fitted, rows)
    inputs = runtime.feeds(fitted.encoder, cells)
    if doses := fitted.arms.doses:
        inputs[DOSE] = np.linspace(doses.knots[0], doses.knots[-1], rows)
    laws = fitted.laws_at(cells, inputs[DOSE])[:1] if doses else fitted.laws(cells)[0]
    outputs = runtime.run(graphs[MODEL], inputs, rows)
    levels = np.linspace(0.05, 0.95, rows)
    for arm, law in enumerate(laws):
        outcome = Distribution(law, fitted.members.share)
        mean = outcome.mean()
        z = np.minimum(outcome.quantile(levels), fitted.support.end)
        scale = np.maximum(fitted.study["outcome_sd"], np.abs(mean - np.median(mean)) + outcome.std())
        cdf = runtime.run(graphs[f"g{arm}.onnx"], inputs | {"z": z}, rows)[output_name("cdf", position)]
        missed = np.abs(outputs[output_name(f"mean_{arm}", position)] - mean)
        # Where the noise is tiny, a shift within the tolerance moves the CDF a long way.
        for tolerance, share in ((TOLERANCE, CLOSE_ROWS), (100 * TOLERANCE, 1.0)):
            least, most = (outcome.cdf(z + sign * tolerance * scale) + sign * 10 * tolerance for sign in (-1, 1))
            close = (missed <= tolerance * scale) & (least <= cdf) & (cdf <= most)
            if close.mean() < share:
                raise RuntimeError(f"The ONNX graphs disagree with the model for arm {quote(names[arm])}.")
