"""Do the intervals of a policy's value and advantage hold under a budget, and under criteria that are not means?

Each case is run at two sizes. The linear stand-in is right where the outcome is linear, and wrong where it is curved.

    python -m benchmarks.policy_values [DATA SETS AT EACH SIZE...]
"""

import sys
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from benchmarks.stand_in import StandIn
from ccn_tasks.arrays import NUMPY
from ccn_tasks.data.study import splits
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.decision.allocation import choose
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.goal import Goal
from ccn_tasks.designs.from_table import make_sample
from ccn_tasks.evaluation.cross_fitting import evaluate_fold
from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.inference.policy import along
from ccn_tasks.intervals import Interval
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.predictor import make_law
from ccn_tasks.outcome.support import Support

SIZES = (600, 9600)
DATA_SETS = (200, 50)
COVARIATES = 6
FRESH_ROWS = 6000  # for each fold


class Case(NamedTuple):
    utility: str
    step: float | None = None  # of an outcome that is rounded
    treated: float | None = None  # the share of people whom the budget pays for


CASES = {
    "a budget for a quarter": Case("y", treated=0.25),
    "cvar(y, 0.1)": Case("cvar(y, 0.1)"),
    "quantile(y, 0.1)": Case("quantile(y, 0.1)"),
    "quantile(y, 0.1) of whole numbers": Case("quantile(y, 0.1)", step=1.0),
    "prob(y > 0) > 0.8": Case("prob(y > 0) > 0.8"),
}


def people(case: Case, x: np.ndarray, *, curved: bool) -> tuple[pd.DataFrame, list[Distribution]]:
    """The table of the covariates `x`, and each arm's true distribution."""
    base = x[0] + curved * (np.sin(x[2]) + 0.3 * x[0] * x[3])
    ones = np.ones((1, 1, x.shape[1]))
    support = Support(0.0, 1.0, step=case.step)
    laws = (make_law(NUMPY, support, ones, ones * (base + arm * (0.6 + 0.8 * x[1])), ones + arm / 2) for arm in (0, 1))
    return pd.DataFrame(x.T).add_prefix("x"), [Distribution(law, np.ones(1)) for law in laws]


def measure(name: str, model: str, rows: int, seed: int) -> dict[str, Any]:
    """Whether each interval covered, and how many times as wide it was as its standard error alone would make it."""
    case = CASES[name]
    rng = np.random.default_rng([seed, rows])
    sample = _sample(*people(case, rng.standard_normal((COVARIATES, rows)), curved=model == "wrong"), rng)
    goal = Goal.of(sample.arms, case.utility, budget=case.treated and case.treated * rows)
    masks = [splits.held_out(sample.key, at, seed) for at in range(splits.FOLDS)]
    models = [StandIn(sample[~held], case.step) for held in masks]
    pooled = Pooled.of(
        sample, goal, [evaluate_fold(fit, sample, held, goal) for fit, held in zip(models, masks, strict=True)]
    )
    metrics = pooled.policy_values

    truths = []
    for fit in models:
        x = rng.standard_normal((COVARIATES, FRESH_ROWS // 2))  # mirrored below, which steadies the truth
        covariates, outcomes = people(case, np.hstack([x, -x]), curved=model == "wrong")
        expected = goal.prospects(list(fit.predict(covariates).values()), Columns(covariates))
        chosen = choose(expected.utilities, expected.costs, case.treated and case.treated * FRESH_ROWS)
        utilities = goal.expectations(outcomes, Columns(covariates))
        untreated, treated = utilities.mean(1)
        rival = untreated + (case.treated or 1) * max(treated - untreated, 0)
        truths.append([along(utilities, chosen).mean(), rival])
    value, rival = np.average(truths, 0, np.sum(masks, 1))
    ours = metrics["policy_value"]
    plain = pooled.average.around(ours["estimate"], ours["se"])
    return {
        "case": name,
        "model": model,
        "rows": rows,
        "value": _covers(ours, value),
        "advantage": _covers(metrics["advantage"], value - rival),
        "value, by its se alone": _covers(plain, value),
        "width": (ours["high"] - ours["low"]) / (plain["high"] - plain["low"]),
    }


def table(results: list[dict[str, Any]]) -> str:
    """From what `measure` returned."""
    groups = pd.DataFrame(results).groupby(["case", "model", "rows"], sort=False)
    means = groups.mean()
    lines = [[*means.index.names, "data sets", *means.columns], ["---"] * (4 + means.shape[1])]
    for (cell, (*rates, width)), count in zip(means.iterrows(), groups.size(), strict=True):
        lines.append([*map(str, cell), str(count), *(f"{rate:.0%}" for rate in rates), f"{width:.1f}"])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _sample(covariates: pd.DataFrame, outcomes: list[Distribution], rng: np.random.Generator) -> Sample:
    arm = (rng.random(len(covariates)) < special.expit(0.8 * covariates["x0"] - 0.4 * covariates["x2"])).to_numpy(int)
    y = along(np.vstack([outcome.sample(seed=rng.integers(2**32)) for outcome in outcomes]), arm)
    return make_sample(covariates.assign(t=arm, y=y), Roles("t", "y"))


def _covers(interval: Interval, truth: float) -> bool:
    return interval["low"] <= truth <= interval["high"]


if __name__ == "__main__":
    counts = dict(zip(SIZES, map(int, sys.argv[1:] or DATA_SETS), strict=True))
    cells = product(CASES, ("right", "wrong"), SIZES)
    print(table([measure(*cell, seed) for cell in cells for seed in range(counts[cell[-1]])]))
