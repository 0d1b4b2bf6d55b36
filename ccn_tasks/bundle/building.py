"""A trained model's ONNX graphs, each checked against the model."""

import json
from typing import Any

import numpy as np

from ccn_tasks.bundle import networks, runtime
from ccn_tasks.bundle.graph import DOUBLE, TEXT, Graph
from ccn_tasks.bundle.manifest import ENSEMBLE, MODEL, input_name
from ccn_tasks.data.encoding import Category, Encoder
from ccn_tasks.errors import quote
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.predictor import Cells, make_law

TOLERANCE = 1e-4


def build_graphs(fitted: Fitted) -> dict[str, bytes]:
    """By file name."""
    graphs = _graphs(fitted)
    if fitted.teacher:
        graphs[ENSEMBLE] = _graphs(fitted.teacher)[MODEL]
    return graphs


def _graphs(fitted: Fitted) -> dict[str, bytes]:
    g, cells = Graph(), {}
    for column in fitted.encoder.columns:
        if isinstance(column, Category):
            levels = list(enumerate(column.levels))
            spellings = {case(level): at for case in (str.lower, str.upper, str.title, str) for at, level in levels}
            cells[column.name] = g.codes(g.input(input_name(column.name), TEXT), spellings)
        else:
            cells[column.name] = g.input(input_name(column.name), DOUBLE)
    x, flags = fitted.encoder.encode(g, cells)
    forward: Any = networks.paper if fitted.settings.architecture == "paper" else networks.monotone

    outputs, laws = dict[str, Any](), []
    for arm, by_network in enumerate(zip(*(forward(g, network, x) for network in fitted.networks), strict=True)):
        parts = [None if pieces[0] is None else g.concatenate(pieces) for pieces in zip(*by_network, strict=True)]
        named = zip(("chance", "location", "scale"), parts, strict=True)
        outputs |= {f"{name}_{arm}": part for name, part in named if part is not None}
        laws.append(make_law(g, fitted.support, *parts).pooled(fitted.members.share))
        outputs[f"mean_{arm}"] = laws[-1].mean()[0]
    outputs["supported"] = (flags <= 0.0) & fitted.propensity.overlaps(g, fitted.propensity.chances(g, x))
    graphs = {MODEL: g.model(outputs, {"arms": json.dumps(fitted.arms.names)})}
    z = g.input("z", DOUBLE)[None]
    for arm, law in enumerate(laws):
        graphs[f"g{arm}.onnx"] = g.model({"cdf": law.cdf(z)[0]}, {"arm": fitted.arms.names[arm]})
    _check(fitted, graphs)
    return graphs


def _check(fitted: Fitted, graphs: dict[str, bytes]) -> None:
    """Compare every graph with torch, on made-up rows that visit each column's deciles, categories and gaps."""
    rows = 8 if fitted.settings.architecture == "paper" else 200
    cells = _made_up(fitted.encoder, rows)
    inputs = runtime.feeds(fitted.encoder, cells)
    found, levels = runtime.run(graphs[MODEL], inputs, rows), np.linspace(0.05, 0.95, rows)
    for arm, law in enumerate(fitted.laws(cells)[0]):
        outcome = Distribution(law, fitted.members.share)
        mean, z = outcome.mean(), outcome.quantile(levels)
        scale = np.maximum(fitted.study["outcome_sd"], np.abs(mean - np.median(mean)) + outcome.std())
        cdf = runtime.run(graphs[f"g{arm}.onnx"], inputs | {"z": z}, rows)["cdf"]
        # Where the noise is tiny, a shift within the tolerance moves the CDF a long way.
        least, most = (outcome.cdf(z + sign * TOLERANCE * scale) + sign * 10 * TOLERANCE for sign in (-1, 1))
        if not ((np.abs(found[f"mean_{arm}"] - mean) <= TOLERANCE * scale) & (least <= cdf) & (cdf <= most)).all():
            raise RuntimeError(f"The ONNX graphs disagree with torch for arm {quote(fitted.arms.names[arm])}.")


def _made_up(encoder: Encoder, rows: int) -> Cells:
    rng = np.random.default_rng(0)
    return {
        column.name: rng.integers(-1, len(column.levels), rows)
        if isinstance(column, Category)
        else rng.choice([*column.deciles * 3, np.nan], rows)
        for column in encoder.columns
    }
