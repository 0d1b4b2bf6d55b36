"""The file in which a bundle keeps its policy. People may edit it, so no hash covers it."""

import json
from typing import Any

from ccn_tasks import storage

POLICY = "policy.json"
NO_POLICY = dict.fromkeys(("utility", "cost", "eligible", "budget", "cutoff", "doses"))
_LIMITS = ("budget", "cutoff")  # a policy has one or the other


def parse(content: bytes) -> Any:
    """Raises `ValueError` unless it is JSON in which no key is repeated. Of two, the first would be lost in silence."""

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise ValueError("a key is repeated")
        return dict(pairs)

    return json.loads(content, object_pairs_hook=mapping)


def marks(policy: dict[str, Any]) -> dict[str, str]:
    """A hash of each key, by which a later export tells what somebody has edited."""
    return {name: storage.fingerprint(policy.get(name))[:16] for name in NO_POLICY}


def edits(content: bytes, exported: dict[str, str]) -> dict[str, Any] | None:
    """The keys of a file that differ from the `marks` of what was exported, unless it is too damaged to tell."""
    try:
        policy = parse(content)
    except ValueError:
        return None
    if not isinstance(policy, dict) or policy.keys() - NO_POLICY.keys():
        return None
    return {name: policy.get(name) for name, mark in marks(policy).items() if mark != exported[name]}


def still_in_force(edited: dict[str, Any], policy: dict[str, Any]) -> dict[str, Any]:
    """The edits to keys that a new export's policy does not give."""
    given = {name for name, value in policy.items() if value is not None}
    if given.intersection(_LIMITS):
        given.update(_LIMITS)
    return {name: value for name, value in edited.items() if name not in given}
