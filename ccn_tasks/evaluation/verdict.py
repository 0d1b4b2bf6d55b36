"""The findings of an evaluation, in plain words."""

import math
from typing import Any

from ccn_tasks.errors import listing, quote
from ccn_tasks.evaluation.estimates import Interval
from ccn_tasks.evaluation.policy import show

POOR_OVERLAP, NO_OVERLAP = 0.05, 0.5  # shares of people for whom some arm is out of reach


def spell(interval: Interval) -> str:
    """An estimate and its interval, to the digits that the interval's width can bear."""
    ends = [interval[end] for end in ("estimate", "low", "high")]
    width = math.nan if None in ends else ends[2] - ends[1]
    if not 1e-6 < width < 1e12:
        return "{} ({} to {})".format(*map(show, ends))
    digits = max(0, 2 - math.floor(math.log10(width * 3)))
    return "{} ({} to {})".format(*(f"{end:z,.{digits}f}" for end in ends))


def verdict(found: dict[str, Any]) -> dict[str, Any]:
    advantage, overlap, calibration = found["advantage"], found["overlap"], found["calibration"]
    best, capped = (
        quote(advantage["over"]),
        found["study"]["budget"] is not None and advantage["over"] != found["study"]["reference"],
    )
    identified = overlap["no_overlap"] < NO_OVERLAP
    claimed = bool(identified and advantage["low"] > 0)
    if not identified:
        headline = "These data cannot compare the arms: most people had next to no chance of one of them."
    elif claimed:
        headline = "Choosing person by person beats giving everyone the same arm."
    elif found["assigned"][advantage["over"]] == 1:
        headline = f"The policy gives everyone {best}. It finds nobody who would do better on another arm."
    elif advantage["high"] < 0:
        headline = f"Giving everyone {best} beats this policy" + (
            ", if the budget can stretch to it." if capped else "."
        )
    else:
        headline = f"There is no clear evidence that choosing person by person beats giving everyone {best}."

    off = [name for name, arm in calibration["arms"].items() if not arm["calibrated"]]
    held = f"{calibration['coverage_90']['estimate']:.1%} of outcomes fell in its 90% intervals"
    details = [
        f"Per person, the policy's advantage over giving everyone {best} is {spell(advantage)}, and over current "
        f"practice {spell(found['advantage_over_current_practice'])}. Ranges are 95% intervals.",
        f"The model is calibrated on rows that it did not see: {held}."
        if calibration["calibrated"]
        else f"The model is not calibrated{' for ' + listing(off) if off else ''}: {held}. Distrust its distributions.",
        "It can speak for everyone in the table."
        if overlap["supported"] > 1 - 1e-9
        else f"It cannot speak for {1 - overlap['supported']:.1%} of people, whose like it has not seen in every arm.",
    ]
    if overlap["no_overlap"] > POOR_OVERLAP:
        details.append(
            f"Overlap is poor: {overlap['no_overlap']:.0%} of people had almost no chance of some arm, and "
            f"{overlap['weights_capped']:,} weights were capped. For them the estimates rest on the model alone, so "
            "the intervals may be too narrow."
        )
    if claimed:
        strength = found["sensitivity"]["to_overturn"]
        details.append(
            "To erase the advantage, a hidden confounder would have to change the odds of an arm by a factor of "
            + (f"{strength:.2f}." if strength else f"more than {found['sensitivity']['curve'][-1]['strength']:g}.")
        )
    if found["study"]["reference"] is None:
        details.append("Effects need a reference arm. Name one with --reference to see them.")
    return {
        "headline": headline,
        "beats_treat_all": claimed,
        "calibrated": calibration["calibrated"],
        "details": details,
    }
