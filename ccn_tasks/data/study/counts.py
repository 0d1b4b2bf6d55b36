"""Tables of counts, in which one row stands for several people who are alike in every column."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.study.covariates import AN_ID, FREE_TEXT, choose_covariates
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.errors import InputError, quote

MOST_PEOPLE = 10_000_000
_COUNT_NAME = re.compile(r"\W*(n|counts?|freq|frequency|people|persons|n_?(people|persons|rows|users))\W*", re.I)
_LEAST_ALIKE = 20  # people beyond the first in each row, summed. With fewer, outcomes may be alike by chance
_LEAST_VARIETY = 2 / 3
_MOST_CELLS = 100  # the largest cells (groups with equal covariates and arm) that `_variety` examines
_LEAST_ROWS = 16  # with fewer, rows may all differ by chance


def one_row_each(table: pd.DataFrame, roles: Roles, spelling: values.Spelling) -> tuple[pd.DataFrame, Roles]:
    """Expand a table of counts to one row per person. Return it, and the roles with id-like columns set to ignored.

    Each new row keeps the index label of its source row. Raise InputError if an id is named, if there are too many
    people, or if the outcomes look like group means.
    """
    assert roles.count
    if roles.id:
        raise InputError(
            f"A row that stands for several people has no single id, but {quote(roles.id)} is named as the id. Leave "
            "out the id, or name it as the cluster if its people belong together."
        )
    count = read_counts(table[roles.count], spelling)
    if count.sum() > MOST_PEOPLE:
        raise InputError(
            f"The counts may add up to {MOST_PEOPLE:,} people at most, but {quote(roles.count)} adds up to "
            f"{count.sum():,.0f}."
        )
    covariates, unused, _ = choose_covariates(table, roles, spelling, ())
    ids = [name for name, reason in unused.items() if reason in (AN_ID, FREE_TEXT)]
    if roles.count not in roles.allow and _holds_means(table, covariates, roles, count, spelling):
        raise InputError(
            f"With a count, all the people in a row must have had the same outcome, but {quote(roles.outcomes[0])} "
            "looks like the mean of each group. A mean hides how its people differ, so every interval would be far too "
            "narrow. Give a row for each person, or a row for each outcome that occurs in a group. To study the "
            f"groups' means themselves, name {quote(roles.count)} with --weight in place of --count. If the people "
            "really were alike, also name it with --allow (in a study file or in Python: weight, allow)."
        )
    return table.iloc[np.repeat(np.arange(len(table)), count.astype(int))], replace(roles, ignore=[*roles.ignore, *ids])


def read_counts(column: pd.Series, spelling: values.Spelling) -> np.ndarray:
    """Return the number of people that each row stands for. Raise InputError unless each is a whole number >= 0."""
    count = values.numbers(column, spelling)
    if (bad := ~((count >= 0) & (count == count.round()))).any():
        values.refuse(column, bad, "hold a whole number of people, zero or more")
    return count


def check_weights(table: pd.DataFrame, roles: Roles, weight: np.ndarray, spelling: values.Spelling) -> None:
    """Raise InputError if the weights look like counts of people. Unlike a count, a weight adds no sample size.

    Weights look like counts if they are whole numbers, and either the column is named like a count, or the table lists
    each combination of values once. They are accepted if the outcomes are group means, or if the column is in `allow`.
    """
    if roles.weight in roles.allow or weight.max() <= 1 or (weight != weight.round()).any():
        return
    others = table.drop(columns=roles.weight)
    few_combinations = np.log(others.nunique(dropna=False)).sum() <= np.log(2 * len(table))
    is_tabulated = len(table) >= _LEAST_ROWS and few_combinations and not others.duplicated().any()
    looks_like_counts = is_tabulated or _COUNT_NAME.fullmatch(str(roles.weight))
    if not looks_like_counts:
        return
    if not _holds_means(table, choose_covariates(table, roles, spelling, ()).table, roles, weight, spelling):
        raise InputError(
            f"Is {quote(roles.weight)} the number of people in each row? As a weight, it would give a sample size of "
            f"{len(table):,} people and not {weight.sum():,.0f}. If it counts people, name it with --count. If it "
            "is a sampling weight, also name it with --allow (in a study file or in Python: count, allow)."
        )


def _holds_means(
    table: pd.DataFrame, covariates: pd.DataFrame, roles: Roles, count: np.ndarray, spelling: values.Spelling
) -> bool:
    """Return whether some outcome looks like a mean over each row's people, rather than a value that each one had.

    Real people's outcomes differ within some cell (rows with equal covariates and arm), and take about as many values
    there as chance would give. Fractions between 0 and 1 count as rates, however they are rounded.
    """
    if np.maximum(count - 1, 0).sum() < _LEAST_ALIKE:
        return False
    columns = [table[name] for name in (roles.treatment, roles.cluster) if name]
    columns += [each for _, each in covariates.items()]
    cell = table.groupby([pd.factorize(each)[0] for each in columns]).ngroup().to_numpy()
    for name in (name for name in roles.outcomes if table[name].nunique() > 2):
        outcome = values.numbers(table[name], spelling)
        people = pd.Series(count)[count > 0].groupby([cell[count > 0], outcome[count > 0]]).sum()
        is_rate = np.nanmin(outcome) >= 0 and np.nanmax(outcome) <= 1
        if is_rate or people.index.get_level_values(0).is_unique or _variety(people) < _LEAST_VARIETY:
            return True
    return False


def _variety(people: pd.Series) -> float:
    """Return the number of distinct outcomes in the largest cells, divided by the number expected by chance.

    `people` holds counts indexed by cell and outcome. The expectation is for draws from the whole table's outcomes,
    within each cell's own range.
    """
    pooled = people.groupby(level=1).sum()
    seen = expected = 0.0
    for cell in people.groupby(level=0).sum().nlargest(_MOST_CELLS).index:
        own = people.loc[cell]
        in_range = pooled.loc[own.index.min() : own.index.max()]
        seen += len(own)
        expected += (1 - (1 - in_range / in_range.sum()) ** own.sum()).sum()
    return seen / expected
