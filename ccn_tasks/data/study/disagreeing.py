"""What to tell the user if the design was guessed, and another would give a different answer."""

from collections.abc import Callable
from typing import Any

from ccn_tasks.errors import quote


def both_answers(
    found: dict[str, Any],
    outcome: str,
    arm: Callable[[str], str] = quote,
    spell: Callable[[Any], str] = "{0[estimate]:.3g} ({0[low]:.3g} to {0[high]:.3g})".format,
) -> str:
    """From the `disagreement` among a design's notes. `arm` and `spell` put an arm and an interval into words."""
    unit = quote(found["unit"])
    return (
        f"The answer depends on the design, which was not stated. Against {arm(found['against'])}, {arm(found['arm'])} "
        f"changes average {outcome} by {spell(found['within'])} if rows are compared within each {unit}, and by "
        f"{spell(found['observational'])} if they are compared by their covariates. If lasting differences between "
        f"one {unit} and another affected the treatment, give --design within. If earlier outcomes did, keep those "
        "among the covariates and give --design observational (in a study file or in Python: design)"
    )


def disagreement_warnings(facts: dict[str, Any]) -> list[str]:
    """From what a fit says of its study: a warning, if the two comparisons differ."""
    found = facts["design"]["disagreement"]
    return [both_answers(found, "outcome")] if found else []
