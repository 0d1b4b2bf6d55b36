"""Telling the user which rows and columns a study does without."""

from typing import Any


def what_was_dropped(notes: dict[str, Any]) -> list[str]:
    """From a sample's notes: lines for its rows and a line for its columns, where any were dropped."""
    lines = []
    left = notes["left_out"]
    if left["no_treatment"] or left["zero_weight"] or any(left["no_outcome"].values()):
        by_arm = ", ".join(f"{arm}: {count:,}" for arm, count in left["no_outcome"].items())
        weightless = f", {left['zero_weight']:,} with no weight" if left["zero_weight"] else ""
        lines.append(
            f"Left out: {left['no_treatment']:,} with no treatment, "
            f"{sum(left['no_outcome'].values()):,} with no outcome ({by_arm}){weightless}"
        )
    if missing := notes.get("missing"):
        counts = ", ".join(f"{name} in {count:,}" for name, count in missing.items())
        lines.append(f"Rows that lack only some outcomes still teach the others: {counts}")
    if notes["unused"]:
        lines.append("Not used: " + ", ".join(f"{name} ({why})" for name, why in notes["unused"].items()))
    return lines
