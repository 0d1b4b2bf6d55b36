"""A time to an event: reading its event flag, and finding how far the follow-up reaches."""

from decimal import ROUND_FLOOR, Context

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.errors import InputError, quote

# Were there no events, each arm would still have this share of its people in view at the horizon, and this number.
LEAST_SHARE = 0.05
LEAST_FOLLOWED = 20
LEAST_EVENTS = 8
_TYPABLE = Context(prec=6, rounding=ROUND_FLOOR)


def read_times(time: pd.Series, event: pd.Series, spelling: values.Spelling) -> tuple[np.ndarray, np.ndarray]:
    """Return the times, with NaN where the time or its flag is missing, and whether each row's event was observed."""
    y = values.numbers(time, spelling)
    flag, unreadable = values.try_numbers(event, spelling)
    if (bad := unreadable | ~(np.isin(flag, (0, 1)) | np.isnan(flag))).any():
        values.refuse(event, bad, "be 1 where the event was seen and 0 where the time is censored", _recoding(flag))
    if (y < 0).any():
        values.refuse(time, y < 0, "hold a time of zero or more")
    return np.where(np.isnan(flag), np.nan, y), flag == 1


def _recoding(flag: np.ndarray) -> str:
    """Return advice on recoding an event flag to 1 and 0. It is never recoded here, as a wrong guess inverts it."""
    if set(flag[~np.isnan(flag)]) == {1, 2}:
        return " If 1 is censored and 2 is the event, as in R's survival package, subtract 1 from the column."
    return " If it names competing causes, give the one of interest with --cause. Otherwise recode it as 1 and 0."


def check_coding(y: np.ndarray, event: np.ndarray, flag: str | None) -> list[str]:
    """Return a warning if the event flag looks reversed, because nearly all events come after most censored times."""
    seen, censored = (y[own & ~np.isnan(y)] for own in (event, ~event))
    if min(len(seen), len(censored)) < LEAST_EVENTS or np.quantile(seen, 0.1) < np.quantile(censored, 0.8):
        return []
    return [
        f"Nearly all the events in {quote(flag)} come after most of the censored times. It must be 1 where the event "
        "was seen. If 1 means censored, subtract the column from 1"
    ]


def product_limit(
    y: np.ndarray, event: np.ndarray, weight: np.ndarray, entry: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct times and the Kaplan-Meier survival past each. A row is at risk after its `entry`.

    >>> y, seen = np.array([1.0, 2.0, 3.0, 4.0]), np.array([True, False, True, False])
    >>> product_limit(y, seen, np.ones(4), entry=np.array([0.0, 0.0, 1.5, 1.5]))[1].tolist()
    [0.5, 0.5, 0.25, 0.25]
    """
    times, endings, at_risk = risk_table(y, event, weight, entry)
    return times, np.cumprod(1 - np.minimum(endings / at_risk, 1))


def aalen_johansen(
    y: np.ndarray, event: np.ndarray, of_cause: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct times and the rise in one cause's cumulative incidence at each (Aalen and Johansen, 1978).

    >>> y, event = np.array([1.0, 2.0, 3.0, 4.0]), np.array([True, False, True, True])
    >>> aalen_johansen(y, event, y >= 3, np.ones(4))[1].tolist()
    [0.0, 0.0, 0.375, 0.375]
    """
    times, survival = product_limit(y, event, weight, None)
    _, endings, at_risk = risk_table(y, of_cause, weight, None)
    return times, np.append(1.0, survival[:-1]) * endings / at_risk


def restricted_mean_scores(
    y: np.ndarray, event: np.ndarray, weight: np.ndarray, entry: np.ndarray, horizon: float
) -> np.ndarray:
    """Return each row's pseudo-value of the Kaplan-Meier restricted mean, by the infinitesimal jackknife.

    Their weighted mean is the restricted mean, and their spread gives its variance. Uncensored, they are the times:

    >>> y = np.array([1.0, 2.0, 6.0])
    >>> restricted_mean_scores(y, np.ones(3, bool), np.ones(3), np.zeros(3), horizon=5.0).round(9).tolist()
    [1.0, 2.0, 5.0]
    """
    times, endings, at_risk = risk_table(y, event, weight, entry)
    hazard = np.minimum(endings / at_risk, 1)
    widths = np.diff(np.minimum(times, horizon), append=horizon)
    area_after = (np.cumprod(1 - hazard) * widths)[::-1].cumsum()[::-1]
    loss = area_after / np.maximum(at_risk - endings, 1e-300)  # of area, for one more event at each time
    expected = np.append(0, np.cumsum(loss * hazard))
    step = np.searchsorted(times, y)
    since = np.where(entry > 0, np.searchsorted(times, entry, "right"), 0)
    influence = expected[step + 1] - expected[since] - event * loss[step]
    return min(times[0], horizon) + area_after[0] + weight.sum() * influence


def risk_table(
    y: np.ndarray, event: np.ndarray, weight: np.ndarray, entry: np.ndarray | None, ratio: np.ndarray | float = 1.0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct times, the weight of the events at each, and the weight at risk, scaled by `ratio`."""
    times, step = np.unique(y, return_inverse=True)
    exposure = weight * ratio
    at_risk = _from_each_on(step, exposure, len(times))
    if entry is not None:
        at_risk -= _from_each_on(np.searchsorted(times, entry, "right"), exposure * (entry > 0), 1 + len(times))[1:]
    return times, np.bincount(step, weight * event), at_risk


def _from_each_on(step: np.ndarray, weight: np.ndarray, steps: int) -> np.ndarray:
    return np.bincount(step, weight, steps)[::-1].cumsum()[::-1]


def reach(y: np.ndarray, event: np.ndarray, arm: np.ndarray) -> float:
    """Return the latest time to which every arm has enough follow-up, rounded down to six significant digits."""
    latest = float(y.max())
    for own in (arm == each for each in np.unique(arm)):
        times, lost = np.unique(y[own & ~event], return_counts=True)
        later = own.sum() - np.searchsorted(np.sort(y[own]), times, "right")
        followed = np.cumprod(later / (later + lost))  # the reverse Kaplan-Meier estimate
        too_few = followed < np.clip(LEAST_FOLLOWED / own.sum(), LEAST_SHARE, 0.5)
        latest = float(times[too_few].min(initial=latest))
    return float(_TYPABLE.create_decimal(repr(latest)))


def choose_horizon(y: np.ndarray, event: np.ndarray, arm: np.ndarray, wanted: float | None, outcome: str) -> float:
    """Return `wanted` as the horizon, or by default the longest that the follow-up supports.

    Raise InputError if it is outside the follow-up, or if too few events come before it.
    """
    latest = reach(y, event, arm)
    if wanted is not None and not 0 < wanted <= latest:
        raise InputError(
            f"The horizon must be above 0 and within the follow-up of every arm, which reaches {spelt(latest)} in "
            f"{quote(outcome)}, but it is {spelt(wanted)}."
        )
    horizon = latest if wanted is None else float(wanted)
    if (count := int((event & (y > 0) & (y <= horizon)).sum())) < LEAST_EVENTS:
        raise InputError(
            f"A time to an event needs {LEAST_EVENTS} events after time 0 and within the follow-up, which reaches "
            f"{spelt(horizon)} in {quote(outcome)}, but there are {count}. The event flag is 1 where one was seen."
        )
    return horizon


def spelt(time: float) -> str:
    """Format a time as a user would type it in an expression."""
    return f"{time:.15g}"
