"""Whether the training data has rows like a person's under each open arm (support), and if not, why."""

from collections import Counter

import numpy as np

from ccn_tasks.data.study.encodings.encoding import Category, Number
from ccn_tasks.errors import quote
from ccn_tasks.outcome.predictor import Cells, Predictor


def on_open_arms(supported: np.ndarray, open: np.ndarray) -> np.ndarray:
    """Return whether each row is supported under every arm that is open to it. Both arguments are (arms, rows)."""
    return (supported | ~open).all(0)


def causes(model: Predictor, cells: Cells, lacking: np.ndarray, unflagged: np.ndarray) -> Counter[str]:
    """Count the unsupported rows by cause. A row may have several causes.

    `lacking` is (arms, rows), and marks the open arms that lack support. `unflagged` marks rows that the suite passed.
    """
    counts = Counter({"a rule of the suite flags them": int(np.count_nonzero(~unflagged))})
    rows = np.flatnonzero(lacking.any(0))
    if len(rows):
        familiar = np.ones(len(rows), bool)
        for column in model.encoder.columns:
            for cause, flagged in _unlike_training(column, cells[column.name][rows]).items():
                counts[f"{quote(column.name)} {cause}"] = int(np.count_nonzero(flagged))
                familiar &= ~flagged
        thin = lacking[:, rows[familiar]]
        if not model.tells_support_by_arm:
            counts["people like them seldom got some arm"] = thin.shape[1]
        else:
            for name, count in zip(model.arms.names, thin.sum(1).tolist(), strict=True):
                counts[f"people like them seldom got {quote(name)}"] = count
    return +counts


def _unlike_training(column: Number | Category, cells: np.ndarray) -> dict[str, np.ndarray]:
    if isinstance(column, Category):
        return {} if column.open_ended else {"has a category that training lacked": cells < 0}
    flags = {"is far outside the range of training": (cells < column.low) | (cells > column.high)}
    return flags if column.missing else flags | {"is missing, and never was in training": np.isnan(cells)}
