"""The stored format. docs/bundle.md describes it; a change to it needs a new number and a migration."""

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
STAGED = ".next"  # the folder in which a new export waits, whole, until its files are moved into place
DOSE = "/dose"  # an input of a model of a dose
SUPPORTED_BY_ARM = "/supported"  # an output of the model
_RESERVED = re.compile(
    r"z|cdf|decision|arm|gain|supported|(mean|utility|chance|location|scale)_\d+|(/|column:).*", re.S
)


def input_name(column: str) -> str:
    """A graph's input is named as its column, unless the graphs use that name themselves."""
    return f"column:{column}" if _RESERVED.fullmatch(column) and column != AFTER else column


def output_name(name: str, outcome: int) -> str:
    """What the graphs call an output, such as `mean_0`, for the outcome at this position."""
    return f"/{outcome}/{name}" if outcome else name


def complier_name(outcome: int) -> str:
    """The output of `COMPLIERS` for the outcome at this position."""
    return f"/{outcome}/complier_effect"


def law_names(outcome: int, arm: int) -> list[str]:
    """The model's outputs that `make_law` takes. An outcome with no body has only the first."""
    return [output_name(f"{part}_{arm}", outcome) for part in ("chance", "location", "scale")]


def sha256(content: bytes) -> str:
    """The hash by which a manifest names a file's content."""
    return hashlib.sha256(content).hexdigest()


def seal(manifest: dict[str, Any]) -> dict[str, Any]:
    """Add the bundle's `hash`, which covers the rest of the manifest and so, through `files`, every graph."""
    plain = json.loads(storage.to_json(manifest))
    return plain | {"hash": storage.fingerprint(plain)}


def switching(bundle: Location) -> bool:
    """Whether a staged export has taken over, but has files left to move.

    It takes over when its suite is in place. So the suite that people edit is always read from where they see it.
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
    """One of a bundle's files, from the staged export if that has taken over."""
    if switching(bundle):
        with suppress(FileNotFoundError):
            return storage.read_bytes(storage.join(bundle, STAGED, name))
    return storage.read_bytes(storage.join(bundle, name))


def read_manifest(bundle: Location) -> dict[str, Any]:
    """A bundle's manifest. One that is missing, damaged or of a newer format is an error."""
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
    """A graph that the manifest lists, once it has matched its hash."""
    if not re.fullmatch(r"\w+\.onnx", name):
        raise damaged(bundle, f"it lists the foreign file {quote(name)}")
    try:
        content = read_file(bundle, name)
    except FileNotFoundError:
        raise damaged(bundle, f"{name} is missing") from None
    if sha256(content) != manifest["files"][name]:
        raise damaged(bundle, f"{name} does not match its hash in the manifest")
    return content


def damaged(bundle: Location, why: str) -> SetupError:
    """The error for a bundle whose files are not as they were written."""
    return SetupError(f"The bundle {quote(bundle)} is damaged: {why}. Copy or export it again.")
