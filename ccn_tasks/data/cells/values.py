"""Turning a column's cells into numbers, dates and labels, however they are spelt.

A column's index holds the row numbers that messages cite.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types
from pyarrow import compute

from ccn_tasks.data.cells.letter_case import is_one_label
from ccn_tasks.data.cells.names import Labels, cased_key, label, plain_punctuation
from ccn_tasks.errors import InputError, cell, quote

MISSING = ("", "na", "n/a", "nan", "null", "#n/a", ".", "<na>", "nat")
NA = "NA"  # a missing value to R, and North America or Namibia to others
_CODE = re.compile(r"[A-Z]{2,5}")
BOOLEANS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_GROUPED = r"[+-]?[1-9]\d{0,2}(?:%s\d{3})+(?:%s\d*)?"
_SPELT = r"[+-]?(?:\d+%s?\d*|%s\d+)(?:e[+-]?\d+)?"
_UNIT = r"^(-?)[$€£¥₹]? *([\d.,' +-]*\d) ?[$€£¥₹%]?$"  # how a spreadsheet saves money and percentages
_MEASURE = r"^(?P<number>[+-]?[\d.,' ]*\d) ?(?P<unit>(?:°|[^\W\d_])(?:[^\W\d_]|[/ ]){0,15}[23]?\.?)$"  # such as 12.5 kg
_IN_BRACKETS = r"^[$€£¥₹]? *\(([^+-]*\d[^+-]*)\) ?([$€£¥₹%]?)$"  # an accountant's negative
_TRAILING_MINUS = r"^([^+-]*\d ?[$€£¥₹%]?) ?-$"  # a negative number as a ledger writes it, such as 12.50-
_ACCOUNTING_ZERO = r"^[$€£¥₹] *-$|^- *[$€£¥₹]$"
_DURATION = r"(?:-?\d{1,5} days?,? \+?|-)?\d{1,6}:[0-5]\d:[0-5]\d(?:\.\d+)?"  # 25:00:00, or as Python writes it
_MARKS = {".": (r"\.", "[, ']"), ",": (",", "[. ']")}  # the patterns of a decimal mark, and of its thousands marks
_NUMBER = {
    mark: re.compile(f"{_SPELT % (point, point)}|{_GROUPED % (group, point)}")
    for mark, (point, group) in _MARKS.items()
}
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"(?:[ t]\d{1,2}:\d{2}.*)?"
_YEAR_LAST = r"^(\d{1,2})([/.-])(\d{1,2})[/.-](\d{4}|\d{2})" + _TIME + "$"
_DATE = (
    rf"(?:\d{{4}}[/.-]\d{{1,2}}[/.-]\d{{1,2}}|\d{{1,2}}[/.-]\d{{1,2}}[/.-](?:\d{{4}}|\d{{2}})"
    rf"|\d{{1,2}}[ -]{_MONTH},?[ -]\d{{2,4}}|{_MONTH} \d{{1,2}},? \d{{4}}){_TIME}"
)
_SHORT_YEAR = rf"^((?:\d{{1,2}}[/.-]\d{{1,2}}[/.-]|\d{{1,2}}[ -]{_MONTH},?[ -]))(\d{{2}})({_TIME})$"
FIRST_YEAR = 1930  # as in Excel
FEW_CATEGORIES = 30  # looking up this many costs less than finding which of them a column uses
MOST_LABELS = 20  # a column with up to this many distinct values such as "5 mg" is read as categories
SURE_LEAD = 25  # once one decimal mark leads the other by this many columns, the remaining columns are skipped


@dataclass
class Spelling:
    """How a table writes numbers, dates and missing values. Fields left unset are inferred from the first rows."""

    decimal: str | None = None
    dates: str | None = None
    first_year: int | None = None
    point_is_safe: bool = True  # whether 1.234 alone may be read as a decimal
    day_first: dict[str, bool] = field(default_factory=dict)
    short_years: dict[str, set[int]] = field(default_factory=dict)  # the two-digit years seen in each column
    na_is_gap: bool | None = None  # whether NA means a missing value in this table, or None if that is unknown
    na_labels: dict[str, bool] = field(default_factory=dict)  # whether NA is a label, for columns of expressions
    units: dict[str, str] = field(default_factory=dict)  # the unit after each column's numbers, such as "kg", or ""

    @classmethod
    def of(cls, table: pd.DataFrame) -> "Spelling":
        """Return the `Spelling` inferred from a DataFrame."""
        (spelling := cls()).learn(table)
        return spelling

    def learn(self, table: pd.DataFrame) -> None:
        """Infer the decimal mark and whether NA means missing from these rows, unless each is already known."""
        self.learn_decimal(table)
        if self.na_is_gap is None:
            self.na_is_gap = _na_is_gap(table, self)

    def keeps_na(self, others: Collection[str]) -> bool:
        """Return whether "NA" is a real label, not a missing value, in a column whose other labels are `others`."""
        if self.na_is_gap is not None:
            return not self.na_is_gap
        return bool(others) and all(_CODE.fullmatch(other) for other in others)

    def learn_decimal(self, table: pd.DataFrame) -> None:
        """Set the decimal mark to the one that most of the table's text columns use, unless it is already known."""
        if self.decimal is not None:
            return
        lead = 0  # columns that use a point, minus columns that use a comma
        for name, column in table.items():
            if name != "" and is_text(column):
                lead += {".": 1, ",": -1, None: 0}[_decimal_shown(_distinct_text(column.iloc[:2000]))]
                if abs(lead) >= SURE_LEAD:
                    break
        if lead:
            self.decimal = "." if lead > 0 else ","


def is_text(column: pd.Series) -> bool:
    """Return whether a column needs parsing, because it is not stored as numbers, dates or durations."""
    return _is_str(column) or not (types.is_numeric_dtype(column) or column.dtype.kind in "Mm")


def as_text(column: pd.Series) -> pd.Series:
    """Return the column as strings. Bytes that are not printable UTF-8 become hexadecimal digits."""
    if _is_str(column):
        return column
    if column.dtype.kind in "OS" and _content(column) in ("bytes", "mixed"):
        column = pd.Series([bytes_as_text(value) for value in column.tolist()], column.index, object, column.name)
    return column.astype("str")


def text_array(cells: Iterable[Any]) -> pa.Array:
    """Return cells of any type as an Arrow array of strings. None becomes null."""
    return pa.array([None if cell is None else str(bytes_as_text(cell)) for cell in cells], pa.string())


def bytes_as_text(value: Any) -> Any:
    """Decode bytes as UTF-8 if they are printable text, and otherwise as hexadecimal. Return other values unchanged."""
    if not isinstance(value, bytes):
        return value
    text = value.decode(errors="replace")
    return text if text.isprintable() and "\ufffd" not in text else value.hex()


def is_missing(column: pd.Series, *, keep_na: bool = False) -> np.ndarray:
    """Return a mask of the cells that are empty or hold a word such as "null". With `keep_na`, NA is not missing."""
    return (_clean(column).isin(_gaps(keep_na)) if is_text(column) else column.isna()).to_numpy()


def holds_na(column: pd.Series) -> bool:
    """Return whether any cell is the text "NA"."""
    return is_text(column) and bool(column.isin([NA]).any())


def na_is_label(column: pd.Series, spelling: Spelling, named: Collection[str] = ()) -> bool:
    """Return whether "NA" in a text column is a real label. `named` are the labels that expressions compare it with."""
    if NA in named or (isinstance(column.dtype, pd.CategoricalDtype) and NA in column.cat.categories):
        return True
    return spelling.keeps_na([*labels(column)[1], *named])


def _gaps(keep_na: bool) -> tuple[str, ...]:
    return tuple(word for word in MISSING if word != "na") if keep_na else MISSING


def _na_is_gap(table: pd.DataFrame, spelling: Spelling) -> bool | None:
    """Return whether "NA" means a missing value in this table, or None if the table does not show.

    It does if it appears among numbers or dates. Otherwise it does not if missing values are written in another way.
    """
    columns = [column for name, column in table.items() if name != ""]
    with_na = [column for column in columns if holds_na(column)]
    if not with_na:
        return None
    for column in with_na:
        filled = as_text(column[~is_missing(column)].iloc[:200])
        unreadable = try_numbers(filled, Spelling(spelling.decimal or "."))[1]
        if len(filled) and (date_share(filled) > 0.5 or not unreadable.any()):
            return True
    return False if any(is_missing(column, keep_na=True).any() for column in columns) else None


def check_size(column: pd.Series, read: np.ndarray) -> None:
    """Raise InputError if any number in `read`, the column's parsed values, is above 1e100 in magnitude."""
    if (huge := np.abs(read) > 1e100).any():
        refuse(column, huge, "be below 1e100 in size")


def refuse(column: pd.Series, bad: np.ndarray, requirement: str, advice: str = "") -> NoReturn:
    """Raise an InputError saying that the column must meet `requirement`, and citing the first row that is `bad`."""
    at = int(np.argmax(bad))
    holds = "is empty" if pd.isna(column.iloc[at]) or column.iloc[at] == "" else f"holds {cell(column.iloc[at])}"
    others = f" ({int(bad.sum()) - 1:,} more like it)" if bad.sum() > 1 else ""
    raise InputError(
        f"Column {quote(column.name)} must {requirement}, but {row_name(column.index, at)} {holds}{others}.{advice}"
    )


def row_name(index: pd.Index, position: int) -> str:
    """Return "row <label>" for use in a message. A text label may identify a person, so it is marked as private."""
    name = index[position]
    return f"row {name}" if isinstance(name, int | np.integer) else f"row {cell(name)}"


def try_numbers(column: pd.Series, spelling: Spelling) -> tuple[np.ndarray, np.ndarray]:
    """Parse a column as numbers. Return the floats (NaN if missing or unreadable) and a mask of unreadable cells.

    A boolean becomes 0 or 1, and a duration becomes seconds.
    """
    unreadable = np.zeros(len(column), bool)
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return column.to_numpy(np.float64), unreadable
    if not is_text(column):
        if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.type is Decimal:
            # Arrow's direct cast may miss the nearest float.
            return np.asarray(pa.array(column).cast(pa.string()).cast(pa.float64())), unreadable
        if column.dtype.kind == "m":
            column = column.dt.total_seconds()
        if types.is_numeric_dtype(column):
            return column.to_numpy(np.float64, na_value=np.nan), unreadable
        return np.full(len(column), np.nan), column.notna().to_numpy()
    if _content(column) != "string" and (is_number := np.array([_is_number(v) for v in column.tolist()], bool)).any():
        parsed = np.empty(len(column))
        parsed[is_number] = [float(value) for value in column[is_number].tolist()]
        parsed[~is_number], unreadable[~is_number] = try_numbers(as_text(column[~is_number]), spelling)
        return parsed, unreadable
    has_point = spelling.decimal == "." or (spelling.decimal is None and spelling.point_is_safe)
    if has_point and (plain := _plain_numbers(pa.array(as_text(column).array))) is not None:
        return plain, unreadable
    return _spelt_numbers(column, spelling)


def _spelt_numbers(column: pd.Series, spelling: Spelling) -> tuple[np.ndarray, np.ndarray]:
    """Parse text such as "$1,200", "5%" or "(12.50)". Return the floats and a mask of the unreadable cells."""
    codes, distinct = pd.factorize(as_text(column), use_na_sentinel=False)
    text = _with_leading_minus(_clean(pd.Series(distinct)))
    text = _without_unit(text, str(column.name), spelling)
    is_percent = text.str.endswith("%").to_numpy()
    text = text.str.replace(_UNIT, r"\1\2", regex=True)
    mark = spelling.decimal or _decimal_shown(text.tolist())
    if mark is None:
        unclear = text.str.fullmatch(r"[+-]?[1-9]\d{0,2}" + ("," if spelling.point_is_safe else "[.,]") + r"\d{3}")
        if unclear.any():
            advice = ' Say which with the decimal option: "." or ",".'
            refuse(
                column, unclear.to_numpy()[codes], "show whether a point or comma marks decimals or thousands", advice
            )
    point, group = _MARKS[mark or "."]
    text = text.mask(text.str.fullmatch(_GROUPED % (group, point)), text.str.replace(group, "", regex=True))
    valid = text.str.fullmatch(_SPELT % (point, point) + r"|[+-]?inf(?:inity)?")
    parsed = np.asarray(pa.array(text.where(valid).str.replace(",", ".").str.lstrip("+")).cast(pa.float64()))
    parsed = np.where(valid, parsed / np.where(is_percent, 100, 1), text.map(BOOLEANS).to_numpy(np.float64))
    if text.str.contains(":", regex=False).any():
        is_duration = text.str.fullmatch(_DURATION).to_numpy()
        parsed[is_duration] = pd.to_timedelta(text[is_duration], errors="coerce").dt.total_seconds()
    return parsed[codes], (np.isnan(parsed) & ~text.isin(MISSING).to_numpy())[codes]


def _without_unit(text: pd.Series, name: str, spelling: Spelling) -> pd.Series:
    """Return a column's distinct cells without their commonest unit, such as "kg". A few such cells stay as labels.

    A column has a unit if most of its cells have one of two. A cell with another unit is then unreadable.
    """
    if name not in spelling.units and len(text) > MOST_LABELS:
        commonest = text.str.extract(_MEASURE)["unit"].value_counts().head(2)
        if commonest.sum() > len(text) / 2:
            spelling.units[name] = commonest.index[0]
    if not (unit := spelling.units.get(name)):
        return text
    parts = text.str.extract(_MEASURE)
    return text.mask(parts["unit"] == unit, parts["number"])


def _with_leading_minus(text: pd.Series) -> pd.Series:
    """Return text with the accounting forms (12.50) and 12.50- rewritten as -12.50, and "$ -" rewritten as 0."""
    if not text.str.contains(r"\(|-$|- *[$€£¥₹]$").any():
        return text
    text = text.str.replace(_IN_BRACKETS, r"-\1\2", regex=True)
    text = text.str.replace(_TRAILING_MINUS, r"-\1", regex=True)
    return text.str.replace(_ACCOUNTING_ZERO, "0", regex=True)


def numbers(column: pd.Series, spelling: Spelling, why: str = "", advice: str = "") -> np.ndarray:
    """Return a column as floats, or raise InputError (citing `why` and `advice`) for an unreadable or infinite cell."""
    values, bad = try_numbers(column, spelling)
    if bad.any():
        refuse(column, bad, f"be numeric{why}", advice)
    if column.dtype.kind not in "biu" and np.isinf(values).any():
        refuse(column, np.isinf(values), "be finite")
    return values


def date_share(column: pd.Series) -> float:
    """Return the share of the non-missing cells that look like dates, judging by the first 5,000."""
    if not is_text(column):
        return float(types.is_datetime64_any_dtype(column))
    clean = _clean(column.dropna().iloc[:5000])
    filled = clean[~clean.isin(MISSING)]
    return float(filled.str.fullmatch(_DATE).mean()) if len(filled) else 0.0


def days(column: pd.Series, spelling: Spelling, why: str = "") -> np.ndarray:
    """Return dates as days since 1970-01-01 UTC. Raise InputError, worded with `why`, for a cell that is no date."""
    is_typed = types.is_datetime64_any_dtype(column)
    stamps = pd.to_datetime(column, utc=True) if is_typed else _spelt_dates(column, spelling, why)
    return ((stamps - pd.Timestamp(0, tz="UTC").as_unit("s")) / pd.Timedelta(days=1)).to_numpy(np.float64)


def _spelt_dates(column: pd.Series, spelling: Spelling, why: str) -> pd.Series:
    codes, distinct = pd.factorize(as_text(column), use_na_sentinel=False)
    clean = _with_centuries(column, _clean(pd.Series(distinct)), codes, spelling)
    text = clean.where(clean.str.fullmatch(_DATE)).str.upper()
    parsed = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True).dt.as_unit("us")
    parts = clean.str.extract(_YEAR_LAST)
    unparsed = parsed.isna() & text.notna()
    if (numeric := unparsed & parts[0].notna()).any():
        day_first = _day_first(column, parts, codes, spelling)
        stamps = pd.to_datetime(text[numeric], format="mixed", dayfirst=day_first, errors="coerce", utc=True)
        month = parts[2 if day_first else 0][numeric].astype(int)
        # pandas swaps day and month where the stated order does not fit.
        parsed[numeric] = stamps.where(stamps.dt.month == month).dt.as_unit("us")
    if (others := unparsed & ~numeric).any():
        parsed[others] = pd.to_datetime(text[others], format="mixed", errors="coerce", utc=True).dt.as_unit("us")
    if (bad := (parsed.isna() & ~clean.isin(MISSING)).to_numpy()[codes]).any():
        refuse(column, bad, f"hold dates such as 2024-01-31{why}")
    return parsed.iloc[codes]


def quantities(column: pd.Series, spelling: Spelling) -> np.ndarray:
    """Return a column as floats for use in an expression: numbers, booleans as 0 or 1, or dates as days since 1970."""
    if date_share(column) > 0.5:
        return days(column, spelling)
    return numbers(column, spelling, ", since an expression uses it")


def labels(column: pd.Series, *, keep_na: bool = False) -> tuple[np.ndarray, list[str]]:
    """Factorise a column, merging variant spellings. Return each cell's code (-1 if missing) and the list of labels.

    Each label is given in its commonest spelling, and the commonest label comes first.
    """
    codes, distinct = _factorize(column)
    counts = np.bincount(codes[codes >= 0], minlength=len(distinct))
    cased = [plain_punctuation(cased_key(value)) for value in distinct]
    is_gap = [text.casefold() in MISSING and not (keep_na and text == NA) for text in cased]
    order = [at for at in np.argsort(-counts, kind="stable") if not is_gap[at]]
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for at in order:
        spellings[cased[at].casefold()][cased[at]] += counts[at]
    merging = {folded for folded, rows in spellings.items() if is_one_label(folded, rows.values())}
    levels: list[str] = []
    code_of: dict[str, int] = {}
    merged = np.full(len(distinct) + 1, -1)
    for at in order:
        folded = cased[at].casefold()
        name = folded if folded in merging else cased[at]
        if name not in code_of:
            code_of[name] = len(levels)
            levels.append(label(distinct[at]))
        merged[at] = code_of[name]
    return merged[codes], levels


class Positions:
    """A callable that maps each cell of a column to its position in `levels`, or to -1 if it matches no level.

    The level "" stands for missing. NA is missing, unless it is one of the levels.
    """

    def __init__(self, levels: Sequence[str]) -> None:
        self._gaps = _gaps(NA in levels)
        self._known = Labels(levels)
        self._of_levels: dict[str, int | None] = dict.fromkeys([*levels, ""])  # a cache for cells that equal a level

    def __call__(self, column: pd.Series) -> np.ndarray:
        if isinstance(cells := column.array, pd.Categorical) and len(cells.categories) < len(cells) + FEW_CATEGORIES:
            codes, distinct = cells.codes, list(map(bytes_as_text, cells.categories.tolist()))
        else:
            codes, distinct = _factorize(column)
        return np.array([self._position(each) for each in [*distinct, ""]])[codes]

    def _position(self, value: Any) -> int:
        if (position := self._of_levels.get(value)) is None:
            found = self._known.get("" if cased_key(value).casefold() in self._gaps else value)
            position = -1 if found is None else found
            if value in self._of_levels:
                self._of_levels[value] = position
        return position


def _factorize(column: pd.Series) -> tuple[np.ndarray, list[Any]]:
    try:
        codes, distinct = column.array.factorize()
    except TypeError:
        raise InputError(
            f"Column {quote(column.name)} must hold one value in each row, but it holds lists or records. Flatten it, "
            "or ignore it."
        ) from None
    return codes, [bytes_as_text(value) for value in distinct.tolist()]


def _content(column: pd.Series) -> str:
    """Return pandas' inferred type for a column of text or objects, such as "string" or "bytes"."""
    if _is_str(column):
        return "string"
    if isinstance(column.dtype, pd.CategoricalDtype):
        return types.infer_dtype(column.cat.categories)
    return types.infer_dtype(column)


def _is_str(column: pd.Series) -> bool:
    return isinstance(dtype := column.dtype, pd.StringDtype) and dtype.na_value is not pd.NA


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | Decimal | np.number)


def _distinct_text(column: pd.Series) -> list[str]:
    """Return the column's string cells (up to 300 distinct ones if all are strings), for inferring the decimal mark."""
    cells = column.unique()[:300] if _content(column) == "string" else column
    return [value for value in cells.tolist() if isinstance(value, str)]


def _plain_numbers(text: pa.Array) -> np.ndarray | None:
    """Return the text as floats if every cell is a plain number such as -1.5e3 or is missing, and otherwise None."""
    with suppress(pa.ArrowInvalid):
        return np.asarray(text.cast(pa.float64()))
    missing = compute.is_in(compute.ascii_lower(text), pa.array(MISSING, text.type))
    with suppress(pa.ArrowInvalid):
        return np.asarray(compute.if_else(missing, pa.scalar(None, text.type), text).cast(pa.float64()))
    return None


def _clean(column: pd.Series) -> pd.Series:
    text = as_text(column).fillna("")
    if not text.str.isascii().all():
        text = text.str.normalize("NFKC").str.replace("\u2212", "-").str.replace("\u2019", "'")
    return text.str.strip().str.lower()


def _decimal_shown(cells: list[str]) -> str | None:
    """Return the decimal mark, "." or ",", that these cells use, or None if they are ambiguous or not numbers."""
    whole = "".join(cells)
    if whole.isascii() and not set(whole) & set(".,"):
        return None
    texts = {unicodedata.normalize("NFKC", value).strip().lower() for value in cells} - set(MISSING)
    texts = {text.strip("-$€£¥₹%() ") for text in texts}
    counts = {mark: sum(1 for text in texts if pattern.fullmatch(text)) for mark, pattern in _NUMBER.items()}
    if counts["."] == counts[","] or 2 * max(counts.values()) < len(texts):
        return None
    return max(counts, key=counts.__getitem__)


def _with_centuries(column: pd.Series, dates: pd.Series, codes: np.ndarray, spelling: Spelling) -> pd.Series:
    """Return the dates with two-digit years expanded to four. Raise InputError if the century is ambiguous.

    This is not left to pandas, which would choose the century by today's date.
    """
    parts = dates.str.extract(_SHORT_YEAR)
    if not (short := parts[1].notna()).any():
        return dates
    first = spelling.first_year or FIRST_YEAR
    years = first + (parts[1][short].astype(int) - first) % 100
    seen = spelling.short_years.setdefault(str(column.name), set())
    seen.update(years)
    ordered = sorted(seen)
    # The century is unambiguous if any other choice would spread the years wider.
    if spelling.first_year is None and np.diff(ordered).max(initial=0) > 100 - (ordered[-1] - ordered[0]):
        advice = " Write the years in full, or give the earliest that they can mean with the first_year option."
        latest = (years == years.max()).reindex(dates.index, fill_value=False).to_numpy()
        refuse(column, latest[codes], "show the century of its dates", advice)
    return dates.mask(short, parts[0] + years.astype("str") + parts[2].fillna(""))


def _day_first(column: pd.Series, parts: pd.DataFrame, codes: np.ndarray, spelling: Spelling) -> bool:
    name = str(column.name)
    if spelling.dates:
        return spelling.dates == "day-first"
    if name not in spelling.day_first:
        first = parts[0].astype(float)
        second = parts[2].astype(float)
        if (first > 12).any() or (second > 12).any():
            spelling.day_first[name] = bool((first > 12).sum() >= (second > 12).sum())
        elif (unclear := (parts[0].notna() & (parts[1] != ".") & (first != second)).to_numpy()).any():
            advice = ' Say which with the dates option: "day-first" or "month-first".'
            refuse(column, unclear[codes], "show whether the day or the month comes first", advice)
    return spelling.day_first.get(name, True)
