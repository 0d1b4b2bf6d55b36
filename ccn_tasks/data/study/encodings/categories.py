"""Parsing and encoding a categorical covariate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ccn_tasks.arrays import A, InferenceOps
from ccn_tasks.data.cells import values

LEAST_HOLDERS = 3  # a level held by fewer people is not stored: it could identify them, and is too rare to learn from
OPEN = 0.05
UNNAMED = "\ufffe"  # not a character, so no category is spelt with it


@dataclass(frozen=True)
class Category:
    """The encoding of a categorical covariate. The first `features` levels are one-hot, and the rest have codes."""

    name: str
    kind: str
    levels: list[str]  # the commonest first. "" stands for missing
    features: int
    shares: list[float]  # of training rows in each one-hot level, and then in all other levels together
    open_ended: bool = False  # whether many training rows had a level too rare to store, so unseen ones are expected

    @classmethod
    def learn(cls, column: pd.Series, most: int) -> "Category":
        """Return the encoding of a categorical training column, with at most `most` one-hot indicators."""
        counts = np.bincount(column.cat.codes + 1, minlength=len(column.cat.categories) + 1)
        names = ["", *column.cat.categories]
        named = [counts[0] > 0, *((counts[1:] >= LEAST_HOLDERS) & (column.cat.categories != UNNAMED))]
        order = [at for at in np.argsort(-counts, kind="stable") if named[at]] or [0]
        features = int(np.clip((counts[order] >= LEAST_HOLDERS).sum(), 1, most))
        shares = (counts[order[:features]] / len(column)).tolist()
        levels, open_ended = [names[at] for at in order], bool(counts[order].sum() < (1 - OPEN) * len(column))
        return cls(str(column.name), "category", levels, features, [*shares, 1 - sum(shares)], open_ended)

    def cells(self, column: pd.Series, spelling: values.Spelling) -> np.ndarray:
        """Return each cell's position in `levels`, or -1 for a level that is not among them."""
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
    """Return the centred, scaled one-hot indicators of all the categories, and each row's count of unknown levels.

    An unknown level is treated as the average one, so its indicators are zero. It is not counted in an `open_ended`
    column, where such levels are common.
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
    """Return 1 / SD for a 0/1 indicator with mean `share`, capped at 5 so that rare levels are not overfitted."""
    return 1 / np.sqrt(np.maximum(share * (1 - share), 0.04))


def without_personal_levels(column: pd.Series, ids: np.ndarray) -> pd.Series:
    """Return the column with levels held by fewer than `LEAST_HOLDERS` distinct `ids` merged into one unnamed level."""
    holders = pd.Series(ids).groupby(column.cat.codes.to_numpy()).nunique().drop(-1, errors="ignore")
    personal = column.cat.categories[holders.index[holders < LEAST_HOLDERS]]
    if personal.empty:
        return column
    return column.cat.add_categories(UNNAMED).mask(column.isin(personal), UNNAMED).cat.remove_categories(personal)
