"""Writing a trained model as a bundle."""

import re
from dataclasses import asdict
from typing import Any

from ccn_tasks import __version__, storage
from ccn_tasks.bundle.building import build_graphs
from ccn_tasks.bundle.manifest import FORMAT, MANIFEST, MODEL, SUITE, input_name, seal, sha256
from ccn_tasks.data import suites
from ccn_tasks.errors import InputError, quote
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.storage import Location


def export(
    fitted: Fitted, location: Location, *, facts: dict[str, Any] | None = None, suite: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Write the bundle and return its manifest. `facts` adds to the manifest, and `suite` adds to its expectations."""
    earlier = earlier_manifest(location)
    graphs = build_graphs(fitted)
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
