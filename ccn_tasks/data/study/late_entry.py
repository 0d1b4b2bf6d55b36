"""Late entry, or left truncation: a person is in the table only if they had no event before their follow-up began.

Nothing can be known of the time before the first entry. As in Kaplan and Meier's estimate, nobody has the event in it.
"""

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.study.arms import Arms
from ccn_tasks.data.study.follow_up import product_limit, spelt
from ccn_tasks.errors import InputError, quote

MOST_UNSEEN = 0.1  # the share of the other arms who may have had the event before anyone of an arm has entered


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
        moved[own & (entry < np.quantile(entry[own], own.sum() ** -0.5))] = entry.min()
    return moved


def check_arms(y: np.ndarray, event: np.ndarray, entry: np.ndarray, arm: np.ndarray, arms: Arms) -> None:
    """Refuse an arm that comes into view so late that its early survival would be a guess."""
    steady = backdated(entry, arm)
    for at, name in enumerate(arms.names):
        others = arm != at
        first = entry[~others].min()
        times, survival = product_limit(y[others], event[others], np.ones(others.sum()), steady[others])
        if (gone := 1 - survival[times <= first].min(initial=1.0)) > MOST_UNSEEN:
            raise InputError(
                f"Every arm must be followed from the start, but nobody in {quote(name)} entered before "
                f"{spelt(first)}, when {gone:.0%} of the others had had the event. Keep the people who lasted past "
                "that time, and raise every earlier entry to it."
            )
