"""Writing a trained model as a bundle."""

import json
import re
from dataclasses import asdict
from typing import Any, NamedTuple

from ccn_tasks import __version__, storage
from ccn_tasks.bundle import policy_file
from ccn_tasks.bundle.building import build_graphs
from ccn_tasks.bundle.manifest import (
    FORMAT,
    MANIFEST,
    MODEL,
    STAGED,
    SUITE,
    input_name,
    read_file,
    seal,
    sha256,
    switching,
)
from ccn_tasks.bundle.policy_file import NO_POLICY, POLICY
from ccn_tasks.data.study.encodings.encoding import Encoder
from ccn_tasks.data.validation import suites
from ccn_tasks.data.validation.rules import BadSuite, Suite, rules
from ccn_tasks.errors import SetupError, quote
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.storage import Location


class Edits(NamedTuple):
    """The edits that a user made to a bundle's suite. A changed rule appears in both `removed` and `written`."""

    written: list[dict[str, Any]]
    removed: set[tuple[str, str]]  # derived rules, each as its type and its column


def export(
    fitted: Fitted,
    location: Location,
    *,
    facts: dict[str, Any] | None = None,
    suite: dict[str, Any] | None = None,
    policy: dict[str, Any] | None = None,
    source: Location | None = None,
) -> dict[str, Any]:
    """Write a fitted model as a bundle at `location`, and return the bundle's manifest.

    `facts` are added to the manifest, and the rules of `suite` to the bundle's suite. `policy` is the result of
    `Policy.to_json`. The files get no wider permissions than `source`, the training table.
    """
    earlier = earlier_manifest(location)
    policy = policy or NO_POLICY
    graphs = build_graphs(fitted)
    derived = suites.derive(fitted.encoder)
    added = suite["expectations"] if suite else []
    manifest = seal(
        {
            "format_version": FORMAT,
            "package_version": __version__,
            "arms": asdict(fitted.arms),
            "columns": [column | {"input": input_name(column["name"])} for column in fitted.encoder.to_json()],
            "period": fitted.encoder.period and asdict(fitted.encoder.period),
            "outcome": fitted.support.to_json(),
            "further_outcomes": [support.to_json() for support in fitted.supports[1:]],
            "copula": fitted.copula,
            "members": asdict(fitted.members),
            "ensemble": fitted.teacher and asdict(fitted.teacher.members),
            "settings": asdict(fitted.settings),
            "study": fitted.study,
            "data_hash": fitted.study.get("hash"),
            "metrics": None,
            "files": {name: sha256(graph) for name, graph in graphs.items()},
            "derived_suite": sha256(storage.to_json(derived).encode()),
            "study_rules": [storage.fingerprint(rule) for rule in added],
            "exported_policy": policy_file.marks(policy),
        }
        | (facts or {})
    )
    files = graphs | _policy_files(policy, location, earlier)
    edits: Edits | None = Edits([], set())
    if earlier and storage.exists(path := storage.join(location, SUITE)):
        edits = _edits(old := storage.read_bytes(path), earlier)
        if edits is None or edits.written or edits.removed:
            files[f"expectations.edited-{sha256(old)[:8]}.json"] = old
    written, removed = edits or ([], set())
    kept = [rule for rule in derived["expectations"] if _slot(rule) not in removed] + added
    merged = derived | {"expectations": kept + [rule for rule in written if rule not in kept]}
    files |= {SUITE: storage.to_json(merged).encode(), MANIFEST: storage.to_json(manifest).encode()}
    _write(files, location, source, replacing=storage.exists(storage.join(location, MANIFEST)))
    for name in set(earlier.get("files", ())) - set(files):
        if re.fullmatch(r"(g\d+|ensemble|compliers)\.onnx", name):
            storage.remove(storage.join(location, name))
    return manifest


def _policy_files(policy: dict[str, Any], location: Location, earlier: dict[str, Any]) -> dict[str, bytes]:
    """Return the policy files to write, by name, keeping a user's edits to keys that the new policy does not set.

    If any edit is overridden, or the old file is unreadable, a backup of the old file is included.
    """
    files = {}
    if earlier and storage.exists(storage.join(location, POLICY)):
        old = read_file(location, POLICY)
        edited = policy_file.edits(old, policy_file.marks(NO_POLICY) | earlier.get("exported_policy", {}))
        policy = policy | policy_file.still_in_force(edited or {}, policy)
        if edited is None or any(policy[name] != value for name, value in edited.items()):
            files[f"policy.edited-{sha256(old)[:8]}.json"] = old
    return files | {POLICY: storage.to_json(policy).encode()}


def _edits(content: bytes, manifest: dict[str, Any]) -> Edits | None:
    """Return the rules that a user added to or removed from an exported suite, or None if the file is unreadable."""
    if sha256(content) == manifest.get("derived_suite"):
        return Edits([], set())
    try:
        present = {storage.fingerprint(rule.stored): rule.stored for rule in rules(json.loads(content))}
        derived: Suite = json.loads(storage.to_json(suites.derive(Encoder.from_json(manifest["columns"]))))
    except (BadSuite, ValueError, KeyError, TypeError):
        return None
    exported = {storage.fingerprint(rule): rule for rule in derived["expectations"]}
    ours = {*exported, *manifest.get("study_rules", ())}
    return Edits(
        [rule for mark, rule in present.items() if mark not in ours],
        {_slot(rule) for mark, rule in exported.items() if mark not in present},
    )


def _slot(rule: dict[str, Any]) -> tuple[str, str]:
    return rule["type"], rule["kwargs"]["column"]


def _write(files: dict[str, bytes], location: Location, source: Location | None, *, replacing: bool) -> None:
    """Write the bundle's files so that, if the process is killed, either the old or the new bundle is left complete."""
    if replacing:
        _move_in(location) if switching(location) else _discard_staged(location)
    with storage.atomic_folder(
        storage.join(location, STAGED) if replacing else location, MANIFEST, source=source
    ) as folder:
        for name, content in files.items():
            (folder / name).write_bytes(content)
            if replacing and storage.exists(replaced := storage.join(location, name)):
                storage.restrict(folder / name, replaced)
    if replacing:
        _move_in(location)


def _move_in(location: Location) -> None:
    names = storage.names_in(storage.join(location, STAGED))
    for name in sorted(names, key=lambda name: (name != SUITE, name == MANIFEST)):
        storage.move(storage.join(location, STAGED, name), storage.join(location, name))
    _discard_staged(location)


def _discard_staged(location: Location) -> None:
    # Remove the manifest first: a staged manifest with no suite beside it marks the staged export as current.
    storage.remove(storage.join(location, STAGED, MANIFEST))
    storage.remove(storage.join(location, STAGED))


def earlier_manifest(location: Location) -> dict[str, Any]:
    """Return the manifest of the bundle already at `location`, or {} if there is none or it is damaged.

    Raise SetupError if the folder holds files that have a bundle's file names but are not a bundle.
    """
    if not any(storage.exists(storage.join(location, name)) for name in (MANIFEST, MODEL, SUITE)):
        return {}
    try:
        manifest = json.loads(read_file(location, MANIFEST))
    except (OSError, ValueError):
        manifest = None
    if isinstance(manifest, dict) and "format_version" in manifest:
        return manifest
    if storage.exists(storage.join(location, "g0.onnx")):  # a damaged bundle
        return {}
    raise SetupError(f"The folder {quote(location)} holds files named like a bundle's, but is not one. Choose another.")
