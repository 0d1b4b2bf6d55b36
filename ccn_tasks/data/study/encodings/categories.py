"""A covariate that is a category: how it is parsed and encoded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ccn_tasks.arrays import A, InferenceOps
from ccn_tasks.data.cells import values

LEAST_HOLDERS = 3  # a level that fewer people hold could name one of them, and teaches nothing
OPEN = 0.05
UNNAMED = "\ufffe"  # not a character, so no category is spelt with it


@dataclass(frozen=True)
class Category:
    """The first `features` levels get an indicator each. The model learns the rest by their codes."""

    name: str
    kind: str
    levels: list[str]  # the commonest first. "" stands for missing
    features: int
    shares: list[float]  # of the levels with features, then of all others
    open_ended: bool = False  # whether many training rows had a level with no name, so that one more is no surprise

    @classmethod
    def learn(cls, column: pd.Series, most: int) -> "Category":
        """With up to `most` indicators."""
        counts = np.bincount(column.cat.codes + 1, minlength=len(column.cat.categories) + 1)
        names = ["", *column.cat.categories]
        named = [counts[0] > 0, *((counts[1:] >= LEAST_HOLDERS) & (column.cat.categories != UNNAMED))]
        order = [at for at in np.argsort(-counts, kind="stable") if named[at]] or [0]
        features = int(np.clip((counts[order] >= LEAST_HOLDERS).sum(), 1, most))
        shares = (counts[order[:features]] / len(column)).tolist()
        levels, open_ended = [names[at] for at in order], bool(counts[order].sum() < (1 - OPEN) * len(column))
        return cls(str(column.name), "category", levels, features, [*shares, 1 - sum(shares)], open_ended)

    def cells(self, column: pd.Series, spelling: values.Spelling) -> np.ndarray:
        """Codes, with -1 for a level that has no name here."""
        return self._positions(column)

    @cached_property
    def _positions(self) -> values.Positions:
        return values.Positions(self.levels)

    def typed(self, cells: np.ndarray) -> np.ndarray:
        return np.array([*self.levels, UNNAMED], object)[cells]

    def made_up(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        return rng.integers(-1, len(self.levels), rows)

    def bins(self, cells: np.ndarray) -> np.ndarray:
        return np.where(cells < 0, self.features, np.minimum(cells, self.features))


def encode_categories(xp: InferenceOps[A], categories: Sequence[Category], cells: Mapping[str, A]) -> tuple[A, A]:
    """All the categories at once: their indicators, and each row's count of flags.

    A level with no name stands for the average one, so its indicators are zero. It is flagged unless such are common.
    """
    codes = [xp.single(cells[column.name])[None] for column in categories]
    is_level = [
        xp.equal(own, np.arange(column.features)[:, None]) for own, column in zip(codes, categories, strict=True)
    ]
    named = xp.single(xp.concatenate(codes) >= 0.0)
    owner = np.repeat(np.arange(len(categories)), [column.features for column in categories])
    share = np.concatenate([column.shares[:-1] for column in categories])[:, None]
    scale = indicator_scale(share)
    indicators = xp.single(xp.concatenate(is_level)) * scale - xp.take(named, owner) * (share * scale)
    is_closed = np.array([[not column.open_ended for column in categories]], float)
    return indicators, xp.affine(-is_closed, named, is_closed.sum(1, keepdims=True))[0]


def indicator_scale(share: np.ndarray) -> np.ndarray:
    """The factor that standardises an indicator. A rare one gets less, or the model would fit its few rows."""
    return 1 / np.sqrt(np.maximum(share * (1 - share), 0.04))


def without_personal_levels(column: pd.Series, ids: np.ndarray) -> pd.Series:
    """Where a person has several rows, a level that few people hold may still be in many. Such levels become one."""
    holders = pd.Series(ids).groupby(column.cat.codes.to_numpy()).nunique().drop(-1, errors="ignore")
    personal = column.cat.categories[holders.index[holders < LEAST_HOLDERS]]
    if personal.empty:
        return column
    return column.cat.add_categories(UNNAMED).mask(column.isin(personal), UNNAMED).cat.remove_categories(personal)
