"""The encoding of covariates, learned on training rows, and the rules that cohorts are held to."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.arrays import NUMPY, Array, Ops
from ccn_tasks.data import values
from ccn_tasks.data.columns import from_days
from ccn_tasks.data.names import Header
from ccn_tasks.errors import InputError

MAX_LEVELS, MIN_LEVEL_ROWS, MAX_FEATURES = 100, 3, 4000
MARGIN = 0.25  # of the training range: a value further out than this is unsupported, and is pulled in
_UNSEEN = "\ufffe"  # not a character, so no category is spelt with it
_AS_TRAINED = ", as it was in training"


@dataclass(frozen=True)
class Number:
    """A number, boolean or date. Its feature is `(value - centre) / scale`, through asinh if it is heavy-tailed."""

    name: str
    kind: str
    low: float
    high: float
    centre: float
    scale: float
    heavy: bool
    mean: float  # of the feature, which is then standardised
    spread: float
    missing: float  # the share of training rows
    deciles: list[float]
    shares: list[float]  # of the rows between the deciles, then of the missing, for measuring drift

    def bins(self, cells: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(cells), len(self.deciles) + 1, np.searchsorted(self.deciles, cells))


@dataclass(frozen=True)
class Category:
    """The first `features` levels get a feature each. The rest are known, but too rare to learn from."""

    name: str
    kind: str
    levels: list[str]  # "" stands for missing
    features: int
    shares: list[float]  # of the levels with features, then of all others

    def bins(self, cells: np.ndarray) -> np.ndarray:
        return np.where(cells < 0, self.features, np.minimum(cells, self.features))

    def spelt(self, codes: np.ndarray) -> np.ndarray:
        return np.array([*self.levels, _UNSEEN], object)[codes]


class Encoder:
    def __init__(self, columns: Sequence[Number | Category]) -> None:
        self.columns = list(columns)
        self.numbers = [column for column in columns if isinstance(column, Number)]
        self.categories = [column for column in columns if isinstance(column, Category)]
        self.names = [column.name for column in columns]

    @classmethod
    def learn(cls, covariates: pd.DataFrame) -> "Encoder":
        """From columns that `columns.typed` has typed."""
        encoder = cls(
            [
                _learn_category(column) if isinstance(column.dtype, pd.CategoricalDtype) else _learn_number(column)
                for _, column in covariates.items()
            ]
        )
        if (count := len(encoder.sources)) > MAX_FEATURES:
            raise InputError(
                f"The covariates may encode to {MAX_FEATURES:,} features (one for each number and each common "
                f"category), but these make {count:,}. Group some categories, or ignore some columns."
            )
        return encoder

    @classmethod
    def from_json(cls, stored: list[dict[str, Any]]) -> "Encoder":
        kinds = [Category if column["kind"] == "category" else Number for column in stored]
        return cls([kind(*(c[field.name] for field in fields(kind))) for kind, c in zip(kinds, stored, strict=True)])

    def to_json(self) -> list[dict[str, Any]]:
        return [asdict(column) for column in self.columns]

    @property
    def sources(self) -> list[tuple[str, str | None]]:
        """For each feature, its column, and its level if it is an indicator ("" for missing)."""
        found: list[tuple[str, str | None]] = [(column.name, None) for column in self.numbers]
        found += [(column.name, "") for column in self.numbers if column.missing]
        return found + [
            (column.name, level) for column in self.categories for level in column.levels[: column.features]
        ]

    def cells(self, table: pd.DataFrame, spelling: values.Spelling | None = None) -> dict[str, np.ndarray]:
        """Apply the blocking rules. Numbers and dates come back as floats, and categories as codes (-1 if unseen)."""
        spelling = spelling or values.Spelling.of(table)
        header, found = Header(table.columns), {}
        for column in self.columns:
            given = table[header.find(column.name, "a covariate in training")]
            if isinstance(column, Category):
                found[column.name] = values.positions(given, column.levels)
            else:
                parse = values.days if column.kind == "date" else values.numbers
                found[column.name] = parse(given, spelling, _AS_TRAINED)
        return found

    def typed(self, table: pd.DataFrame, spelling: values.Spelling) -> dict[str, Any]:
        """The covariates in a form that no longer depends on how their file spelt them."""
        cells: dict[str, Any] = self.cells(table, spelling)
        cells |= {column.name: from_days(cells[column.name]) for column in self.numbers if column.kind == "date"}
        return cells | {column.name: column.spelt(cells[column.name]) for column in self.categories}

    def encode(self, xp: Ops, cells: dict[str, Array]) -> tuple[Array, Array]:
        """The features as (features, rows), and for each row a number that is positive if it is flagged."""
        blocks, flags = [], []
        if self.numbers:

            def each(field: str) -> np.ndarray:
                return np.array([[getattr(column, field)] for column in self.numbers], dtype=np.float64)

            centre, scale, mean, spread = each("centre"), each("scale"), each("mean"), each("spread")
            scale = np.where(each("heavy"), scale, scale * spread)  # with no asinh between them, two scalings are one
            raw = xp.single(xp.stack([cells[column.name] for column in self.numbers]) - centre) * (1 / scale)
            x = xp.clip(xp.nan_to_zero(raw), (each("low") - centre) / scale, (each("high") - centre) / scale)
            flags.append(len(self.numbers) - xp.sum(xp.single(xp.equal(x, raw)), 0))  # filled in, or pulled in
            if heavy := [at for at, column in enumerate(self.numbers) if column.heavy]:  # asinh is slow: these alone
                order = np.arange(len(self.numbers))
                order[heavy] = len(order) + np.arange(len(heavy))
                x = xp.take(xp.concatenate([x, xp.asinh(xp.take(x, heavy)) * (1 / spread[heavy])]), order)
            blocks.append(x - mean / spread)
            if gappy := [at for at, column in enumerate(self.numbers) if column.missing]:
                absent = xp.single(xp.isnan(xp.take(raw, gappy)))
                flags.append(-xp.sum(absent, 0))  # training had such gaps too
                blocks.append(_indicator(absent, each("missing")[gappy]))
        for column in self.categories:
            codes = xp.single(cells[column.name])
            flags.append(xp.single(codes < 0))
            if column.features:
                hot = xp.single(xp.equal(codes[None], xp.constant(np.arange(column.features)[:, None], codes)))
                # An unseen category stands for the average one.
                blocks.append(_indicator(hot, np.array(column.shares[:-1])[:, None]) * xp.single(codes >= 0)[None])
        return xp.concatenate(blocks), sum(flags[1:], flags[0])

    def features(self, table: pd.DataFrame) -> np.ndarray:
        """A table's features, as (rows, features)."""
        return self.matrix(self.cells(table))[0]

    def matrix(self, cells: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The features as (rows, features) in single precision, and whether each row is free of flags."""
        rows = len(cells[self.names[0]])
        x, clear = np.empty((rows, len(self.sources)), np.float32), np.empty(rows, bool)
        for start in range(0, rows, size := 1 + 500_000 // x.shape[1]):
            part = slice(start, start + size)
            features, flags = self.encode(NUMPY, {name: column[part] for name, column in cells.items()})
            x[part], clear[part] = features.T, flags == 0
        return x, clear


def _indicator(hot: Array, share: np.ndarray) -> Array:
    # A rare level is not blown up to unit variance, which would invite the model to fit its few rows.
    return (hot - share) / np.sqrt(np.maximum(share * (1 - share), 0.04))


def _learn_number(column: pd.Series) -> Number:
    is_date = pd.api.types.is_datetime64_any_dtype(column)
    cells = values.days(column, values.Spelling()) if is_date else column.to_numpy()
    if (huge := np.abs(cells) > 1e30).any():
        values.refuse(column, huge, "be below 1e30 in size")
    filled = cells[~np.isnan(cells)] if not np.isnan(cells).all() else np.zeros(1)
    low, centre, high = (float(v) for v in np.quantile(filled, [0, 0.5, 1]))
    away = np.abs(filled - centre)
    typical = float(np.median(away[away > 0])) if high > low else max(abs(centre), 1.0)
    heavy = bool(np.quantile(away, 0.99) > 12 * typical or away.max() > 40 * typical)
    scale = 2 * typical
    feature = (np.nan_to_num(cells, nan=centre) - centre) / scale
    feature = np.arcsinh(feature) if heavy else feature
    binary = high > low and np.isin(filled, (low, high)).all()
    spread = max(float(feature.std()), 0.2 * (high - low) / scale if binary else 0.0) or 1.0
    margin = MARGIN * (high - low) + 1e-5 * scale
    deciles = np.unique(np.quantile(filled, np.arange(1, 10) / 10, method="lower"))
    bins = np.where(np.isnan(cells), len(deciles) + 1, np.searchsorted(deciles, cells))
    shares = np.bincount(bins, minlength=len(deciles) + 2) / len(cells)
    return Number(
        str(column.name),
        "date" if is_date else "number",
        low - margin,
        high + margin,
        centre,
        scale,
        heavy,
        float(feature.mean()),
        spread,
        float(shares[-1]),
        deciles.tolist(),
        shares.tolist(),
    )


def _learn_category(column: pd.Series) -> Category:
    counts = np.bincount(column.cat.codes + 1, minlength=len(column.cat.categories) + 1)
    names = ["", *column.cat.categories]
    order = [at for at in np.argsort(-counts, kind="stable") if counts[at]]
    features = int(np.clip((counts >= MIN_LEVEL_ROWS).sum(), 1, MAX_LEVELS))
    shares = (counts[order[:features]] / len(column)).tolist()
    return Category(str(column.name), "category", [names[at] for at in order], features, [*shares, 1 - sum(shares)])
