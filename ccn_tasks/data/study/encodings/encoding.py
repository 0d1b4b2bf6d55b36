"""The encoding of covariates, learned on training rows. Each kind of covariate has its own module."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.arrays import NUMPY, A, InferenceOps
from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.names import Header
from ccn_tasks.data.study.encodings.categories import Category, encode_categories
from ccn_tasks.data.study.encodings.numbers import Number, encode_numbers
from ccn_tasks.errors import InputError

AFTER = "/after"  # the name of the input that holds the periods since a roll-out began, in training rows and graphs
MAX_FEATURES = 4000
SHARED_INDICATORS = 600  # the one-hot indicators that are divided among all the categorical covariates
INDICATORS = (24, 100)  # the fewest and the most that one category is allowed
FEW_ROWS = 256  # up to here, copying every number at once is quicker than taking each column out of the table


@dataclass(frozen=True)
class Encoder:
    """Turns a table's covariates into numeric features.

    A model of a roll-out also reads the number of periods since the treatment began. No table holds that, so every row
    gets the value `after`, where None means all periods pooled. Its encoding, `period`, always gives a feature of zero,
    which ensures that a roll-out with no covariates still has one feature.
    """

    columns: tuple[Number | Category, ...]
    period: Number | None = None
    after: int | None = None

    @classmethod
    def learn(cls, covariates: pd.DataFrame) -> "Encoder":
        """Return an encoder fitted to training covariates, which `columns.typed` must already have typed."""
        categories = sum(isinstance(kind, pd.CategoricalDtype) for kind in covariates.dtypes)
        most = int(np.clip(SHARED_INDICATORS // max(categories, 1), *INDICATORS))
        encoder = cls(
            tuple(
                Category.learn(column, most) if isinstance(column.dtype, pd.CategoricalDtype) else Number.learn(column)
                for name, column in covariates.items()
                if name != AFTER
            ),
            Number.learn(covariates[AFTER]) if AFTER in covariates else None,
        )
        if (count := len(encoder.sources)) > MAX_FEATURES:
            raise InputError(
                f"The covariates may encode to {MAX_FEATURES:,} features at most (one for each number and each common "
                f"category), but these make {count:,}. Group some categories, or ignore some columns."
            )
        return encoder

    @classmethod
    def from_json(cls, stored: list[dict[str, Any]], period: dict[str, Any] | None = None) -> "Encoder":
        kinds = [Category if column["kind"] == "category" else Number for column in stored]
        return cls(
            tuple(
                kind(*(c[f.name] for f in fields(kind) if f.name in c)) for kind, c in zip(kinds, stored, strict=True)
            ),
            Number(**period) if period else None,
        )

    def with_units(self, units: Mapping[str, str]) -> "Encoder":
        """Return a copy of the encoder that expects these units, such as "kg", after the numbers in these columns."""
        measured = {each.name: replace(each, unit=units[each.name]) for each in self.numbers if each.name in units}
        return replace(self, columns=tuple(measured.get(each.name, each) for each in self.columns))

    def to_json(self) -> list[dict[str, Any]]:
        return [asdict(column) for column in self.columns]

    @property
    def inputs(self) -> tuple[Number | Category, ...]:
        """Return the encodings of all the model's inputs: the table's columns, then a roll-out's `period` if any."""
        return (*self.columns, self.period) if self.period else self.columns

    @cached_property
    def numbers(self) -> list[Number]:
        return [column for column in self.inputs if isinstance(column, Number)]

    @cached_property
    def categories(self) -> list[Category]:
        return [column for column in self.columns if isinstance(column, Category)]

    @cached_property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def sources(self) -> list[tuple[str, str | None]]:
        """Return (column, level) for each feature. The level is None for a number, and "" for a missing indicator."""
        sources: list[tuple[str, str | None]] = [(column.name, None) for column in self.numbers]
        sources += [(column.name, "") for column in self.numbers if column.missing]
        return sources + [
            (column.name, level) for column in self.categories for level in column.levels[: column.features]
        ]

    def cells(self, table: pd.DataFrame, spelling: values.Spelling | None = None) -> dict[str, np.ndarray]:
        """Parse a table's covariates into arrays by name: floats for numbers and dates, and codes for categories.

        An unseen category gets -1. Raise InputError if a column is missing, or a number or date cannot be read.
        """
        spelling = spelling or values.Spelling.of(table)
        header = Header(table.columns.tolist())
        ready = _finite_numbers(table) if len(table) <= FEW_ROWS else {}
        cells = {}
        for column in self.columns:
            name = header.find(column.name, "a covariate in training")
            is_ready = column.kind == "number" and name in ready
            cells[column.name] = ready[name] if is_ready else column.cells(table[name], spelling)
        if self.period:
            cells[AFTER] = table[AFTER].to_numpy() if AFTER in table else np.full(len(table), self.after, float)
        return cells

    def typed(self, table: pd.DataFrame, spelling: values.Spelling) -> dict[str, Any]:
        """Return the covariates by name as floats, dates and training labels, however their file spelt them."""
        cells = self.cells(table, spelling)
        return {column.name: column.typed(cells[column.name]) for column in self.columns}

    def encode(self, xp: InferenceOps[A], cells: Mapping[str, A]) -> tuple[A, Any]:
        """Return the features as (features, rows), and each row's count of values unlike any seen in training."""
        blocks, flags = encode_numbers(xp, self.numbers, cells) if self.numbers else ([], 0.0)
        if self.categories:
            indicators, unnamed = encode_categories(xp, self.categories, cells)
            blocks.append(indicators)
            flags = unnamed + flags
        return xp.concatenate(blocks), flags

    def features(self, table: pd.DataFrame) -> np.ndarray:
        """Return a table's encoded features, as an array of shape (rows, features)."""
        return self.matrix(self.cells(table))[0]

    def matrix(self, cells: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return float32 features as (rows, features), and a mask of the rows whose values all resemble training's."""
        rows = count_rows(cells)
        x, clear = np.empty((rows, len(self.sources)), np.float32), np.empty(rows, bool)
        for start in range(0, rows, size := 1 + 500_000 // x.shape[1]):
            part = slice(start, start + size)
            features, flags = self.encode(NUMPY, {name: column[part] for name, column in cells.items()})
            x[part], clear[part] = features.T, flags == 0
        return x, clear


def count_rows(cells: Mapping[str, np.ndarray]) -> int:
    """Return the number of rows in the result of `Encoder.cells`."""
    return len(next(iter(cells.values())))


def _finite_numbers(table: pd.DataFrame) -> dict[str, np.ndarray]:
    """Return, by name and as floats, the columns that are already numeric and hold no infinity."""
    plain = [isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in table.dtypes.tolist()]
    numbers = table if all(plain) else table.take(np.flatnonzero(plain), axis=1)
    block = np.ascontiguousarray(numbers.to_numpy(np.float64).T)
    return dict(compress(zip(numbers.columns.tolist(), block, strict=True), ~np.isinf(block).any(1)))
