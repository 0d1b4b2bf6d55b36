"""Detecting survival tables that would be misread: start-stop rows with a change of arm, and undeclared late entry."""

import re

import numpy as np
import pandas as pd
from scipy.special import bdtrc, pdtr

from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.columns import is_named_as_id
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.errors import InputError, quote

MOST_SPELLS = 20  # the most rows per person, on average, for a column not named as an id to be tried as one
LEAST_LINKS = 5
LINKED = 0.9  # the share of later spells that must start where the one before stopped
LEAST_EXPECTED = 6.0  # people with two events, were the rows independent. Chance then gives none once in 400 tables
MISTYPED = 0.005  # the share of rows that may have a time before their entry
BY_CHANCE = 1e-4
_ENTRY_NAME = re.compile(r"entry|enter|enrol|t?start|begin", re.IGNORECASE)


def check(
    table: pd.DataFrame, roles: Roles, spelling: values.Spelling, arm: np.ndarray, y: np.ndarray, event: np.ndarray
) -> None:
    """Raise InputError if a person has several follow-up rows (start-stop spells) and changes arm between them.

    The person's id may be in any column. Concurrent rows that share an id, such as a patient's two eyes, are accepted.
    """
    ids = [name for name in table if name == roles.id or is_named_as_id(table[name])]
    others = [name for name in table if name not in (*ids, roles.treatment, *roles.outcomes, roles.event)]
    others.sort(key=lambda name: (name != roles.cluster, pd.api.types.is_float_dtype(table[name])))
    for name in (*ids, *others):
        person = pd.factorize(table[name])[0]
        people = person.max(initial=-1) + 1
        if people == len(table) or (name not in (*ids, roles.cluster) and people * MOST_SPELLS < len(table)):
            continue
        order = np.lexsort((y, person))
        order = order[person[order] >= 0]
        is_same = person[order[1:]] == person[order[:-1]]
        earlier = order[:-1][is_same]
        later = order[1:][is_same]
        changes = later[arm[later] != arm[earlier]]
        if not len(changes):
            continue
        is_one_follow_up = name in ids and _ends_once(person[order], event[order])
        goes_on = y[later] > y[earlier]  # or else a copy of the time would pass for the start
        if is_one_follow_up or _has_starts(table[others].iloc[later[goes_on]], y[earlier[goes_on]], spelling):
            raise InputError(
                f"Each person must keep one arm throughout their follow-up, but {quote(roles.treatment)} changes for "
                f"{len(np.unique(person[changes])):,} people whose rows share {quote(name)}, first in "
                f"{values.row_name(table.index, int(changes.min()))}. These are start and stop rows. Taken as separate "
                "people, they would credit the later arm with the time that each had to survive to get it (immortal "
                "time bias). Give one row for each person, with the arm that they had at time 0 or at a landmark time "
                "from which follow-up is counted. Or use a Cox model with a time-varying treatment."
            )


def check_entry(table: pd.DataFrame, roles: Roles, spelling: values.Spelling, y: np.ndarray) -> None:
    """Raise InputError if a column looks like an undeclared entry time: far fewer times are below it than by chance.

    A column that is not a covariate is tested only if its name suggests an entry, such as "enrol" or "start".
    """
    ordered = np.sort(y)
    for name in table.columns.difference([*roles.named, *roles.allow], sort=False):
        is_covariate = name not in roles.ignore and name in (roles.covariates or table)
        if not is_covariate and not _ENTRY_NAME.search(name):
            continue
        entry, unreadable = values.try_numbers(table[name], spelling)
        if unreadable.any() or (entry < 0).any() or np.mean(entry > y) > MISTYPED or np.mean(entry < y) < LINKED:
            continue
        expected = np.searchsorted(ordered, np.nan_to_num(entry)).sum() / len(y)  # were the two unrelated
        if pdtr(np.sum(entry > y), expected) < BY_CHANCE:
            raise InputError(
                f"The outcome {quote(roles.outcomes[0])} is all but never below {quote(name)}, which looks like the "
                "time of entry. Those who had the event before they could enter are then missing, and survival would "
                "come out too high. If so, name the column with --entry. If it is no such time, name it with --allow "
                "(in a study file or in Python: entry, allow)."
            )


def _has_starts(later: pd.DataFrame, stops: np.ndarray, spelling: values.Spelling) -> bool:
    """Return whether some column of the `later` spells equals the previous spells' `stops`, or those plus 1."""
    if len(later) < LEAST_LINKS:
        return False
    gaps = (values.try_numbers(column, spelling)[0] - stops for _, column in later.items())
    return any(np.mean(gap == step) >= LINKED for gap in gaps for step in (0, 1))


def _ends_once(person: np.ndarray, event: np.ndarray) -> bool:
    """Return whether nobody has two events, although many would if a person's rows were independent."""
    rows = np.bincount(person)
    expected = bdtrc(1, rows[rows > 1], event.mean()).sum()
    return bool(np.bincount(person, event).max() <= 1 and expected >= LEAST_EXPECTED)
