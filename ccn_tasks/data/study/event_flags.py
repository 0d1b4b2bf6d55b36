"""Noticing a censored time that came without its event flag, in which every time would pass for an event."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.errors import InputError, quote

LOOKED_AT, LEAST_TIMES, LEAST_ROWS = 20_000, 5, 5
LEAST_AT_END = 0.05  # the share of rows that were all still in view when a study closed
MANY_TIMES = 20
PLAIN_VALUES, MOST_VALUES = 3, 8  # of a flag, which has one for each competing event
NEAR_ZERO = 0.15  # of the median
_WORD = re.compile(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*|\d+\w*")
# Each is sought among a name's words, which are joined by spaces.
_TIME = re.compile(
    r"\b(\w{0,5}time(to\w*)?|tt[edfpr]|(day|week|month|year|hour)s|dur(at(ion)?)?|tenure|surv(ival|t)?|follow ?up|fu"
    r"|lenfol|os|[dpre]fs|lifespan)\d?\b|^(t\d?|t?stop|exit|week|spell|account length)$"
)
_CENSORING = re.compile(r"\b(\w*cens(or(ed|ing)?)?|cnsr)\d?\b|^(\w{0,4}|(is|had|has) )event\d?( \w+)?$")
_EVENT = re.compile(
    r"^((is|has|had) )?(d\d?|e|delta|dead|death|died|deceased|alive|mort(ality)?|fail(ed|ure)?|relapsed?"
    r"|recur(red|rence)?|progress(ed|ion)|churn(ed)?|arrest(ed)?|observed|attrition|exited|cancell?ed|default(ed)?)"
    r"( (flag|ind|event))?$"
    r"|^((vital|surv\w*|death|os|[dpre]fs|fu|pg|event) ?)?(stat(us)?|event)\d?$|^fstat$"
)
_CENSORED = re.compile(r"^((right|admin\w*) )?cens(or(ed|ing)?)?$")  # as a value
_TIME_ENDING, _FLAG_ENDING = re.compile(r" ?(time|days|months|years)$"), r" ?(stat(us)?|event|ind)"


def check(others: pd.DataFrame, y: np.ndarray, outcome: str, ignored: Sequence[str] = ()) -> list[str]:
    """Refuse a table whose names leave little doubt, and return a warning for one that only looks the part.

    `others` holds the columns that have no role, are covariates, or are `ignored`.
    """
    distinct = len(np.unique(y))
    if y.min() < 0 or distinct < LEAST_TIMES:
        return []
    rows = np.random.default_rng(0).permutation(len(y))[:LOOKED_AT] if len(y) > LOOKED_AT else slice(None)
    y, is_time = y[rows], _is_named(outcome, _TIME)
    flags = dict(_flags(others, rows))
    telling = [name for name, flag in flags.items() if _says_censored(flag) or _is_paired(name, outcome)]
    named = [name for name in flags if name in telling or _is_named(name, _CENSORING) or _is_named(name, _EVENT)]
    plain = [name for name, flag in flags.items() if len(flag.categories) <= PLAIN_VALUES]
    if is_time and (sure := telling or [name for name in named if name in plain]):
        raise InputError(f"{_advice(outcome, sure)} If not, name the column with --allow (allow).")
    suspects = []
    for name, flag in flags.items():
        is_event = name in named
        if name in plain:
            is_named = (name in telling or _is_named(name, _CENSORING)) and name not in ignored
            closes = (is_time or is_event or distinct >= MANY_TIMES) and _closes(y, flag.codes)
            is_suspect = is_named or closes or ((is_time or is_event) and _tops(y, flag.codes))
        else:
            is_suspect = (is_time and is_event) or (name in telling and name not in ignored)
        if is_suspect:
            suspects.append(name)
    return [f"{_advice(outcome, suspects)} Until then, every time counts as an event"] if suspects else []


def _advice(outcome: str, flags: list[str]) -> str:
    flag = " or ".join(map(quote, flags[:3]))
    return (
        f"The outcome {quote(outcome)} looks like a censored time, and {flag} like its event flag. If so, name "
        "the flag with --event (in a study file or in Python: event), coded 1 for an event and 0 for a censored time."
    )


def _is_named(name: str, pattern: re.Pattern) -> bool:
    return bool(pattern.search(_words(name)))


def _words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


def _is_paired(name: str, outcome: str) -> bool:
    """As `pstat` is with `ptime`, or `graft_status` with `graft_days`."""
    stem, endings = _TIME_ENDING.subn("", _words(outcome))
    return bool(stem and endings and re.fullmatch(re.escape(stem) + _FLAG_ENDING, _words(name)))


def _says_censored(flag: pd.Categorical) -> bool:
    return any(_is_named(str(value), _CENSORED) for value in flag.categories)


def _flags(table: pd.DataFrame, rows: np.ndarray | slice) -> Iterator[tuple[str, pd.Categorical]]:
    """The columns with few enough values to be a flag."""
    for name, whole in table.items():
        column = values.as_text(whole.iloc[rows]) if values.is_text(whole) else whole.iloc[rows]
        if column.nunique() <= MOST_VALUES + len(values.MISSING):
            codes, distinct = pd.factorize(column.mask(values.is_missing(column)))
            if 2 <= len(distinct) <= MOST_VALUES:
                yield str(name), pd.Categorical.from_codes(codes, list(distinct))


def _closes(y: np.ndarray, flag: np.ndarray) -> bool:
    """Whether many rows share the longest time and one value of the flag, which the other rows mostly lack."""
    last = y == y.max()
    many = last.sum() >= max(2 * LEAST_ROWS, LEAST_AT_END * len(y))
    return bool(many and np.ptp(flag[last]) == 0 and np.mean(flag[~last] == flag[last][0]) < 0.5)


def _tops(y: np.ndarray, flag: np.ndarray) -> bool:
    """Whether one value of the flag holds most of the shortest times, which are near zero, and few of the longest."""
    if y.min() > NEAR_ZERO * np.median(y):
        return False
    ordered = flag[np.argsort(y, kind="stable")]
    tenth = max(2 * LEAST_ROWS, len(y) // 10)
    return any(np.mean(ordered[:tenth] == code) > 0.7 and np.mean(ordered[-tenth:] == code) < 0.15 for code in (0, 1))
