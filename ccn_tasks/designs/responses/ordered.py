"""An outcome whose values are ordered labels, such as "poor", "fair" and "good". Each label gets a score."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.names import Header, label
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.errors import listing, quote

Scores = Mapping[str, Mapping[str, int]]  # by outcome, and then by label


def find_scores(table: pd.DataFrame, outcomes: Sequence[str], spelling: Spelling) -> Scores:
    """Return a score for each label of each ordered text outcome: 1, 2, 3 and so on, or 0 and 1 for two labels."""
    scores = {}
    for name in outcomes:
        kind = table[name].dtype
        if isinstance(kind, pd.CategoricalDtype) and kind.ordered:
            labels = pd.Series(kind.categories)
            labels = labels[~values.is_missing(labels)]
            if values.try_numbers(labels, spelling)[1].any():
                scores[name] = {label(text): score for score, text in enumerate(labels, int(len(labels) > 2))}
    return scores


def with_scores(table: pd.DataFrame, scores: Scores) -> pd.DataFrame:
    """Return the table with ordered labels replaced by their scores. A column that already holds scores is kept."""
    header = Header(table.columns)
    scored = {}
    for outcome, by_label in scores.items():
        if (name := header.get(outcome)) is None:
            continue
        position = values.Positions(["", *by_label])(table[name])
        if (position >= 0).all():
            scored[name] = np.array([np.nan, *by_label.values()])[position]
        elif not table[name].dropna().astype(str).str.removesuffix(".0").isin(map(str, by_label.values())).all():
            values.refuse(table[name], position < 0, f"hold one of the labels {listing(by_label)}")
    return table.assign(**scored) if scored else table


def meanings(scores: Scores) -> list[str]:
    """Return a sentence for each ordered outcome that states the score of each label."""
    return [
        f"In a mean or an effect, the labels of {name} count as these scores: "
        f"{', '.join(f'{quote(text)} {score}' for text, score in by_label.items())}."
        for name, by_label in scores.items()
    ]
