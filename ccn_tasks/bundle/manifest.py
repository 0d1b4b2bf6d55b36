"""A bundle's stored format, described in docs/bundle.md. Changing it needs a new version number and a migration."""

import hashlib
import json
import re
from contextlib import suppress
from typing import Any

from ccn_tasks import storage
from ccn_tasks.data.study.encodings.encoding import AFTER
from ccn_tasks.errors import SetupError, quote
from ccn_tasks.storage import Location

# Format 4 has no roll-out, competing causes or ordered labels. Format 3 also has one outcome, no policy, no dose, and
# no support by arm. Format 2 has no censored outcome either, and format 1 no ensemble apart from the model. They are
# otherwise the same.
FORMAT = 5
MANIFEST = "manifest.json"
MODEL = "model.onnx"
ENSEMBLE = "ensemble.onnx"
COMPLIERS = "compliers.onnx"
SUITE = "expectations.json"
STAGED = ".next"  # the subfolder where a new export is written in full before its files are moved into place
DOSE = "/dose"  # the name of the dose input, in the graphs of a dose model
SUPPORTED_BY_ARM = "/supported"  # the name of the model's output that says whether each row is supported under each arm
_RESERVED = re.compile(
    r"z|cdf|decision|arm|gain|supported|(mean|utility|chance|location|scale)_\d+|(/|column:).*", re.S
)


def input_name(column: str) -> str:
    """Return the name of a column's graph input: the column's name, prefixed by "column:" if that name is reserved."""
    return f"column:{column}" if _RESERVED.fullmatch(column) and column != AFTER else column


def output_name(name: str, outcome: int) -> str:
    """Return an output's name in the graphs: `name` for the first outcome, and `/<outcome>/<name>` for the others."""
    return f"/{outcome}/{name}" if outcome else name


def complier_name(outcome: int) -> str:
    """Return the name of the complier graph's output that holds the complier effect on the outcome at this position."""
    return f"/{outcome}/complier_effect"


def law_names(outcome: int, arm: int) -> list[str]:
    """Return the names of the chance, location and scale outputs that `make_law` takes, for one outcome and arm.

    If the outcome has no continuous part, the graph has only the first of them.
    """
    return [output_name(f"{part}_{arm}", outcome) for part in ("chance", "location", "scale")]


def sha256(content: bytes) -> str:
    """Return the hexadecimal SHA-256 hash of a file's content, as a manifest records it."""
    return hashlib.sha256(content).hexdigest()


def seal(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return the manifest with a `hash` of its contents added. Through `files`, that hash covers every graph."""
    plain = json.loads(storage.to_json(manifest))
    return plain | {"hash": storage.fingerprint(plain)}


def switching(bundle: Location) -> bool:
    """Return whether a re-export is half done: the staged bundle is already current, but has files left to move.

    It becomes current when its suite is moved into place, so the suite that users edit is always read from there.
    """
    if not storage.exists(storage.join(bundle, STAGED, MANIFEST)):
        return False
    try:
        staged = storage.read_bytes(storage.join(bundle, STAGED, SUITE))
    except FileNotFoundError:
        return True
    in_place = storage.join(bundle, SUITE)  # at a URL, a move is a copy and then a removal
    return storage.exists(in_place) and storage.read_bytes(in_place) == staged


def read_file(bundle: Location, name: str) -> bytes:
    """Return the bytes of a bundle's file. During a half-done re-export, prefer the copy in the staging folder."""
    if switching(bundle):
        with suppress(FileNotFoundError):
            return storage.read_bytes(storage.join(bundle, STAGED, name))
    return storage.read_bytes(storage.join(bundle, name))


def read_manifest(bundle: Location) -> dict[str, Any]:
    """Return a bundle's manifest. Raise SetupError if it is missing, damaged or of a newer format."""
    try:
        manifest = json.loads(read_file(bundle, MANIFEST))
    except (FileNotFoundError, NotADirectoryError):
        raise SetupError(f"A bundle is a folder with a {MANIFEST}, but {quote(bundle)} has none.") from None
    except ValueError:
        raise damaged(bundle, f"{MANIFEST} is not JSON") from None
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format_version"), int):
        raise damaged(bundle, f"{MANIFEST} has no format_version")
    if manifest["format_version"] > FORMAT:
        raise SetupError(
            f"The bundle {quote(bundle)} has the newer format version {manifest['format_version']}, but this release "
            f"reads up to {FORMAT}. Upgrade ccn-tasks."
        )
    if manifest.get("hash") != storage.fingerprint({name: value for name, value in manifest.items() if name != "hash"}):
        raise damaged(bundle, f"{MANIFEST} does not match its own hash")
    return manifest


def read_checked(bundle: Location, manifest: dict[str, Any], name: str) -> bytes:
    """Return the bytes of a graph file in the manifest. Raise SetupError if it is missing or its hash differs."""
    if not re.fullmatch(r"\w+\.onnx", name):
        raise damaged(bundle, f"its manifest lists a file that is not one of its ONNX graphs, {quote(name)}")
    try:
        content = read_file(bundle, name)
    except FileNotFoundError:
        raise damaged(bundle, f"{name} is missing") from None
    if sha256(content) != manifest["files"][name]:
        raise damaged(bundle, f"{name} does not match its hash in the manifest")
    return content


def damaged(bundle: Location, why: str) -> SetupError:
    """Return a SetupError that says that the bundle is damaged, and why."""
    return SetupError(f"The bundle {quote(bundle)} is damaged: {why}. Copy or export it again.")
