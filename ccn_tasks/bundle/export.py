"""Writing a trained model as a bundle."""

import json
import re
from dataclasses import asdict
from typing import Any

import numpy as np

from ccn_tasks import __version__, storage
from ccn_tasks.bundle import networks, runtime
from ccn_tasks.bundle.graph import DOUBLE, TEXT, Graph
from ccn_tasks.bundle.manifest import ENSEMBLE, FORMAT, MANIFEST, MODEL, SUITE, input_name, seal, sha256
from ccn_tasks.data import suites
from ccn_tasks.data.encoding import Category, Encoder
from ccn_tasks.errors import InputError, quote
from ccn_tasks.model.distributions import Distribution
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.model.predictor import Cells, make_law
from ccn_tasks.storage import Location

TOLERANCE = 1e-4


def export(
    fitted: Fitted, location: Location, *, facts: dict[str, Any] | None = None, suite: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Write the bundle and return its manifest. `facts` adds to the manifest, and `suite` adds to its expectations."""
    earlier = earlier_manifest(location)
    graphs = _graphs(fitted)
    if fitted.teacher:
        graphs[ENSEMBLE] = _graphs(fitted.teacher)[MODEL]
    derived = suites.derive(fitted.encoder)
    manifest = seal(
        {
            "format_version": FORMAT,
            "package_version": __version__,
            "arms": asdict(fitted.arms),
            "columns": [column | {"input": input_name(column["name"])} for column in fitted.encoder.to_json()],
            "outcome": asdict(fitted.support),
            "members": asdict(fitted.members),
            "ensemble": fitted.teacher and asdict(fitted.teacher.members),
            "settings": asdict(fitted.settings),
            "study": fitted.study,
            "data_hash": fitted.study.get("hash"),
            "metrics": None,
            "files": {name: sha256(graph) for name, graph in graphs.items()},
            "derived_suite": sha256(storage.to_json(derived).encode()),
        }
        | (facts or {})
    )
    derived["expectations"] += suite["expectations"] if suite else []
    files = graphs | {SUITE: storage.to_json(derived).encode(), MANIFEST: storage.to_json(manifest).encode()}
    if earlier and storage.exists(path := storage.join(location, SUITE)):
        old = storage.read_bytes(path)
        if sha256(old) != earlier.get("derived_suite") and old != files[SUITE]:
            files[f"expectations.edited-{sha256(old)[:8]}.json"] = old
    with storage.atomic_folder(location, MANIFEST) as folder:
        for name, content in files.items():
            (folder / name).write_bytes(content)
    for name in set(earlier.get("files", ())) - set(files):
        if re.fullmatch(r"(g\d+|ensemble)\.onnx", name):
            storage.remove(storage.join(location, name))
    return manifest


def earlier_manifest(location: Location) -> dict[str, Any]:
    """The manifest of the bundle that this one replaces. Somebody else's files are never replaced."""
    if not any(storage.exists(storage.join(location, name)) for name in (MANIFEST, MODEL, SUITE)):
        return {}
    try:
        manifest = storage.read_json(storage.join(location, MANIFEST))
    except (OSError, ValueError):
        manifest = None
    if isinstance(manifest, dict) and "format_version" in manifest:
        return manifest
    if storage.exists(storage.join(location, "g0.onnx")):  # a damaged bundle
        return {}
    raise InputError(f"The folder {quote(location)} holds files named like a bundle's, but is not one. Choose another.")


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
