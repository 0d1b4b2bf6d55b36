"""Explaining each decision by how far an arm's advantage moves when one covariate is set to a typical value."""

from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.data.study.encodings.encoding import Category, Encoder, Number
from ccn_tasks.decision.allocation import top_two
from ccn_tasks.decision.engines.batch import Engine, Expectations
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.goal import Goal
from ccn_tasks.outcome.predictor import Cells


def reasons(
    count: int, encoder: Encoder, goal: Goal, engine: Engine, expected: Expectations, cells: Cells, columns: Columns
) -> dict[str, Any]:
    """Return the score columns `reason_N` and `contribution_N`: the `count` covariates that matter most to each row.

    A contribution is the best treatment's advantage, less that advantage with the covariate at a typical value. Both
    columns are empty where no further covariate makes a difference.
    """
    first, second = _contest(goal, expected)
    rows = np.arange(len(first))
    first = first * len(rows) + rows
    second = second * len(rows) + rows
    lead = expected.utilities.take(first) - expected.utilities.take(second)
    moves = np.zeros((len(rows), max(len(encoder.columns), 1)), np.float32)
    for at, column in enumerate(encoder.columns):
        ordinary = _ordinary(column)
        without = engine.utilities(cells | {column.name: np.full_like(cells[column.name], ordinary)}, columns)
        move = lead - (without.take(first) - without.take(second))
        moves[:, at] = np.where(np.isfinite(move) & (cells[column.name] != ordinary), move, 0)

    names = pd.array(encoder.names, "str")
    sizes = np.abs(moves)
    table = {}
    for place in range(1, count + 1):
        top = sizes.argmax(1)
        matters = sizes[rows, top] > 0
        table[f"reason_{place}"] = names.take(np.where(matters, top, -1), allow_fill=True)
        table[f"contribution_{place}"] = np.where(matters, moves[rows, top].astype(np.float64), np.nan)
        sizes[rows, top] = 0
    return table


def _contest(goal: Goal, expected: Expectations) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's best open arm other than the reference, and the reference. With no reference, the top two."""
    best, second, _ = top_two(expected.utilities, expected.open, expected.costs)
    if (reference := goal.arms.reference) is None:
        return best, second
    return np.where(best == reference, second, best), np.full(len(best), reference)


def _ordinary(column: Number | Category) -> float:
    """Return a covariate's typical value: -1 (the average category), the mean if it has two values, or the median."""
    if isinstance(column, Category):
        return -1
    if len(column.deciles) == 2:
        return float(np.average(column.deciles, weights=column.shares[:2]))
    return column.centre
