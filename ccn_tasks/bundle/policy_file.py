"""A bundle's policy.json. Users may edit this file, so the bundle's hash does not cover it."""

import json
from typing import Any

from ccn_tasks import storage

POLICY = "policy.json"
NO_POLICY = dict.fromkeys(("utility", "cost", "eligible", "budget", "cutoff", "doses"))
_LIMITS = ("budget", "cutoff")  # a policy has one or the other


def parse(content: bytes) -> Any:
    """Return the parsed JSON. Raise ValueError if it is invalid or repeats a key, which would silently lose a value."""

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise ValueError("a key is repeated")
        return dict(pairs)

    return json.loads(content, object_pairs_hook=mapping)


def marks(policy: dict[str, Any]) -> dict[str, str]:
    """Return a short hash of each policy key's value, so that a later export can tell which keys a user edited."""
    return {name: storage.fingerprint(policy.get(name))[:16] for name in NO_POLICY}


def edits(content: bytes, exported: dict[str, str]) -> dict[str, Any] | None:
    """Return the keys and values that a user changed in a policy file, or None if the file is invalid.

    `exported` is the result of `marks` for the policy as it was exported.
    """
    try:
        policy = parse(content)
    except ValueError:
        return None
    if not isinstance(policy, dict) or policy.keys() - NO_POLICY.keys():
        return None
    return {name: policy.get(name) for name, mark in marks(policy).items() if mark != exported[name]}


def still_in_force(edited: dict[str, Any], policy: dict[str, Any]) -> dict[str, Any]:
    """Return the user's edits that survive a new export: those whose keys the new `policy` does not set.

    A new budget or cutoff overrides an edit to either.
    """
    given = {name for name, value in policy.items() if value is not None}
    if given.intersection(_LIMITS):
        given.update(_LIMITS)
    return {name: value for name, value in edited.items() if name not in given}
