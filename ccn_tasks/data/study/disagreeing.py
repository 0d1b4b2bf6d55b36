"""The warning for when the design was inferred, and another design would give a different estimate."""

from collections.abc import Callable
from typing import Any

from ccn_tasks.errors import quote


def both_answers(
    found: dict[str, Any],
    outcome: str,
    arm: Callable[[str], str] = quote,
    spell: Callable[[Any], str] = "{0[estimate]:.3g} ({0[low]:.3g} to {0[high]:.3g})".format,
) -> str:
    """Return a warning that quotes both the within-cluster and the observational estimate of an effect.

    `found` is the `disagreement` in a design's notes. `arm` and `spell` format an arm's name and an interval.
    """
    unit = quote(found["unit"])
    return (
        f"The answer depends on the design, which was not stated. Against {arm(found['against'])}, {arm(found['arm'])} "
        f"changes average {outcome} by {spell(found['within'])} if rows are compared within each {unit}, and by "
        f"{spell(found['observational'])} if they are compared by their covariates. If lasting differences between "
        f"one {unit} and another affected the treatment, give --design within. If earlier outcomes did, keep those "
        "among the covariates and give --design observational (in a study file or in Python: design)"
    )


def disagreement_warnings(facts: dict[str, Any]) -> list[str]:
    """Return a list with one warning if a fit's within-cluster and observational estimates disagree, and else []."""
    found = facts["design"]["disagreement"]
    return [both_answers(found, "outcome")] if found else []
