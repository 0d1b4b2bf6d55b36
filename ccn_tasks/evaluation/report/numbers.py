"""Numbers as the report prints them."""

import math
from collections.abc import Sequence
from statistics import median
from typing import Final

from ccn_tasks.evaluation.inference.policy import show
from ccn_tasks.evaluation.inference.tails import STRENGTHS
from ccn_tasks.intervals import Interval

ENDS: Final = ("estimate", "low", "high")


def decimals(quantities: Sequence[Interval | float]) -> int | None:
    """Return one number of decimal places for all these quantities, suited to the widths of their intervals.

    It is None where they are too large or too small to write without an exponent.

    >>> decimals([{"estimate": 12.3456, "low": 10.1, "high": 14.6}, {"estimate": 0.5, "low": 0.49, "high": 0.51}])
    3
    """
    numbers = [each[end] if isinstance(each, dict) else each for each in quantities for end in ENDS]
    if all(number is not None and abs(number) < 1e12 and number % 1 == 0 for number in numbers):
        return 0
    widths = [_width(each) for each in quantities if isinstance(each, dict)]
    if not any(widths):
        values = [each["estimate"] if isinstance(each, dict) else each for each in quantities]
        widths = [abs(value) / 3 for value in values if value]
    if not (widths := [width for width in widths if width > 0]):
        return 0
    if not 1e-6 < min(widths) <= max(widths) < 1e12:
        return None
    return max(0, _bearable(median(widths)), _bearable(min(widths)) - 1)


def fixed(value: float | None, places: int | None) -> str:
    """Format a number to `places` decimal places, with thousands separators, or as `show` does if either is None."""
    return show(value) if value is None or places is None else f"{value:z,.{places}f}"


def parts(interval: Interval, places: int | None) -> tuple[str, str]:
    """Return an interval as two strings: the estimate, and "low to high", which is empty if the two are equal."""
    estimate, low, high = (fixed(interval[end], places) for end in ENDS)
    return estimate, "" if interval["low"] == interval["high"] is not None else f"{low} to {high}"


def spell(interval: Interval) -> str:
    """Format an estimate and its interval, to the precision that the interval's width justifies.

    >>> spell({"estimate": 12.3456, "low": 10.1, "high": 14.6})
    '12.3 (10.1 to 14.6)'
    """
    return spell_alike([interval])[0]


def spell_alike(intervals: Sequence[Interval]) -> list[str]:
    """Format each interval as "estimate (low to high)", all to the same number of decimal places."""
    places = decimals(intervals) if any(map(_width, intervals)) else None
    every = (parts(interval, places) for interval in intervals)
    return [f"{estimate} ({limits})" if limits else estimate for estimate, limits in every]


def amount(value: float) -> str:
    """Format a cost or a budget, rounded to whole units if it is 100 or more."""
    return f"{value:,.0f}" if 100 <= value < 1e15 else show(float(value))


def percent(share: float) -> str:
    """Format a share as a percentage with one decimal place."""
    return f"{share:.1%}"


def rough_percent(share: float) -> str:
    """Format a share as a whole percentage, or as "under 1%" or "over 99%" where it would round to 0 or 100."""
    return "under 1%" if 0 < share < 0.005 else "over 99%" if 0.995 <= share < 1 - 1e-9 else f"{share:.0%}"


def spell_p(p: float) -> str:
    """Format a p-value as "p = 0.123", or as "p < 0.001"."""
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def spell_strength(strength: float | None) -> str:
    """Format a confounder's strength to two places. None becomes "more than" the greatest strength tried."""
    return f"{strength:.2f}" if strength else f"more than {STRENGTHS[-1]:g}"


def _width(interval: Interval) -> float:
    if any(interval[end] is None or math.isnan(interval[end]) for end in ENDS):
        return 0.0
    return interval["high"] - interval["low"]


def _bearable(width: float) -> int:
    return 2 - math.floor(math.log10(width * 3))
