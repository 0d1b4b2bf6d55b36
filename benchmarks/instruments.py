"""Offers that are not taken up: grf's simulation, the coverage of the intervals, and the 401(k) study."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

from benchmarks.markdown import grid
from benchmarks.stand_in import JointStandIn
from ccn_tasks import FCCN, InputError
from ccn_tasks.data.study import splits
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.decision.goal import Goal
from ccn_tasks.designs.from_table import make_sample
from ccn_tasks.evaluation.cross_fitting import evaluate_fold
from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.estimates.compliers import compliers, quantile_effects

COVARIATES_401K = ["age", "inc", "educ", "fsize", "marr", "twoearn", "db", "pira", "hown"]
# From DoubleML's examples: an estimate and its standard error, of the mean and at each quantile.
DOUBLE_ML = {"mean": (11792, 1604), "0.1": (2610, 488), "0.25": (1435, 385), "0.5": (7239, 776)}
DOUBLE_ML |= {"0.75": (19758, 2865), "0.9": (30645, 4634)}
STRENGTHS = {"strong": 1.5, "weak": 0.25}  # what the offer adds to the normal score of take-up
COVERAGE_SETS = 200


def grf_cell(additive: bool, confounded: bool, k: int, main: int, seed: int) -> float:
    """The squared error of the effect on 1,000 new rows, in a cell of Athey, Tibshirani and Wager's simulation."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((3000, 10))
    noise = rng.standard_normal(len(x))
    effect, level = (
        np.maximum(part, 0).sum(1) if additive else np.maximum(part.sum(1), 0) for part in (x[:, :k], x[:, k : k + 2])
    )
    offered = rng.random(len(x)) < 2 / 3
    taken = offered & (rng.random(len(x)) < expit(confounded * noise))
    y = main * level + (taken - 0.5) * effect + noise
    model = FCCN().fit(x[:2000], offered[:2000], y[:2000], received=taken[:2000])
    return float(np.mean((model.complier_effect(x[2000:]) - effect[2000:]) ** 2))


def grf(data: Path) -> list[dict[str, Any]]:
    """One draw of each of the 16 cells with 10 covariates and 2,000 rows, beside grf's published error."""
    published = pd.read_csv(data / "instruments" / "grf_iv_reference.csv").query("p == 10 and n == 2000")
    cells = []
    for seed, ((_, row), main) in enumerate(itertools.product(published.iterrows(), (0, 3))):
        cell = {"additive": row["additive"] == "yes", "confounded": row["confounding"] == "yes", "k": row["k"]}
        cells.append(cell | {"main": main, "ours": grf_cell(**cell, main=main, seed=seed)})
        cells[-1]["grf"] = row[f"centred_mu{main}"]
    return cells


def varying_bias(data: Path) -> list[dict[str, Any]]:
    """The hard case for our first step: the effect is 1 for all, but the bias of choosing changes sign with x0."""
    errors = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((3000, 10))
        noise = rng.standard_normal(len(x))
        offered = rng.random(len(x)) < 2 / 3
        taken = offered & (rng.random(len(x)) < expit(2 * x[:, 0] * noise))
        model = FCCN().fit(x[:2000], offered[:2000], (x[:, 1] + taken + noise)[:2000], received=taken[:2000])
        ratio = model.effect(x[2000:]) / model.effect(x[2000:], outcome="received")
        effects = {"ours": model.complier_effect(x[2000:]), "the ratio of our two effects": ratio}
        errors.append({name: np.mean((effect - 1) ** 2) for name, effect in effects.items()})
    return [pd.DataFrame(errors).mean().to_dict()]


def covered(strength: float, seed: int) -> dict[str, float]:
    """Take-up follows the outcome's noise, and the offer a covariate. Taking it adds 1 for everyone."""
    rng = np.random.default_rng(seed)
    x, other, noise, taste = rng.standard_normal((4, 1000))
    offered = rng.random(len(x)) < expit(0.5 * other)
    taken = ndtr(0.8 * noise + 0.6 * taste + strength * (offered - 0.5)) > 0.5
    table = pd.DataFrame({"x": x, "other": other, "z": offered, "w": taken, "y": np.sin(x) + other + taken + noise})
    try:
        sample = make_sample(table, Roles("z", "y", received="w"))
    except InputError:
        return {"refused": 1.0}
    goal = Goal.of(sample.arms)
    masks = [splits.held_out(sample.key, fold) for fold in range(splits.FOLDS)]
    folds = [evaluate_fold(JointStandIn(sample[~held]), sample, held, goal) for held in masks]
    pooled = Pooled.of(sample, goal, folds)
    found = compliers(pooled)
    effect = found["complier_effect"]["True"]
    quantiles = pd.DataFrame(quantile_effects(pooled)["True"].values(), columns=["low", "high"])
    return {
        "refused": 0.0,
        "compliance": found["compliance"]["True"]["estimate"],
        "holds the effect": float(effect["low"] <= 1 <= effect["high"]),
        "holds quantile effects": ((quantiles["low"] <= 1) & (quantiles["high"] >= 1)).mean(),
    }


def coverage(data: Path) -> list[dict[str, Any]]:
    return [
        {"instrument": name} | pd.DataFrame([covered(strength, seed) for seed in range(COVERAGE_SETS)]).mean().to_dict()
        for name, strength in STRENGTHS.items()
    ]


def pension(data: Path) -> list[dict[str, Any]]:
    people = pd.read_parquet(data / "instruments" / "pension_401k.parquet")
    found = FCCN().evaluate(people, "e401", "net_tfa", received="p401", covariates=COVARIATES_401K).metrics
    ours = {"mean": found["complier_effect"]["1"]} | found["complier_quantile_effects"]["1"]
    return [
        {"effect on": name, "ours": ours[name]["estimate"], "our se": ours[name]["se"], "DoubleML": estimate}
        | {"its se": error, "standard errors apart": abs(ours[name]["estimate"] - estimate) / error}
        for name, (estimate, error) in DOUBLE_ML.items()
    ]


PARTS = {"grf": grf, "varying_bias": varying_bias, "coverage": coverage, "pension": pension}


def table(found: dict[str, list[dict[str, Any]]]) -> str:
    return "\n\n".join(grid(pd.DataFrame(rows).round(3).to_dict("records")) for rows in found.values())
