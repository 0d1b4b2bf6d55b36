"""Choosing and typing the columns that describe a person: the covariates, and those that utilities and costs use."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.columns import holds_decimals, is_free_text, is_id, typed
from ccn_tasks.data.cells.letter_case import unclear_pair
from ccn_tasks.data.cells.names import Header, key, natural
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.study.roles import Roles, Trait
from ccn_tasks.errors import InputError, cell, quote

MAX_COVARIATES = 2000
MAX_CATEGORIES = 10_000
# Reasons for not using a column.
AN_ID = "an id"
FREE_TEXT = "free text"


class Covariates(NamedTuple):
    """The result of `choose_covariates`: the covariates, the columns that were not used and why, and warnings."""

    table: pd.DataFrame  # typed, and sorted by name so that the file's order of columns cannot matter
    unused: dict[str, str]  # why each other candidate is not a covariate
    warnings: list[str]  # these go into the bundle, so they quote no cell


def choose_covariates(table: pd.DataFrame, roles: Roles, spelling: Spelling, taken: Collection[str]) -> Covariates:
    """Select and type the covariates: those named in `roles`, or else every column with no role that is not `taken`.

    Empty and constant columns are dropped, and so are id-like ones unless they were named as covariates or allowed.
    """
    others = set(table.columns) - {*roles.named, *roles.ignore, *taken}
    names = sorted(set(roles.covariates) or others, key=natural)
    if len(names) > MAX_COVARIATES:
        raise InputError(f"A study may have {MAX_COVARIATES:,} covariates at most, but this one has {len(names):,}.")
    kept = {}
    unused = {}
    warnings = []
    for name in names:
        column = typed(table[name], spelling, categorical=name in roles.categorical)
        if column.isna().all():
            unused[name] = "empty"
        elif column.notna().all() and (column == column.iloc[0]).all():
            unused[name] = "constant"
        elif name not in (*roles.allow, *roles.covariates) and is_id(column):
            unused[name] = FREE_TEXT if is_free_text(column) else AN_ID
            if holds_decimals(column):
                raise InputError(
                    f"Column {quote(name)} holds numbers with other text that is not one unit throughout, such as "
                    f"{cell(column.cat.categories[0])}. If it is a covariate, convert it to one unit. If not, leave it "
                    "out with --ignore (in a study file or in Python: ignore)."
                )
        elif isinstance(column.dtype, pd.CategoricalDtype):
            kept[name] = _sorted_levels(column)
            if name not in roles.categorical and unclear_pair(list(column.cat.categories)):
                warnings.append(
                    f"Some short labels of {quote(name)} differ only in letter case, and are kept apart. If they mean "
                    "the same, spell them alike. If not, name the column as categorical"
                )
        else:
            kept[name] = column
    if not kept and not roles.time:
        why = "".join(f" {quote(name)} is {reason}." for name, reason in list(unused.items())[:5])
        raise InputError(f"A study needs at least one covariate that varies, but this one has none.{why}")
    return Covariates(pd.DataFrame(kept, copy=False) if kept else table[[]], unused, warnings)


def personal_columns(
    table: pd.DataFrame, names: Collection[str], roles: Roles, spelling: Spelling, *, every_number: bool
) -> pd.DataFrame:
    """Return the columns `names`, typed for utility and cost expressions. `every_number` adds all numeric columns.

    If `names` is a mapping, it gives the labels that expressions compare each column with. Columns that are not known
    when the arm is chosen, such as the outcome, are left out: in an expression, they refer to the arm being considered.
    """
    header = Header(table.columns)
    later = roles.columns(Trait.AFTER_CHOICE)
    personal = pd.DataFrame(index=table.index)
    for given in names:
        name = header.find(given, "used by a utility or a cost")
        if name not in later:
            named = names[given] if isinstance(names, Mapping) else ()
            personal[name] = _for_expressions(table[name], spelling, named, categorical=name in roles.categorical)
    if every_number:
        return table.drop(columns=later).select_dtypes(["number", "bool"]).assign(**personal)
    return personal


def _sorted_levels(column: pd.Series) -> pd.Series:
    levels = column.cat.categories
    if len(levels) > MAX_CATEGORIES:
        raise InputError(
            f"A covariate may have {MAX_CATEGORIES:,} categories, but {quote(column.name)} has {len(levels):,}. "
            "Group them, or ignore the column."
        )
    return column.cat.reorder_categories(sorted(levels, key=key))


def _for_expressions(
    column: pd.Series, spelling: Spelling, named: Collection[str], *, categorical: bool
) -> pd.Series | np.ndarray:
    """Return the column as floats if it holds numbers or dates, and otherwise as a categorical."""
    parsed = typed(column, spelling, categorical=categorical, named=named)
    if isinstance(parsed.dtype, pd.CategoricalDtype):
        has_codes = parsed.cat.categories.str.fullmatch(r"0\d+").any()  # as numbers, 01 and 1 would be one
        _, unreadable = values.try_numbers(column, spelling)
        if has_codes or unreadable.any():
            return parsed
    return values.quantities(column, spelling)
