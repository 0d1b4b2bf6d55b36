"""Late entry, or left truncation: a person is in the table only if they had no event before their follow-up began.

Nothing can be known of the time before the first entry. As in Kaplan and Meier's estimate, nobody has the event in it.
"""

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.study.arms import Arms
from ccn_tasks.data.study.follow_up import product_limit
from ccn_tasks.errors import InputError, quote

LEAST_MISSED = 5  # events in the other arms, before an arm has come into view, that are more than chance


def read_entries(column: pd.Series, y: np.ndarray, spelling: values.Spelling) -> tuple[np.ndarray, np.ndarray]:
    """The times, now NaN too where a row lacks its entry or was followed for no time at all, and the entries."""
    entry = values.numbers(column, spelling, " to be a time of entry")
    if (bad := (entry < 0) | (entry > y)).any():
        values.refuse(column, bad, "hold a time from zero up to the outcome's, on the same scale")
    is_followed = (entry < y) | (entry == 0)
    return np.where(is_followed, y, np.nan), entry


def backdated(entry: np.ndarray, arm: np.ndarray) -> np.ndarray:
    """With each arm's earliest entrants, about the root of its rows in number, followed from the first entry of all.

    Otherwise one early event, among the very few who are then at risk, would pull the whole curve down.
    """
    moved = entry.copy()
    for own in (arm == each for each in np.unique(arm)):
        moved[own & (entry < _in_view_from(entry[own]))] = entry.min()
    return moved


def blank_warnings(column: pd.Series, entry: np.ndarray) -> list[str]:
    """A blank may have been meant as a follow-up from the start."""
    if not (blank := int(np.isnan(entry).sum())):
        return []
    return [
        f"The entry {quote(column.name)} is empty in {blank:,} of the rows, which count as having no outcome. If they "
        "were followed from the start, fill in 0"
    ]


def check_arms(y: np.ndarray, event: np.ndarray, entry: np.ndarray, arm: np.ndarray, arms: Arms) -> None:
    """Refuse an arm that comes into view so much later than the others that it would be credited with their events.

    That is when the share of them who had the event in between is above the standard error of the arm's own risk.
    """
    steady = backdated(entry, arm)
    for at, name in enumerate(arms.names):
        others = arm != at
        times, survival = product_limit(y[others], event[others], np.ones(others.sum()), steady[others])
        since = _in_view_from(entry[others])
        until = _in_view_from(entry[~others])
        before, after = (survival[times <= end].min(initial=1.0) for end in (since, until))
        risk = min(1 - survival[-1], 0.5)
        missed = np.count_nonzero(event & others & (y > since) & (y <= until))
        if missed >= LEAST_MISSED and before - after > np.sqrt(risk * (1 - risk) / (~others).sum()):
            raise InputError(
                f"The arms must be followed from the same time, but next to nobody in {quote(name)} entered before "
                f"{until:.6g}, when {1 - after:.1%} of the others had had the event. To compare the arms from then on, "
                "keep the people who lasted past that time, and raise every earlier entry to it."
            )


def _in_view_from(entry: np.ndarray) -> float:
    return float(np.quantile(entry, len(entry) ** -0.5))
