"""Inferring whether a column holds numbers, dates, categories or ids, and converting it to that type."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd
import pyarrow as pa

from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.values import Spelling

ID_NAME = re.compile(r"(?i:(^|[^a-z])(id|uid|uuid|guid)($|[^a-z]))|[a-z]I[Dd]$")
_COUNTER_NAME = re.compile(r"(^|[^a-z])(key|seqn|rownames?|row|unnamed)($|[^a-z])|^\W*index\W*$", re.IGNORECASE)


def typed(
    column: pd.Series, spelling: Spelling, *, categorical: bool = False, named: Collection[str] = ()
) -> pd.Series:
    """Return the column converted to floats (numbers and booleans), to dates, or to a categorical of labels.

    `named` are the labels that expressions compare the column with. If "NA" is among them, it is not a missing value.
    """
    parsed = None if categorical else _quantities(column, spelling)
    if parsed is None:
        keep_na = values.holds_na(column) and values.na_is_label(column, spelling, named)
        codes, levels = values.labels(column, keep_na=keep_na)
        parsed = pd.Categorical.from_codes(codes, pd.Index(levels, dtype="str"))
    return pd.Series(parsed, index=column.index, name=column.name, copy=False)


def as_read(column: pd.Series, spelling: Spelling) -> pd.Series:
    """Return the column typed as by `typed`, except that integers stay integers and text ids stay as written."""
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
        return column
    if values.holds_na(column) and not spelling.na_is_gap and values.is_missing(column).all():
        return column  # this table does not show whether NA is a label, but a model's training data may
    parsed = typed(column, spelling)
    named = is_named_as_id(column)
    if isinstance(parsed.dtype, pd.CategoricalDtype):
        text = values.as_text(column).str.strip()
        text = text.mask(text == "")
        return text.astype("category") if named or text.nunique() > 0.9 * text.count() > 1 else parsed
    if parsed.dtype.kind != "f" or column.dtype.kind in "fb" or not (parsed.dropna() % 1 == 0).all():
        return parsed
    digits = values.as_text(column).str.strip().where(parsed.notna())
    if not digits.count() or not digits.dropna().str.fullmatch(r"-?[0-9]+").all():
        return parsed
    try:
        whole = pa.array(digits).cast(pa.int64())
    except pa.ArrowInvalid:  # too long for any type of number
        return digits
    if whole.null_count and not (named or is_id(parsed) or parsed.abs().max() >= 2**53):
        return parsed
    kind = {pa.int64(): pd.Int64Dtype()} if whole.null_count else {}
    return whole.to_pandas(types_mapper=kind.get).set_axis(column.index)


def is_named_as_id(column: pd.Series) -> bool:
    """Return whether the column's name suggests an id or a row number, such as "user_id", "key" or "index"."""
    name = str(column.name)
    return bool(ID_NAME.search(name) or _COUNTER_NAME.search(name))


def from_days(days: np.ndarray) -> pd.DatetimeIndex:
    """Convert days since 1970-01-01 to timestamps, rounded to the second."""
    return pd.to_datetime(np.round(days * 86_400), unit="s")


def is_id(column: pd.Series) -> bool:
    """Return whether a typed column looks like a row identifier, judging by its name and its distinct values."""
    if pd.api.types.is_datetime64_any_dtype(column):
        return False
    filled = column.dropna()
    named = is_named_as_id(column)
    if isinstance(column.dtype, pd.CategoricalDtype):
        distinct = len(column.cat.categories)
        return distinct >= 20 and distinct > (0.5 if named else 0.9) * len(filled)
    numbers = filled.to_numpy()
    if len(numbers) < 20 or (numbers != numbers.round()).any():
        return False
    distinct = len(np.unique(numbers))
    if named or distinct < len(numbers):
        return named and distinct > 0.5 * len(numbers)
    # Distinct integers may be amounts. Ids are evenly spaced, densely packed, or large numbers of similar size.
    low = numbers.min()
    high = numbers.max()
    counter = np.ptp(np.diff(numbers)) == 0
    return bool(counter or high - low < 3 * len(numbers) or (low >= 1e5 and high < 1.2 * low and high < 1e9))


def is_free_text(column: pd.Series) -> bool:
    """Return whether a typed column is categorical and most of its labels have three or more words."""
    return column.dtype == "category" and bool((column.cat.categories.str.count(r"\S+") >= 3).mean() > 0.5)


def holds_decimals(column: pd.Series) -> bool:
    """Return whether a typed column is categorical and most labels are a decimal number with text, like "12.5 kg"."""
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return False
    return bool(column.cat.categories.str.fullmatch(r"\D{0,8}(\d+[,. ])?\d+[.,]\d+\D{0,12}").mean() > 0.5)


def _quantities(column: pd.Series, spelling: Spelling) -> np.ndarray | pd.Index | None:
    """Return the column parsed as dates or as numbers, or None if it holds categories."""
    if values.date_share(column) > 0.5:
        return from_days(values.days(column, spelling))
    if values.is_text(column):
        if isinstance(column.dtype, pd.CategoricalDtype) or values.as_text(column).str.fullmatch(r"0\d+").any():
            return None
        numbers, text = values.try_numbers(column, spelling)
        count = int((np.isfinite(numbers) & values.as_text(column).str.contains(r"\d")).sum())  # less any "yes" or "no"
        # A stray word among numbers is a typo to report. A common one among a few numbers ("1", "2", "3+") is a level.
        stray = text.sum() <= max(2, 0.02 * count) or len(np.unique(numbers)) > 20
        if text.any() and (unit := spelling.units.get(str(column.name))):
            advice = " Convert it to one unit, and leave unknown cells empty. Or name it as categorical."
            values.refuse(column, text, f"hold numbers in one unit throughout, such as {unit}", advice)
        if text.any() and (count <= text.sum() or not stray):
            return None
    return values.numbers(column, spelling, advice=" If its values are categories, name it as categorical.")
