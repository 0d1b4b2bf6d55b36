"""A trained model's ONNX graphs, each checked against the model."""

import json
from typing import Any

import numpy as np

from ccn_tasks.bundle import runtime
from ccn_tasks.bundle.graph import DOUBLE, TEXT, Graph
from ccn_tasks.bundle.manifest import ENSEMBLE, MODEL, SUPPORTED_BY_ARM, input_name
from ccn_tasks.data.study.encoding import Category
from ccn_tasks.errors import quote
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.outcome.distributions import Distribution

TOLERANCE = 1e-4
CLOSE_ROWS = 0.95  # the rest may lie on the ramp of a step, which magnifies the rounding of single precision


def build_graphs(fitted: Fitted) -> dict[str, bytes]:
    """The serialised graphs of a bundle, by file name."""
    graphs = _graphs(fitted)
    if fitted.teacher:
        graphs[ENSEMBLE] = _graphs(fitted.teacher)[MODEL]
    return graphs


def _graphs(fitted: Fitted) -> dict[str, bytes]:
    g = Graph()
    cells = {}
    for column in fitted.encoder.columns:
        if isinstance(column, Category):
            levels = list(enumerate(column.levels))
            spellings = {case(level): at for case in (str.lower, str.upper, str.title, str) for at, level in levels}
            cells[column.name] = g.codes(g.input(input_name(column.name), TEXT), spellings)
        else:
            cells[column.name] = g.input(input_name(column.name), DOUBLE)
    every, supported = fitted.forward(g, cells)

    outputs = dict[str, Any]()
    laws = []
    for arm, law in enumerate(every):
        outputs[f"chance_{arm}"] = g.concatenate([part for part in (law.mass, law.weight) if part is not None], 1)
        if fitted.support.body:
            outputs |= {f"location_{arm}": law.location, f"scale_{arm}": law.scale}
        laws.append(law.pooled(fitted.members.share))
        outputs[f"mean_{arm}"] = laws[-1].mean()[0]
    outputs["supported"] = g.sum(g.single(supported), 0) >= float(len(laws))
    outputs[SUPPORTED_BY_ARM] = supported
    graphs = {MODEL: g.model(outputs, {"arms": json.dumps(fitted.arms.names)})}
    z = g.input("z", DOUBLE)[None]
    for arm, law in enumerate(laws):
        cdf = law.cdf(z) if fitted.support.horizon is None else g.where(z > fitted.support.horizon, np.nan, law.cdf(z))
        graphs[f"g{arm}.onnx"] = g.model({"cdf": cdf[0]}, {"arm": fitted.arms.names[arm]})
    _check(fitted, graphs)
    return graphs


def _check(fitted: Fitted, graphs: dict[str, bytes]) -> None:
    """Compare every graph with the model, on made-up rows that visit each column's deciles, categories and gaps."""
    rows = 8 if fitted.settings.architecture == "paper" else 200
    rng = np.random.default_rng(0)
    cells = {column.name: column.made_up(rng, rows) for column in fitted.encoder.columns}
    inputs = runtime.feeds(fitted.encoder, cells)
    outputs = runtime.run(graphs[MODEL], inputs, rows)
    levels = np.linspace(0.05, 0.95, rows)
    for arm, law in enumerate(fitted.laws(cells)[0]):
        outcome = Distribution(law, fitted.members.share)
        mean = outcome.mean()
        z = np.minimum(outcome.quantile(levels), fitted.support.horizon or np.inf)
        scale = np.maximum(fitted.study["outcome_sd"], np.abs(mean - np.median(mean)) + outcome.std())
        cdf = runtime.run(graphs[f"g{arm}.onnx"], inputs | {"z": z}, rows)["cdf"]
        # Where the noise is tiny, a shift within the tolerance moves the CDF a long way.
        for tolerance, share in ((TOLERANCE, CLOSE_ROWS), (100 * TOLERANCE, 1.0)):
            least, most = (outcome.cdf(z + sign * tolerance * scale) + sign * 10 * tolerance for sign in (-1, 1))
            close = (np.abs(outputs[f"mean_{arm}"] - mean) <= tolerance * scale) & (least <= cdf) & (cdf <= most)
            if close.mean() < share:
                raise RuntimeError(f"The ONNX graphs disagree with the model for arm {quote(fitted.arms.names[arm])}.")
