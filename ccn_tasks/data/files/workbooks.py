"""Excel and OpenDocument workbooks."""

import datetime
import re
import zipfile
from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import Any

import pandas as pd

from ccn_tasks.data.cells.names import check_header, label
from ccn_tasks.data.files.layout import HEAD, drop_blank_rows, find_header
from ccn_tasks.errors import InputError, listing, quote

EXCEL = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
_FORMULA_TAG = re.compile(rb"<(\w+:)?f[ >]")
# A program that writes formulas without calculating them stores 0 for each, and sets one of these.
_NOT_CALCULATED = re.compile(rb'fullCalcOnLoad="(1|true)"|calcOnSave="(0|false)"')
_ZEROS = (0, datetime.time(0), datetime.timedelta(0))  # as a number, a date or time, and a duration


def read_worksheet(path: Path, sheet: str | None, wanted: Collection[str]) -> pd.DataFrame:
    """Return a workbook's `sheet` as a DataFrame, or by default the visible sheet with most of the `wanted` columns."""
    from python_calamine import CalamineWorkbook, CellError, SheetVisibleEnum

    with CalamineWorkbook.from_path(path) as book:
        if sheet is not None and sheet not in book.sheet_names:
            raise InputError(f"The workbook has no sheet {quote(sheet)}. Its sheets are {listing(book.sheet_names)}.")
        visible = [each.name for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible]
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=False) for name in ([sheet] if sheet else visible)
        }
    tops = {name: each.to_python(skip_empty_area=False, nrows=HEAD) for name, each in sheets.items()}
    fits = {name: find_header([list(map(label, row)) for row in rows], wanted) for name, rows in tops.items()}
    best = max(sheets, key=lambda name: fits[name][0])
    if len(rivals := [name for name in sheets if fits[name][0][0] == fits[best][0][0] > 0]) > 1:
        full = [name for name in rivals if 2 * fits[name][0][2] > fits[best][0][2]]
        if len(full) > 1:
            raise InputError(f"The sheets {listing(full)} all hold the columns. Name one with the sheet option.")
    cells = sheets[best].to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
    if not cells:
        raise InputError(f"The file {quote(path.name)} must hold a table, but it is empty.")
    at = fits[best][1]
    header = [label(name) for name in tops[best][at]]
    check_header(header)
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        _check_formulas(path, best, cells, header, at + 2)
    rows = [
        ["" if value is None or isinstance(value, CellError) else value for value in row] for row in cells[at + 1 :]
    ]
    table = pd.DataFrame(rows, columns=header, index=range(at + 2, at + 2 + len(rows)), dtype=object)
    table = drop_blank_rows(table.loc[:, table.columns != ""])
    return pd.DataFrame({name: _column(column) for name, column in table.items()})


def _column(cells: pd.Series) -> pd.Series:
    """Return a worksheet column with its numbers kept as numbers, even among text, and its other cells as text."""
    is_number = cells.map(lambda value: isinstance(value, int | float) and not isinstance(value, bool)).astype(bool)
    if (is_number | (cells == "")).all():
        return cells.where(is_number).astype(float).convert_dtypes()
    if not is_number.any():
        return cells.map(_shown).astype("str")
    mixed = [_whole(value) if number else _shown(value) for value, number in zip(cells, is_number, strict=True)]
    return pd.Series(mixed, cells.index, object)


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else label(value)


def _whole(number: float) -> float:
    return int(number) if float(number).is_integer() and abs(number) < 1e18 else number


def _check_formulas(path: Path, sheet: str, cells: list[list[Any]], header: list[str], first: int) -> None:
    """Raise InputError for a formula that was never calculated, which calamine would read as an empty cell or as 0."""
    with zipfile.ZipFile(path) as archive:  # openpyxl is slow, so it reads only a workbook that has formulas
        names = archive.namelist()
        if not any(_FORMULA_TAG.search(archive.read(name)) for name in names if "worksheets/" in name):
            return
        is_stale = any(_NOT_CALCULATED.search(archive.read(name)) for name in names if name.endswith("workbook.xml"))
    import openpyxl

    placeholders = (None, *_ZEROS) if is_stale else (None,)
    with path.open("rb") as file, closing(openpyxl.load_workbook(file, read_only=True)) as book:
        book[sheet].reset_dimensions()
        for number, row in enumerate(book[sheet].iter_rows(min_row=first, max_col=len(header)), first):
            saved = cells[number - 1] if number <= len(cells) else [None] * len(header)
            for name, cell, value in zip(header, row, saved, strict=False):
                if name and cell.data_type == "f" and value in placeholders:
                    raise InputError(
                        f"Every formula in {quote(path.name)} must have a calculated value, but the one in cell "
                        f"{cell.coordinate} has none. Open the workbook in a spreadsheet, recalculate it, and save it."
                    )
