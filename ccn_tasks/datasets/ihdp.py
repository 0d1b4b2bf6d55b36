"""IHDP: Hill's (2011) response surface B on the real covariates, simulated or read from the official files.

The covariates come from the Infant Health and Development Program, by way of Hill (2011) and EconML (MIT licence).
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from ccn_tasks.errors import InputError, quote

TABLE = Path(__file__).with_name("ihdp.csv")
COVARIATES = [f"x{j}" for j in range(1, 26)]
COLUMNS = ["treatment", "outcome", "counterfactual", "mu0", "mu1", *COVARIATES]
TEST_SHARE = 0.1


def simulate(table: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Simulate one IHDP repetition: return the table with outcomes, counterfactuals, true means and a `test` flag."""
    rng = np.random.default_rng([seed, 747])
    x = table[COVARIATES].to_numpy(float, copy=True)
    treated = table["treatment"].to_numpy() == 1
    x[:, :6] = (x[:, :6] - x[:, :6].mean(0)) / x[:, :6].std(0, ddof=1)
    beta = rng.choice([0, 0.1, 0.2, 0.3, 0.4], x.shape[1], p=[0.6, 0.1, 0.1, 0.1, 0.1])
    mu0 = np.exp(rng.choice(np.linspace(-1, 1, 9)) + (x + 0.5) @ beta)
    mu1 = x @ beta
    mu1 -= (mu1 - mu0)[treated].mean() - 4
    y0, y1 = np.stack([mu0, mu1]) + rng.standard_normal((2, len(x)))
    drawn = pd.DataFrame(x, columns=COVARIATES).assign(
        treatment=treated.astype(int),
        outcome=np.where(treated, y1, y0),
        counterfactual=np.where(treated, y0, y1),
        mu0=mu0,
        mu1=mu1,
    )
    return drawn.assign(test=_test_rows(len(x), rng))


def read_official(path: Path) -> Iterator[pd.DataFrame]:
    """Yield a table for each repetition in one of IHDP's published files, or in a folder of them.

    A `.train.npz` is paired with the `.test.npz` beside it. A CSV holds one repetition, of which a tenth is held out.
    """
    if path.is_dir():
        files = sorted(path.glob("*.train.npz"))[:1] or sorted(path.glob("*.csv"), key=lambda p: (len(p.name), p.name))
        if not files:
            raise InputError(f"The folder {quote(path)} must hold IHDP's .train.npz or .csv files, but has neither.")
        for file in files:
            yield from read_official(file)
    elif path.suffix.lower() == ".npz":
        pair = [path.with_name(path.name.replace(*swap)) for swap in ((".test.", ".train."), (".train.", ".test."))]
        if pair[0] == pair[1] or not all(file.exists() for file in pair):
            raise InputError(f"IHDP needs both a .train.npz and a .test.npz, but {quote(path)} has no partner file.")
        for train, test in zip(*map(_read_npz, pair), strict=True):
            yield pd.concat([train.assign(test=False), test.assign(test=True)], ignore_index=True)
    else:
        try:
            table = pd.DataFrame(np.loadtxt(path, delimiter=",", encoding="utf-8-sig", ndmin=2), columns=COLUMNS)
        except ValueError as error:
            raise InputError(
                f"An official IHDP file has 30 columns of numbers and no header, but {quote(path)} does not: {error}"
            ) from None
        yield table.assign(test=_test_rows(len(table), np.random.default_rng(0)))


def _read_npz(path: Path) -> Iterator[pd.DataFrame]:
    keys = ("t", "yf", "ycf", "mu0", "mu1", "x")
    with np.load(path) as stored:
        if missing := [key for key in keys if key not in stored]:
            raise InputError(f"An official IHDP file has the array {quote(missing[0])}, but {quote(path)} does not.")
        arrays = [stored[key] for key in keys]
    for index in range(arrays[0].shape[-1]):
        yield pd.DataFrame(np.column_stack([array[..., index] for array in arrays]), columns=COLUMNS)


def _test_rows(rows: int, rng: np.random.Generator) -> np.ndarray:
    return rng.permutation(rows) < round(TEST_SHARE * rows)
