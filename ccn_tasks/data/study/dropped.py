"""Messages that tell the user which rows and columns were left out of a study, and when overlap is poor."""

from typing import Any

# Thresholds on the share of rows that had almost no chance of getting some arm.
POOR_OVERLAP = 0.05  # an evaluation warns, and does not report giving everyone that arm as a clear choice
NO_OVERLAP = 0.5  # an evaluation recommends nothing, and retraining stops
MOST_WITHOUT_OVERLAP = NO_OVERLAP / 2  # a fit warns. It has no intervals to widen, so it looks only for gross cases


def poor_overlap(facts: dict[str, Any]) -> list[str]:
    """Return a list with one warning if a fit's `facts` show that many rows lack overlap, and otherwise []."""
    if (share := facts.get("no_overlap", 0.0)) <= MOST_WITHOUT_OVERLAP:
        return []
    hint = ". If whole groups, such as classes, got an arm, name the group as the cluster"
    return [
        f"The covariates all but fix the arm of {share:.0%} of the rows, so the effects may be far off. An evaluation "
        f"says how many had next to no chance of an arm, and why{'' if facts['roles'].get('cluster') else hint}"
    ]


def what_was_dropped(notes: dict[str, Any]) -> list[str]:
    """Return lines of text that report which rows and columns were left out, according to a sample's `notes`."""
    lines = []
    left = notes["left_out"]
    if left["no_treatment"] or left["zero_weight"] or any(left["no_outcome"].values()):
        by_arm = ", ".join(f"{arm}: {count:,}" for arm, count in left["no_outcome"].items())
        weightless = f", {left['zero_weight']:,} with zero weight" if left["zero_weight"] else ""
        lines.append(
            f"Left out: {left['no_treatment']:,} with no treatment, "
            f"{sum(left['no_outcome'].values()):,} with no outcome ({by_arm}){weightless}"
        )
    lines += notes.get("not_covered", ())
    if missing := notes.get("missing"):
        counts = ", ".join(f"{name} in {count:,}" for name, count in missing.items())
        lines.append(f"Rows that lack only some outcomes still teach the others: {counts}")
    if notes["unused"]:
        lines.append("Not used: " + ", ".join(f"{name} ({why})" for name, why in notes["unused"].items()))
    return lines
