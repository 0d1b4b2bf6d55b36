"""Detecting an outcome that is a censored time whose event flag was not named, so that all times pass for events."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.errors import InputError, quote

MOST_ROWS = 20_000  # the most rows that are examined
LEAST_TIMES = 5  # an outcome with fewer distinct values is not taken for a time
MANY_TIMES = 20  # an outcome with this many distinct values may be a time, whatever its name
LEAST_ROWS = 10  # the fewest rows that can show a pattern
LEAST_AT_END = 0.05  # the share of rows that administrative censoring leaves at the longest time
FEW_VALUES = 3  # the most values that a flag may have for its pattern to be examined
MOST_VALUES = 8  # the most values that a flag may have, with one for each competing event
NEAR_ZERO = 0.15  # the shortest time is near zero if it is at most this share of the median

# The patterns are for a name's words, in lower case and joined by spaces. A plain name must match whole.
_WORD = re.compile(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*|\d+\w*")
_ENDPOINT = r"surv(ival)?|follow ?up|fu|os|[dpre]fs|event|death|relapse|failure|churn"
_UNIT = r"time|days|weeks|months|years"
_PLAIN_TIME = re.compile(
    rf"(({_ENDPOINT}|[a-z](?=time)) ?)?({_UNIT})( ?to ?({_ENDPOINT}))?( (in )?({_UNIT}))?"
    rf"|(surv(ival)?|follow ?up|os|[dpre]fs|tte|lenfol|duration|tenure)( ({_UNIT}))?"
)
_PLAIN_FLAG = re.compile(
    rf"(({_ENDPOINT}|vital|is|has|had) ?)?"
    r"(f?stat(us)?|event|cens(or(ed|ing)?)?|cnsr|dead|death|died|deceased|relapsed?|churn(ed)?)( (flag|ind|event))?"
)
_MAYBE_TIME = re.compile(
    r"\b(\w{0,8}time(to\w*)?|tt[edfpr]|(day|week|month|year|hour)s|dur(at(ion)?)?|tenure|surv(ival|t)?|follow ?up|fu"
    r"|lenfol|os|[dpre]fs|lifespan)\d?\b|^(t\d?|t?stop|exit|week|spell|account length)$"
)
_MAYBE_FLAG = re.compile(
    r"^((is|has|had) )?(d\d?|e|delta|alive|mort(ality)?|fail(ed|ure)?|recur(red|rence)?|progress(ed|ion)|arrest(ed)?"
    r"|observed|attrition|exited|cancell?ed|default(ed)?|(pg ?)?stat(us)?\d?)( (flag|ind|event))?$"
)
_CENSORING = re.compile(r"\b(\w*cens(or(ed|ing)?)?|cnsr)\d?\b|^(\w{0,4}|(is|had|has) )event\d?( \w+)?$")
_CENSORED_VALUE = re.compile(r"((right|admin\w*) )?cens(or(ed|ing)?)?")
_VITAL_VALUE = re.compile(r"\b(dead|death|died|deceased|alive|living|event)\b")


def check(others: pd.DataFrame, y: np.ndarray, outcome: str, ignored: Sequence[str] = ()) -> list[str]:
    """Raise InputError if `y` is clearly a censored time with an undeclared event flag. Return a warning if unsure.

    `others` holds the columns that have no role, are covariates, or are `ignored`.
    """
    distinct = len(np.unique(y))
    if y.min() < 0 or distinct < LEAST_TIMES:
        return []
    rows = np.random.default_rng(0).permutation(len(y))[:MOST_ROWS] if len(y) > MOST_ROWS else slice(None)
    flags = dict(_flags(others, rows))
    if _PLAIN_TIME.fullmatch(_words(outcome)):
        paired = [name for name in flags if _is_paired(name, outcome)]
        named = paired or [name for name in flags if _PLAIN_FLAG.fullmatch(_words(name))]
        if sure := [name for name in named if _holds_events(flags[name])]:
            raise InputError(f"{_advice(outcome, sure)} If not, name the column with --allow (allow).")

    is_time = _is_named_as_time(outcome)
    suspects = []
    for name, flag in flags.items():
        words = _words(name)
        says_censored = _has_value_censored(flag) or _is_paired(name, outcome) or bool(_CENSORING.search(words))
        is_flag = says_censored or bool(_PLAIN_FLAG.fullmatch(words) or _MAYBE_FLAG.search(words))
        by_names = (is_time and is_flag) or (says_censored and name not in ignored)
        by_pattern = len(flag.categories) <= FEW_VALUES and (
            ((is_time or is_flag or distinct >= MANY_TIMES) and _is_censored_at_end(y[rows], flag.codes))
            or ((is_time or is_flag) and _marks_early_times(y[rows], flag.codes))
        )
        if by_names or by_pattern:
            suspects.append(name)
    return [f"{_advice(outcome, suspects)} Until then, every time counts as an event"] if suspects else []


def check_time_is_first(y: np.ndarray, outcomes: Sequence[str]) -> None:
    """Raise InputError if the first outcome, `y`, does not look like the time to which the event flag belongs."""
    first, *further = outcomes
    is_another = not _is_named_as_time(first) and any(map(_is_named_as_time, further))
    if is_another or len(np.unique(y[~np.isnan(y)])) <= 2:
        raise InputError(
            f"The event flag belongs to the first outcome, but {quote(first)} does not look like the time. Name the "
            "time first. If this is the time, name it with --allow (allow) too."
        )


def _is_named_as_time(name: str) -> bool:
    return bool(_PLAIN_TIME.fullmatch(_words(name)) or _MAYBE_TIME.search(_words(name)))


def _advice(outcome: str, flags: list[str]) -> str:
    flag = " or ".join(map(quote, flags[:3]))
    return (
        f"The outcome {quote(outcome)} looks like a censored time, and {flag} like its event flag. If so, name "
        "the flag with --event (in a study file or in Python: event), coded 1 for an event and 0 for a censored time."
    )


def _words(name: object) -> str:
    return " ".join(_WORD.findall(str(name))).lower()


def _is_paired(name: str, outcome: str) -> bool:
    """Return whether a column's name marks it as the outcome's event flag, as `pstat` does for `ptime`."""
    stem, endings = re.subn(rf" ?({_UNIT})$", "", _words(outcome))
    return bool(stem and endings and re.fullmatch(rf"{re.escape(stem)} ?(stat(us)?|event|ind)", _words(name)))


def _has_value_censored(flag: pd.Categorical) -> bool:
    return any(_CENSORED_VALUE.fullmatch(_words(value)) for value in flag.categories)


def _holds_events(flag: pd.Categorical) -> bool:
    """Return whether the values look like event codes: booleans, numbers among 0, 1 and 2, or words such as "dead"."""
    numbers, _ = values.try_numbers(pd.Series(flag.categories), values.Spelling("."))
    is_vital = any(_VITAL_VALUE.search(_words(value)) for value in flag.categories)
    return bool(np.isin(numbers, (0, 1, 2)).all()) or is_vital or _has_value_censored(flag)


def _flags(table: pd.DataFrame, rows: np.ndarray | slice) -> Iterator[tuple[str, pd.Categorical]]:
    """Yield the name and values of each column that has few enough distinct values to be an event flag."""
    for name, whole in table.items():
        column = values.as_text(whole.iloc[rows]) if values.is_text(whole) else whole.iloc[rows]
        if column.nunique() <= MOST_VALUES + len(values.MISSING):
            codes, distinct = pd.factorize(column.mask(values.is_missing(column)))
            if 2 <= len(distinct) <= MOST_VALUES:
                yield str(name), pd.Categorical.from_codes(codes, list(distinct))


def _is_censored_at_end(y: np.ndarray, flag: np.ndarray) -> bool:
    """Return whether many rows share the longest time and one flag value that most other rows lack."""
    last = y == y.max()
    many = last.sum() >= max(LEAST_ROWS, LEAST_AT_END * len(y))
    return bool(many and np.ptp(flag[last]) == 0 and np.mean(flag[~last] == flag[last][0]) < 0.5)


def _marks_early_times(y: np.ndarray, flag: np.ndarray) -> bool:
    """Return whether one flag value marks most of the shortest times, which are near zero, and few of the longest."""
    if y.min() > NEAR_ZERO * np.median(y):
        return False
    ordered = flag[np.argsort(y, kind="stable")]
    tenth = max(LEAST_ROWS, len(y) // 10)
    return any(np.mean(ordered[:tenth] == code) > 0.7 and np.mean(ordered[-tenth:] == code) < 0.15 for code in (0, 1))
