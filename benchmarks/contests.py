"""Sets that others made with a known effect, and the figures published for them."""

from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.real_tables import Case

ACIC_2017 = (10, 12, 18, 20, 22, 24, 26, 32)  # all with strong confounding. Only second draws were tuned on
ACIC_2017_EVALUATED = (10, 12, 14, 16, 22, 24, 26, 32)
# PEHE in Table 1 of CausalPFN (Balazadeh et al., arXiv 2506.07918, v1): its own, and the best of the others there.
PUBLISHED = {"ihdp": (0.58, 1.80), "acic2016": (0.92, 0.68), "cps": (8.83, 9.21), "psid": (13.98, 13.43)}


def acic_2017(setting: int, data: Path, draw: int = 1) -> Case:
    """Hahn, Dorie and Murray."""
    x = pd.read_parquet(data / "acic2017" / "x.parquet")
    facts = pd.read_parquet(data / "acic2017" / "outcomes.parquet").query(f"setting == {setting} and draw == {draw}")
    arm, y, effect = (facts[name].to_numpy(float) for name in ("z", "y", "alpha"))
    x = x.astype(dict.fromkeys(x.select_dtypes("str"), "category"))
    return Case(x, arm.astype(int), y, np.arange(len(x)) % 10 == 0, effect)


def acic_2016(number: int) -> Case:
    """Dorie, Hill, Shalit, Scott and Cervone: one of the ten sets in causallib's wheel, counted from zero."""
    folder = Path(str(distribution("causallib").locate_file("causallib/datasets/data/acic_challenge_2016")))
    x, facts = pd.read_csv(folder / "x.csv"), pd.read_csv(folder / f"zymu_{number + 1}.csv")
    arm, potential = facts["z"].to_numpy(), facts[["y0", "y1"]].to_numpy().T
    effect = (facts["mu1"] - facts["mu0"]).to_numpy()
    return Case(x, arm, potential[arm, np.arange(len(x))], _last_tenth(len(x), number), effect, potential)


def real_cause(name: str, number: int, data: Path) -> Case:
    """Neal, Huang and Raghupathi's Lalonde CPS or PSID, in thousands of dollars. The effect is the noisy y1 - y0."""
    table = pd.read_parquet(data / "realcause" / f"{name}.parquet").query(f"sample == {number}").reset_index(drop=True)
    potential = table[["y0", "y1"]].to_numpy(float).T / 1000
    x, arm, y = table.loc[:, :"re75"], table["t"].to_numpy(int), table["y"].to_numpy(float) / 1000
    return Case(x, arm, y, _last_tenth(len(x), number), potential[1] - potential[0], potential)


def _last_tenth(rows: int, number: int) -> np.ndarray:
    """CausalPFN's split."""
    return np.argsort(np.random.default_rng(42 + number).permutation(rows)) >= int(0.9 * rows)
