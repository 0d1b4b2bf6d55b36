"""Reading Stata, SPSS and SAS files."""

import datetime
from pathlib import Path
from typing import Any

import pandas as pd

from ccn_tasks.data.cells.names import label

STATA = (".dta",)
SPSS = (".sav", ".zsav")
SAS = (".sas7bdat", ".xpt")
STATISTICAL = (*STATA, *SPSS, *SAS)


def read_statistical(path: Path, encoding: str) -> tuple[pd.DataFrame, dict[str, pd.Series], dict[str, str]]:
    """Return a file's table with value labels applied, the stored codes of those columns, and column descriptions."""
    table, metadata = _read_stata(path) if path.suffix.lower() in STATA else _read_spss_or_sas(path, encoding)
    table.attrs = {}  # pandas would copy the file's metadata at every step
    table = table.set_axis(range(1, len(table) + 1))
    codes = {}
    for name, labels in metadata.variable_value_labels.items():
        if (labelled := _labelled(table[name], labels)) is not None:
            codes[name] = table[name].convert_dtypes()
            table[name] = labelled
    return table, codes, {name: text.strip() for name, text in metadata.column_names_to_labels.items() if text}


def _read_stata(path: Path) -> tuple[pd.DataFrame, Any]:
    """Return a Stata file's table and metadata.

    pandas reads the table, as it knows all of Stata's date types. pyreadstat reads the labels, as pandas rejects a
    label that two codes share.
    """
    import pyreadstat

    table = pd.read_stata(path, convert_categoricals=False)
    _, metadata = pyreadstat.read_dta(path, metadataonly=True)
    return table, metadata


def _read_spss_or_sas(path: Path, encoding: str) -> tuple[pd.DataFrame, Any]:
    """Return an SPSS or SAS file's table and metadata, by pyreadstat: pandas misreads zeros and dates in .xpt files."""
    import pyreadstat

    readers: dict[str, Any] = {".xpt": pyreadstat.read_xport, ".sas7bdat": pyreadstat.read_sas7bdat}
    read = readers.get(path.suffix.lower(), pyreadstat.read_sav)
    named = None if encoding == "utf-8" else encoding
    table, metadata = read(path, dates_as_pandas_datetime=True, encoding=named)
    # pyreadstat takes every duration for a time of day, which wraps round at 24 hours. The file stores seconds.
    if durations := [name for name, column in table.items() if _holds_times(column)]:
        seconds, _ = read(path, usecols=durations, disable_datetime_conversion=True, encoding=named)
        table[durations] = seconds[durations]
    return table, metadata


def _holds_times(column: pd.Series) -> bool:
    return column.dtype == object and any(isinstance(value, datetime.time) for value in column.dropna().iloc[:1])


def _labelled(codes: pd.Series, labels: dict[Any, str]) -> pd.Series | None:
    """Return the codes as an ordered categorical of their labels, or None unless most distinct codes have a label.

    A number that labels only a few of its values, such as "89 or older", stays a number.
    """
    shown = {code: labels.get(code, code) for code in codes.dropna().unique()}
    if 2 * sum(isinstance(value, str) for value in shown.values()) <= len(shown):
        return None
    unused = {code: text for code, text in labels.items() if type(code) is not str and codes.min() < code < codes.max()}
    names = {code: label(value) for code, value in sorted((unused | shown).items())}
    return codes.map(names).astype(pd.CategoricalDtype(list(dict.fromkeys(names.values())), ordered=True))
