"""The files of Stata, SPSS and SAS."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from ccn_tasks.data.cells.names import label

STATA = (".dta",)
SPSS = (".sav", ".zsav")
SAS = (".sas7bdat", ".xpt")
STATISTICAL = (*STATA, *SPSS, *SAS)


def read_statistical(path: Path, encoding: str) -> tuple[pd.DataFrame, dict[str, pd.Series]]:
    """The table, and the codes of each column that was given its value labels."""
    suffix = path.suffix.lower()
    labelled: dict[str, Any] = {}
    if suffix in STATA:
        table, labelled = _labelled(partial(pd.read_stata, path, order_categoricals=False))
    elif suffix in SPSS:
        table, labelled = _labelled(partial(pd.read_spss, path))
    else:
        import pyreadstat

        # Unlike pandas' reader, this one gives a transport file's zeros and dates as they are.
        read = pyreadstat.read_xport if suffix == ".xpt" else pyreadstat.read_sas7bdat
        table, _ = read(path, dates_as_pandas_datetime=True, encoding=None if encoding == "utf-8" else encoding)
    table.attrs = {}  # pandas would copy the file's metadata at every step
    table = table.set_axis(range(1, len(table) + 1))
    codes = {name: table[name].convert_dtypes() for name in labelled}
    return table.assign(**labelled), codes


def _labelled(read: Callable[..., pd.DataFrame]) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Codes get their labels where most have one. A number that labels a few values, like "89 or older", stays one."""
    labelled = {}
    for name, column in read(convert_categoricals=True).select_dtypes("category").items():
        used = column.dropna().unique()
        if 2 * sum(isinstance(value, str) for value in used) > len(used):
            labelled[str(name)] = column.astype(object).map(label, na_action="ignore").astype("category").array
    return read(convert_categoricals=False), labelled
