"""Turning a column's cells into numbers, dates and labels, however they are spelt.

A column's index holds the row numbers that messages cite.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types
from pyarrow import compute

from ccn_tasks.data.names import key, label
from ccn_tasks.errors import InputError, cell, quote

MISSING = ("", "na", "n/a", "nan", "null", "#n/a", ".", "<na>", "nat")
BOOLEANS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_GROUPED = r"[+-]?[1-9]\d{0,2}(?:%s\d{3})+(?:%s\d*)?"
_SPELT = r"[+-]?(?:\d+%s?\d*|%s\d+)(?:e[+-]?\d+)?"
_UNIT = r"^(-?)[$€£¥₹]? ?([\d.,' +-]*\d) ?[$€£¥₹%]?$"  # how a spreadsheet saves money and percentages
_NUMBER = {
    mark: re.compile(f"{_SPELT % (point, point)}|{_GROUPED % (group, point)}")
    for mark, point, group in ((".", r"\.", "[, ']"), (",", ",", "[. ']"))
}
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"(?:[ t]\d{1,2}:\d{2}.*)?"
_YEAR_LAST = r"^(\d{1,2})([/.-])(\d{1,2})[/.-](\d{4}|\d{2})" + _TIME + "$"
_DATE = (
    rf"(?:\d{{4}}[/.-]\d{{1,2}}[/.-]\d{{1,2}}|\d{{1,2}}[/.-]\d{{1,2}}[/.-](?:\d{{4}}|\d{{2}})"
    rf"|\d{{1,2}}[ -]{_MONTH},?[ -]\d{{2,4}}|{_MONTH} \d{{1,2}},? \d{{4}}){_TIME}"
)


@dataclass
class Spelling:
    """How a table spells numbers and dates. What is not given is settled by the first rows that show it."""

    decimal: str | None = None
    dates: str | None = None
    point_is_safe: bool = True  # whether 1.234 alone may be read as a decimal
    day_first: dict[str, bool] = field(default_factory=dict)

    @classmethod
    def of(cls, table: pd.DataFrame) -> "Spelling":
        (spelling := cls()).learn_decimal(table)
        return spelling

    def learn_decimal(self, table: pd.DataFrame) -> None:
        if self.decimal is None:
            head = table.iloc[:2000].loc[:, table.columns != ""]
            votes = [_decimal_shown(column.unique()[:300].tolist()) for _, column in head.items() if is_text(column)]
            if votes.count(",") != votes.count("."):
                self.decimal = max(",.", key=votes.count)


def is_text(column: pd.Series) -> bool:
    return not (types.is_numeric_dtype(column) or types.is_datetime64_any_dtype(column))


def is_missing(column: pd.Series) -> np.ndarray:
    return (_clean(column).isin(MISSING) if is_text(column) else column.isna()).to_numpy()


def refuse(column: pd.Series, bad: np.ndarray, requirement: str, advice: str = "") -> NoReturn:
    at = int(np.argmax(bad))
    holds = "is empty" if pd.isna(column.iloc[at]) or column.iloc[at] == "" else f"holds {cell(column.iloc[at])}"
    others = f" ({int(bad.sum()) - 1:,} more like it)" if bad.sum() > 1 else ""
    raise InputError(
        f"Column {quote(column.name)} must {requirement}, but {row_name(column.index, at)} {holds}{others}.{advice}"
    )


def row_name(index: pd.Index, position: int) -> str:
    name = index[position]
    return f"row {name}" if isinstance(name, int | np.integer) else f"row {cell(name)}"


def try_numbers(column: pd.Series, spelling: Spelling) -> tuple[np.ndarray, np.ndarray]:
    """The values, NaN where missing, and which cells are neither a number, a boolean nor missing."""
    fine = np.zeros(len(column), bool)
    if types.is_numeric_dtype(column):
        return column.to_numpy(np.float64, na_value=np.nan), fine
    if types.is_datetime64_any_dtype(column):
        return np.full(len(column), np.nan), column.notna().to_numpy()
    text = column.astype("str")
    if spelling.decimal == "." or (spelling.decimal is None and spelling.point_is_safe):
        try:
            return np.asarray(_blanks_missing(pa.array(text)).cast(pa.float64())), fine
        except pa.ArrowInvalid:
            pass
    codes, distinct = pd.factorize(text, use_na_sentinel=False)
    clean = _clean(pd.Series(distinct))
    percent, clean = clean.str.endswith("%").to_numpy(), clean.str.replace(_UNIT, r"\1\2", regex=True)
    mark = spelling.decimal or _decimal_shown(clean.tolist())
    if mark is None:
        unclear = clean.str.fullmatch(r"[+-]?[1-9]\d{0,2}" + ("," if spelling.point_is_safe else "[.,]") + r"\d{3}")
        if unclear.any():
            advice = ' Say which with the decimal option: "." or ",".'
            refuse(column, unclear.to_numpy()[codes], "show whether its mark means decimals or thousands", advice)
    point, group = (",", r"[. ']") if mark == "," else (r"\.", r"[, ']")
    clean = clean.mask(clean.str.fullmatch(_GROUPED % (group, point)), clean.str.replace(group, "", regex=True))
    valid = clean.str.fullmatch(_SPELT % (point, point) + r"|[+-]?inf(?:inity)?")
    values = np.asarray(pa.array(clean.where(valid).str.replace(",", ".").str.lstrip("+")).cast(pa.float64()))
    values = np.where(valid, values / np.where(percent, 100, 1), clean.map(BOOLEANS).to_numpy(np.float64))
    return values[codes], (np.isnan(values) & ~clean.isin(MISSING).to_numpy())[codes]


def numbers(column: pd.Series, spelling: Spelling, why: str = "", advice: str = "") -> np.ndarray:
    values, bad = try_numbers(column, spelling)
    if bad.any():
        refuse(column, bad, f"be numeric{why}", advice)
    if np.isinf(values).any():
        refuse(column, np.isinf(values), "be finite")
    return values


def date_share(column: pd.Series) -> float:
    """The share of the filled cells that look like dates."""
    if not is_text(column):
        return float(types.is_datetime64_any_dtype(column))
    clean = _clean(column.dropna().iloc[:5000])
    filled = clean[~clean.isin(MISSING)]
    return float(filled.str.fullmatch(_DATE).mean()) if len(filled) else 0.0


def days(column: pd.Series, spelling: Spelling, why: str = "") -> np.ndarray:
    """Dates as days since 1970-01-01, in UTC where a zone is given."""
    if types.is_datetime64_any_dtype(column):
        stamps = pd.to_datetime(column, utc=True)
    else:
        codes, distinct = pd.factorize(column.astype("str"), use_na_sentinel=False)
        clean = _clean(pd.Series(distinct))
        text, year_last = clean.where(clean.str.fullmatch(_DATE)).str.upper(), clean.str.extract(_YEAR_LAST)
        parsed = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True).dt.as_unit("us")
        for rows, ordered in ((year_last[0].notna(), True), (year_last[0].isna(), False)):
            if (rows := rows & parsed.isna() & text.notna()).any():
                first = ordered and _day_first(column, year_last, codes, spelling)
                found = pd.to_datetime(text[rows], format="mixed", dayfirst=first, errors="coerce", utc=True)
                if ordered:  # pandas swaps day and month where the stated order does not fit
                    found = found.where(found.dt.month == year_last[2 if first else 0][rows].astype(int))
                parsed[rows] = found.dt.as_unit("us")
        if (bad := (parsed.isna() & ~clean.isin(MISSING)).to_numpy()[codes]).any():
            refuse(column, bad, f"hold dates such as 2024-01-31{why}")
        stamps = parsed.iloc[codes]
    return ((stamps - pd.Timestamp(0, tz="UTC").as_unit("s")) / pd.Timedelta(days=1)).to_numpy(np.float64)


def quantities(column: pd.Series, spelling: Spelling) -> np.ndarray:
    """A column that an expression uses: numbers, booleans, or dates as days."""
    if date_share(column) > 0.5:
        return days(column, spelling)
    return numbers(column, spelling, ", since an expression uses it")


def labels(column: pd.Series) -> tuple[np.ndarray, list[str], list[str]]:
    """Codes (-1 where missing), and for each code its key and its commonest spelling."""
    codes, distinct = pd.factorize(column)
    counts = np.bincount(codes[codes >= 0], minlength=len(distinct))
    spelt, position = list[str](), dict[str, int]()
    merged = np.full(len(distinct) + 1, -1)
    values = distinct.tolist()
    for at in np.argsort(-counts, kind="stable"):
        if (name := key(values[at])) not in MISSING:
            if name not in position:
                position[name] = len(spelt)
                spelt.append(label(values[at]))
            merged[at] = position[name]
    return merged[codes], list(position), spelt


def positions(column: pd.Series, levels: Sequence[str]) -> np.ndarray:
    """Each cell's position among `levels`, in which "" stands for missing, or -1 if it is none of them."""
    codes, keys, _ = labels(column)
    known = {key(level): at for at, level in enumerate(levels)}
    known = {str(int(name)): at for name, at in known.items() if name.isdecimal() and len(name) < 19} | known
    return np.array([known.get(name, -1) for name in [*keys, ""]])[codes]


def _blanks_missing(text: pa.Array) -> pa.Array:
    return compute.if_else(compute.equal(text, ""), None, text)


def _clean(column: pd.Series) -> pd.Series:
    text = column.astype("str").fillna("")
    if not text.str.isascii().all():
        text = text.str.normalize("NFKC").str.replace("\u2212", "-").str.replace("\u2019", "'")
    return text.str.strip().str.lower()


def _decimal_shown(cells: Iterable[object]) -> str | None:
    """The decimal mark, if a column of numbers has one that could not be a thousands mark."""
    texts = {unicodedata.normalize("NFKC", str(value)).strip().lower() for value in cells} - set(MISSING)
    texts = {text.strip("-$€£¥₹% ") for text in texts}
    counts = {mark: sum(1 for text in texts if pattern.fullmatch(text)) for mark, pattern in _NUMBER.items()}
    if counts["."] == counts[","] or 2 * max(counts.values()) < len(texts):
        return None
    return max(counts, key=counts.__getitem__)


def _day_first(column: pd.Series, parts: pd.DataFrame, codes: np.ndarray, spelling: Spelling) -> bool:
    name = str(column.name)
    if spelling.dates:
        return spelling.dates == "day-first"
    if name not in spelling.day_first:
        first, second = parts[0].astype(float), parts[2].astype(float)
        if (first > 12).any() or (second > 12).any():
            spelling.day_first[name] = bool((first > 12).sum() >= (second > 12).sum())
        elif (unclear := (parts[0].notna() & (parts[1] != ".") & (first != second)).to_numpy()).any():
            advice = ' Say which with the dates option: "day-first" or "month-first".'
            refuse(column, unclear[codes], "show whether the day or the month comes first", advice)
    return spelling.day_first.get(name, True)
