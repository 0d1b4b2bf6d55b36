"""Reading JSON Lines with Python's parser, since Arrow's rejects NaN and keys that hold both numbers and text."""

import json
from pathlib import Path

import pandas as pd

from ccn_tasks.data.cells.names import check_header, label
from ccn_tasks.errors import InputError, quote

JSON_LINES = (".jsonl", ".ndjson")


def read_json_lines(path: Path, encoding: str) -> pd.DataFrame:
    """Return a JSON Lines file as a DataFrame indexed by line number. It is read whole, as any line may add a key."""
    records = {}
    with path.open(encoding=encoding) as file:
        for number, line in enumerate(file, 1):
            if not (line := line.removeprefix("\ufeff").strip()):
                continue
            try:
                records[number] = json.loads(line)
            except ValueError:
                records[number] = None
            if not isinstance(records[number], dict):
                raise InputError(f"Each line of {quote(path.name)} must be one JSON object, but line {number} is not.")
    table = pd.DataFrame(list(records.values()), list(records), dtype=object)
    check_header(names := [label(name) for name in table])
    return pd.DataFrame({name: _typed(table[stored]) for name, stored in zip(names, table, strict=True)})


def _typed(column: pd.Series) -> pd.Series:
    """Return the column with a nullable type inferred from its filled cells, so long integers are not made floats."""
    return column.dropna().convert_dtypes().reindex(column.index)
