"""Studies of a dose between 0 and 1, each with every test row's true curve."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr, ndtri
from scipy.stats import rankdata

from benchmarks import stream

GRID = 0.01 + np.arange(64) / 64
NOISE = 0.5


@dataclass(frozen=True)
class DoseCase:
    """`curves` is (doses of `GRID`, test rows). With `centred`, each curve is known only up to a constant."""

    x: pd.DataFrame
    dose: np.ndarray
    y: np.ndarray
    test: np.ndarray
    curves: np.ndarray
    centred: bool = False

    def root_mise(self, curves: np.ndarray) -> float:
        miss = curves - self.curves
        return float(np.sqrt(np.mean((miss - self.centred * miss.mean(0)) ** 2)))


def ihdp(split: int, data: Path) -> DoseCase:
    """The rows and splits of Nagalapatti and others (GIKS), after Nie and others, on Hill's covariates."""
    table = pd.read_parquet(data / "doses" / "ihdp_dose.parquet")
    test = pd.read_parquet(data / "doses" / "ihdp_dose_splits.parquet")[f"s{split}"].to_numpy()
    x = table.drop(columns=["t", "y", "adrf"])
    x1, x2, x3, _, x5, x6 = x.to_numpy().T[:6]
    mean = x.iloc[:, [3, *range(6, 15)]].mean(axis=1).to_numpy()
    response = np.tanh(5 * (mean - mean.mean())) + np.exp(0.2 * (x1 - x6)) / (0.1 + np.minimum.reduce([x2, x3, x5]))
    curves = np.outer(np.sin(3 * np.pi * GRID) / (1.2 - GRID), response[test])
    return DoseCase(x, table["t"].to_numpy(), table["y"].to_numpy(), test, curves)


def vcnet(seed: int, data: Path | None = None) -> DoseCase:
    """The simulation of Nie, Ye, Liu and Nicolae (2021)."""
    rng = np.random.default_rng(seed)
    x1, _, x3, x4, x5, x6 = x = rng.random((6, 700))
    lean = (10 * np.sin(x[:3].max(0)) + x[2:5].max(0) ** 3) / (1 + (x1 + x5) ** 2)
    lean += np.sin(x3 / 2) * (1 + np.exp(x4 - x3 / 2)) + x3**2 + 2 * np.sin(x4) + 2 * x5 - 6.5
    dose = expit(lean + rng.normal(0, NOISE, 700))
    response = 4 * np.maximum(x1, x6) ** 3 * np.sin(x4) / (1 + 2 * x3**2)

    def mean(t: np.ndarray) -> np.ndarray:
        return np.cos(2 * np.pi * (t - 0.5)) * (t**2 + response)

    test = np.arange(700) >= 500
    y = mean(dose) + rng.normal(0, NOISE, 700)
    return DoseCase(pd.DataFrame(x.T).add_prefix("x"), dose, y, test, mean(GRID[:, None])[:, test])


SHAPES: tuple[Callable[[np.ndarray, np.ndarray], np.ndarray], ...] = (
    lambda t, trait: t * (1 + trait),  # a line
    lambda t, trait: t / (t + 0.15 * np.exp(0.8 * trait)) * (1.5 + 0.5 * trait),  # that levels off
    lambda t, trait: -4 * (t - expit(trait)) ** 2,  # with a best dose
    lambda t, trait: expit(15 * (t - 0.5 - 0.15 * trait)),  # with a threshold
    lambda t, trait: np.sin(5 * t) * (0.5 + 0.4 * trait),  # that waves
)


def from_stream(seed: int, data: Path | None = None) -> DoseCase:
    """A real outcome, in standard deviations, plus a curve whose shape depends on the stream's effect for that seed.

    For odd seeds the dose leans towards people with a large effect, and for even ones it is uniform.
    """
    case = stream.study(seed + (seed % 4 == 3) * 1001)  # every fourth is binary, and 1,001 seeds later none is
    assert case.potential is not None
    rng = np.random.default_rng([seed, 1])
    trait = (case.effect - case.effect.mean()) / (case.effect.std() + 1e-9 * case.y.std())
    lean = 0.6 * (seed % 2) * ndtri(rankdata(trait) / (len(trait) + 1))
    dose = ndtr((lean + rng.normal(size=len(trait))) / np.sqrt(1 + lean.var()))
    shape = SHAPES[seed % len(SHAPES)]
    y = case.potential[0] / case.potential[0].std() + 0.8 * shape(dose, trait)
    return DoseCase(case.x, dose, y, case.test, 0.8 * shape(GRID[:, None], trait[case.test]), centred=True)
