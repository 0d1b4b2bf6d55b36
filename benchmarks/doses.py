"""Doses: the error of each person's curve, the coverage of an evaluation's intervals, and what scoring costs."""

import time
import timeit
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from scipy.special import expit
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.preprocessing import scale

from benchmarks import dose_sets, instruments
from benchmarks.dose_sets import GRID, DoseCase
from benchmarks.real_tables import as_numbers
from benchmarks.stand_in import DoseStandIn
from ccn_tasks import FCCN, load
from ccn_tasks.cohorts.scoring import score_file
from ccn_tasks.data.study import splits
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.decision.policy import Policy
from ccn_tasks.designs.from_table import make_sample
from ccn_tasks.evaluation.cross_fitting import evaluate_fold
from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.estimates.dose_response import dose_response

CASES = 16  # of each published set
STREAM = range(5000, 5010)  # two of each shape
TUNING_ROWS = 300  # on which the Gaussian process learns its lengths
COVERAGE_SETS = 200
COHORT_ROWS = 1_000_000


def ours(case: DoseCase) -> np.ndarray:
    """Each test row's curve. Beyond the doses that were tried, it is level."""
    dose = case.dose[~case.test]
    model = FCCN().fit(case.x[~case.test], dose, case.y[~case.test], dose=True)
    grid = GRID.clip(dose.min(), dose.max())
    found = model.predict(case.x[case.test], doses=grid)
    return np.array([found[each].mean() for each in grid])


def lightgbm(x: np.ndarray, y: np.ndarray) -> Any:
    return LGBMRegressor(n_estimators=300, learning_rate=0.03, num_leaves=15, verbose=-1, n_jobs=1).fit(x, y)


def process(x: np.ndarray, y: np.ndarray) -> Any:
    """scikit-learn's, with a length for each column."""
    kernel = 1.0 * RBF(np.append(np.full(x.shape[1] - 1, 5.0), 1.0)) + WhiteKernel(0.3)
    tuned = GaussianProcessRegressor(kernel, normalize_y=True).fit(x[:TUNING_ROWS], y[:TUNING_ROWS])
    return GaussianProcessRegressor(tuned.kernel_, normalize_y=True, optimizer=None).fit(x, y)


def peer(fit: Callable[[np.ndarray, np.ndarray], Any], case: DoseCase) -> np.ndarray:
    """With the dose as a covariate."""
    x = np.nan_to_num(scale(as_numbers(case.x)))
    unit = case.dose.std()
    with warnings.catch_warnings(action="ignore"):
        model = fit(np.column_stack([x, case.dose / unit])[~case.test], case.y[~case.test])
        return np.array([model.predict(np.insert(x[case.test], x.shape[1], dose / unit, 1)) for dose in GRID])


def published(data: Path) -> list[dict[str, Any]]:
    """Root MISE on IHDP's first splits, and on draws of VCNet's simulation."""
    rows = []
    for draw in (dose_sets.ihdp, dose_sets.vcnet):
        errors = pd.Series([case.root_mise(ours(case)) for case in (draw(at, data) for at in range(CASES))])
        rows.append({"set": draw.__name__, "cases": len(errors), "root MISE": errors.mean(), "se": errors.sem()})
    return rows


def stream(data: Path) -> list[dict[str, Any]]:
    methods = {"ours": ours, "lightgbm": partial(peer, lightgbm), "process": partial(peer, process)}
    cases = {seed: dose_sets.from_stream(seed) for seed in STREAM}
    return [
        {"seed": seed} | {name: case.root_mise(method(case)) for name, method in methods.items()}
        for seed, case in cases.items()
    ]


def true_mean(table: pd.DataFrame, dose: Any) -> np.ndarray:
    return (np.sin(table["x0"]) + table["x1"] + np.sin(dose / 30) * (1 + table["x0"]) - dose / 100).to_numpy()


def people(rows: int, seed: int) -> pd.DataFrame:
    """The dose is a whole number from 0 to 100, and follows x1."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.standard_normal((rows, 10))).add_prefix("x")
    table["dose"] = np.floor(101 * expit(0.6 * table["x1"] + rng.logistic(size=rows)))
    return table.assign(y=true_mean(table, table["dose"]) + rng.standard_normal(rows))


def covered(doses: list[int] | None, seed: int) -> dict[str, float]:
    """Under a stand-in whose means are straight in x0 and a parabola in the dose, which the truth is not."""
    table = people(1000, seed)[["x0", "x1", "dose", "y"]]
    sample = make_sample(table, Roles("dose", "y", dose=True))
    goal = Policy(doses=doses).for_training(sample).goal
    masks = [splits.held_out(sample.key, fold) for fold in range(splits.FOLDS)]
    models = [DoseStandIn(sample[~held]) for held in masks]
    pooled = Pooled.of(
        sample, goal, [evaluate_fold(model, sample, held, goal) for model, held in zip(models, masks, strict=True)]
    )
    points = dose_response(pooled)
    curve = [np.sin(dose / 30) - dose / 100 for dose in goal.arms.values]
    new = people(20_000, COVERAGE_SETS)
    chosen = [np.argmax([each.mean() for each in model.under(goal.arms).predict(new).values()], 0) for model in models]
    centre = (np.sin(new["x0"]) + new["x1"]).mean()  # which is zero in the population
    value = np.mean([true_mean(new, np.array(goal.arms.values)[arms]) for arms in chosen]) - centre

    def holds(interval: dict[str, float], truth: float) -> bool:
        return interval["low"] <= truth <= interval["high"]

    return {
        "the band holds the curve": all(holds(each["band"], truth) for each, truth in zip(points, curve, strict=True)),
        "each dose's interval": np.mean(
            [holds(each["mean"], truth) for each, truth in zip(points, curve, strict=True)]
        ),
        "the policy's value": holds(pooled.valuer.interval(pooled.valuer.giving(pooled.chosen)), value),
    }


def coverage(data: Path) -> list[dict[str, Any]]:
    return [
        {"doses": str(doses or "default")}
        | pd.DataFrame([covered(doses, seed) for seed in range(COVERAGE_SETS)]).mean().to_dict()
        for doses in (None, [0, 25, 50, 100])
    ]


def scoring(data: Path) -> list[dict[str, Any]]:
    """CPU seconds from Parquet to Parquet, in the better of two runs, beside the same rows with two arms."""
    table = people(4000, seed=0)
    rows = []
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        people(COHORT_ROWS, seed=1).filter(like="x").to_parquet(folder / "cohort.parquet")
        for is_dose, treatment in ((False, table["dose"] > 50), (True, table["dose"])):
            model = FCCN().fit(table.filter(like="x"), treatment, table["y"], dose=is_dose)
            model.export(folder / "bundle")
            score = partial(score_file, load(folder / "bundle"), folder / "cohort.parquet", folder / "s.parquet")
            seconds = min(timeit.Timer(score, timer=time.process_time).repeat(2, 1))
            rows.append({"arms or doses": len(model.arms_), "seconds": seconds})
    return rows


PARTS = {"published": published, "stream": stream, "coverage": coverage, "scoring": scoring}
table = instruments.table
