"""Real randomised trials, with nothing planted.

Nobody knows each person's effect, but the held-out R-loss still ranks methods fairly. Its fall, from a constant effect
to a method's effects, estimates the variance of the effect that the method explains.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.real_tables import Case
from benchmarks.rivals import Boosters

NAMES = ("starbucks", "information", "hillstrom", "voters")
MOST_TRAINING_ROWS = 40_000


def trial(name: str, data: Path) -> Case:
    """In random order. Half of the rows train, up to a limit. Its `effect` is unknown."""
    x, treated, y = _read(name, data / "studies")
    x = x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category"))
    order = np.random.default_rng(0).permutation(len(x))
    test = np.arange(len(x)) >= min(len(x) // 2, MOST_TRAINING_ROWS)
    arm = treated.to_numpy(int)[order]
    return Case(x.iloc[order].reset_index(drop=True), arm, y.to_numpy(float)[order], test, np.full(len(x), np.nan))


def explained(case: Case, effect: np.ndarray) -> dict[str, float]:
    """In squared percentage points of the outcome, with its standard error, for effects on the test rows."""
    x, _, y = case.train
    baseline = Boosters(x, y, num_leaves=8, learning_rate=0.05, feature_fraction=0.7, min_data_in_leaf=10)
    surprise = case.arm[case.test] - case.arm.mean()
    scores = 100 * (case.y[case.test] - baseline(case.x[case.test])) * surprise / surprise.var()
    variation = 100 * (effect - effect.mean())
    gains = 2 * variation * (scores - scores.mean()) - variation**2
    return {"explained": gains.mean(), "explained_se": gains.std() / np.sqrt(len(gains))}


def _read(name: str, folder: Path) -> tuple[pd.DataFrame, pd.Series, pd.Series]:
    if name == "starbucks":  # Starbucks and Udacity
        table = pd.read_parquet(folder / "starbucks.parquet")
        return table.filter(regex=r"^V\d"), table["Promotion"] == "Yes", table["purchase"]
    if name == "information":  # Kim Larsen's Information package
        table = pd.read_parquet(folder / "information_campaign.parquet").drop(columns=["UNIQUE_ID", "split"])
        return table.drop(columns=["TREATMENT", "PURCHASE"]), table["TREATMENT"] == 1, table["PURCHASE"]
    if name == "hillstrom":  # Kevin Hillstrom's: the women's e-mail against none
        table = pd.read_csv(folder / "hillstrom.csv")
        table = table[table["treatment"] != "Mens E-Mail"]
        return table.loc[:, :"channel"], table["treatment"] == "Womens E-Mail", table["visit"]
    # Gerber, Green and Larimer's: the mailing that names the neighbours against none, for one voter of each household
    table = pd.read_parquet(folder / "social_pressure.parquet").drop_duplicates("hh_id")
    mailing = table["treatment"].str.strip()
    used = mailing.isin(["Control", "Neighbors"])
    x = table.drop(columns=["treatment", "cluster", "voted", "hh_id"])
    return x[used], mailing[used] == "Neighbors", table["voted"][used] == "Yes"
