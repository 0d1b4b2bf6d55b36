"""Parsing and encoding a covariate that is a number, a boolean or a date."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.arrays import A, InferenceOps
from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.columns import from_days
from ccn_tasks.data.study.encodings.categories import indicator_scale

MARGIN = 0.25  # share of the training range. A value further outside that range is unsupported, and is clipped


@dataclass(frozen=True)
class Number:
    """The encoding of a number, boolean or date: `(value - centre) / scale`, then asinh if it is heavy-tailed."""

    name: str
    kind: str
    low: float
    high: float
    centre: float
    scale: float
    heavy: bool
    mean: float  # of the feature, which is then standardised
    spread: float
    missing: float  # the share of training rows in which it is missing
    deciles: list[float]
    shares: list[float]  # of the rows between the deciles, then of the missing, for measuring drift
    unit: str = ""  # the unit that followed its numbers in training, such as "kg"

    @classmethod
    def learn(cls, column: pd.Series) -> "Number":
        """Return the encoding of a typed training column, based on its median and its median absolute deviation."""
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
        return cls(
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

    def cells(self, column: pd.Series, spelling: values.Spelling) -> np.ndarray:
        """Return a cohort's column as floats, with dates as days and NaN where missing."""
        spelling.units[str(column.name)] = self.unit
        parse = values.days if self.kind == "date" else values.numbers
        return parse(column, spelling, ", as it was in training")

    def typed(self, cells: np.ndarray) -> Any:
        """Return parsed cells as column values: days become dates again, and numbers are unchanged."""
        return from_days(cells) if self.kind == "date" else cells

    def made_up(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        """Return `rows` random cells for testing, drawn from the training deciles and NaN."""
        return rng.choice([*self.deciles * 3, np.nan], rows)

    def bins(self, cells: np.ndarray) -> np.ndarray:
        """Return each cell's bin number among the training deciles. Missing cells go in the last bin."""
        return np.where(np.isnan(cells), len(self.deciles) + 1, np.searchsorted(self.deciles, cells))


def encode_numbers(xp: InferenceOps[A], numbers: Sequence[Number], cells: Mapping[str, A]) -> tuple[list[A], A]:
    """Encode all numeric covariates. Return blocks of features (values, then missing indicators) and flag counts.

    A row's count is of its values that are out of range, or missing in a column that was never missing in training.
    """

    def each(field: str) -> np.ndarray:
        return np.array([[getattr(column, field)] for column in numbers], dtype=np.float64)

    centre = each("centre")
    spread = each("spread")
    scale = each("scale") * np.where(each("heavy"), 1, spread)  # with no asinh between them, two scalings are one
    raw = xp.single(xp.stack([cells[column.name] for column in numbers]) - centre) * (1 / scale)
    x = xp.clip(xp.nan_to_zero(raw), (each("low") - centre) / scale, (each("high") - centre) / scale)
    flags = len(numbers) - xp.sum(xp.single(xp.equal(x, raw)), 0)  # values that were imputed or clipped
    if heavy := [at for at, column in enumerate(numbers) if column.heavy]:  # asinh is slow, so only these get it
        order = np.arange(len(numbers))
        order[heavy] = len(order) + np.arange(len(heavy))
        x = xp.take(xp.concatenate([x, xp.asinh(xp.take(x, heavy)) * (1 / spread[heavy])]), order)
    blocks = [x - each("mean") / spread]
    if gappy := [at for at, column in enumerate(numbers) if column.missing]:
        absent = xp.single(xp.isnan(xp.take(raw, gappy)))
        flags = flags - xp.sum(absent, 0)  # training had such gaps too
        share = each("missing")[gappy]
        blocks.append((absent - share) * indicator_scale(share))
    return blocks, flags
