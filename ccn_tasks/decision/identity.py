"""Detecting that a cohort holds the id column from training under another name."""

import pandas as pd

from ccn_tasks.data.cells.columns import ID_NAME
from ccn_tasks.data.cells.names import Header, key
from ccn_tasks.decision.scores import Scoring
from ccn_tasks.errors import private, quote


def unknown_columns(scoring: Scoring, header: Header) -> list[str] | None:
    """Return the cohort's columns that have no known use, as candidates for a renamed id column.

    Return None if no id is missing: the model has none, the cohort has it, or the request sets `id`.
    """
    model = scoring.model
    if not model.id or scoring.request.id is not None or scoring.id_column(header):
        return None
    roles = [name for role in model.study["roles"].values() for name in (role if isinstance(role, list) else [role])]
    known = {*model.encoder.names, *scoring.goal.columns, *model.study.get("unused", ()), *map(str, roles)}
    keys = set(map(key, known))
    return [name for name in header.names if key(name) not in keys]


def renamed_id(id: str, unused: pd.DataFrame) -> str | None:
    """Return a message if an `unused` column looks like the missing `id`, by name or by unique values. Else None."""
    for name, column in unused.iloc[:1000].items():
        text = column.dropna().astype("str")
        distinct = len(text) > 1 and text.is_unique and not text.str.fullmatch(r"-?\d*[.,]\d*[1-9]\d*").any()
        if distinct or ID_NAME.search(str(name)) or key(id) in key(name):
            return (
                f"The cohort lacks the id column {quote(id)}, but {private(quote(name))} looks like one. Name the id "
                'with --id, or id= in Python. For scores with no id, give "".'
            )
    return None
