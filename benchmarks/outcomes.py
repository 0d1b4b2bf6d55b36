"""Several outcomes: the chance of a joint event, and what scoring them costs."""

import time
import timeit
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import multivariate_normal

from benchmarks import instruments
from ccn_tasks import FCCN, load
from ccn_tasks.cohorts.scoring import score_file
from ccn_tasks.decision.request import Request

CORRELATION = 0.7
ROWS = 4000
COHORT_ROWS = 1_000_000
TIMED = {
    "revenue": ["revenue"],
    "refunds": ["refunds"],
    "revenue - refunds": ["revenue", "refunds"],
    "prob(revenue > 0 and refunds < 1)": ["revenue", "refunds"],
    "cvar(revenue - refunds, 0.1)": ["revenue", "refunds"],
}


def people(rows: int, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """A table, and the means of its two latent normals as (arms, 2, rows). Each gives a number and a yes or no."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((10, rows))
    means = np.array([[0.5 * x[0] + arm * (0.3 + 0.4 * x[1]), 0.5 * np.tanh(x[2]) + 0.3 * arm - 0.5] for arm in (0, 1)])
    arm = rng.integers(2, size=rows)
    first, second = np.where(arm, *means[::-1]) + rng.multivariate_normal([0, 0], _matrix(CORRELATION), rows).T
    outcomes = {"revenue": first, "refunds": np.exp(second), "cured": first > 0, "bleed": second > 0}
    return pd.DataFrame(x.T).add_prefix("x").assign(arm=arm, **outcomes), means


def joint_event(data: Path) -> list[dict[str, Any]]:
    """The error in each new person's chance under each arm, beside that of the true margins taken as independent."""
    table, _ = people(ROWS, seed=0)
    new, means = people(1000, seed=1)
    cuts = np.hstack(means).T * [1, -1]
    truth, apart = (multivariate_normal(cov=_matrix(each)).cdf(cuts) for each in (-CORRELATION, 0))
    rows = []
    for event, outcomes in {
        "cured == 1 and bleed == 0": ["cured", "bleed"],
        "revenue > 0 and refunds <= 1": ["revenue", "refunds"],
    }.items():
        model = FCCN().fit(table, "arm", outcomes, covariates=list(table.filter(like="x")))
        errors = model.decide(new, f"prob({event})")[["utility_0", "utility_1"]].to_numpy().T.ravel() - truth
        sizes = {"mean absolute error": np.abs(errors).mean(), "bias": errors.mean()}
        rows.append({"event": event} | sizes | {"if independent": np.abs(apart - truth).mean()})
    return rows


def scoring(data: Path) -> list[dict[str, Any]]:
    """CPU seconds from Parquet to Parquet, in the better of two runs, beside the mean for each outcome alone."""
    table, _ = people(ROWS, seed=0)
    covariates = list(table.filter(like="x"))
    rows = []
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        people(COHORT_ROWS, seed=1)[0][covariates].to_parquet(folder / "cohort.parquet")
        for utility, outcomes in TIMED.items():
            if not (bundle := folder / "-".join(outcomes)).exists():
                FCCN().fit(table, "arm", outcomes, covariates=covariates).export(bundle)
            score = partial(score_file, load(bundle), folder / "cohort.parquet", folder / "s.parquet", Request(utility))
            rows.append({"utility": utility, "seconds": min(timeit.Timer(score, timer=time.process_time).repeat(2, 1))})
    plain = np.mean([row["seconds"] for row in rows[:2]])
    return [row | {"times one outcome": row["seconds"] / plain} for row in rows]


def _matrix(correlation: float) -> list[list[float]]:
    return [[1, correlation], [correlation, 1]]


PARTS = {"joint_event": joint_event, "scoring": scoring}
table = instruments.table
