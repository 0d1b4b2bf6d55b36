"""Do the 95% intervals hold, for roll-outs, competing causes, take-up as an amount, doses and ordered labels?

Each simulated study is confounded, and has an effect that is known. Its evaluation uses small models, since the
intervals should hold for a poor model too.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

from benchmarks.markdown import grid
from ccn_tasks import FCCN
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.designs.from_table import make_sample

ROWS = 1000
STUDIES = 60
GRID = np.random.default_rng(0).normal(size=400_000)  # over which true values are averaged
Found = list[tuple[dict[str, float], float]]  # each interval, and the truth


def _evaluated(table: pd.DataFrame, **roles: Any) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return FCCN(steps=10, members=2).evaluate(table, "t", "y", **roles).metrics


def roll_out(rng: np.random.Generator, units: int, starters: int) -> Found:
    """Trends are curved in a covariate that also picks who starts, and a tenth of the rows are missing."""
    x = rng.normal(size=units)
    start = np.full(units, 99)
    start[np.argsort(-0.7 * x + rng.logistic(size=units))[:starters]] = rng.integers(2, 6, starters)
    unit, period = np.divmod(np.arange(units * 10), 10)
    after = period - start[unit]
    effect = (after >= 0) * (0.5 + 0.25 * after)
    drift = rng.normal(0, 0.3, (units, 10)).cumsum(1).ravel()
    y = rng.normal(size=units)[unit] + np.sin(period) + 0.1 * period * (x + 0.3 * x**2)[unit] + drift + effect
    table = pd.DataFrame({"unit": unit, "period": period, "x": x[unit], "t": 1 * (after >= 0)})
    table = table.assign(y=y + rng.normal(0, 0.5, len(y)))[(rng.random(len(y)) > 0.1) | (after >= -1)]
    roles = Roles("t", "y", cluster="unit", time="period", allow=["x"])
    found = make_sample(table, roles).notes["roll_out"]["effects"]
    by_period = [(point, (int(k) >= 0) * (0.5 + 0.25 * int(k))) for k, point in found["event_study"].items()]
    return [(found["effect_on_treated"]["1"], effect[after >= 0].mean()), *by_period]


def competing(rng: np.random.Generator) -> Found:
    """The arm lowers one cause's hazard and raises the other's. Censoring follows the covariate."""

    def hazards(x: np.ndarray, arm: Any) -> np.ndarray:
        return np.stack([0.05 * np.exp(0.5 * x - 0.4 * arm), 0.04 * np.exp(-0.3 * x + 0.4 * arm)])

    x = rng.normal(size=ROWS)
    arm = 1 * (rng.random(ROWS) < expit(0.7 * x))
    times = np.vstack([rng.exponential(30 * np.exp(-0.4 * x)), rng.exponential(1 / hazards(x, arm))])
    table = pd.DataFrame({"x": x, "t": arm, "y": times.min(0), "ended": times.argmin(0)})
    causes = _evaluated(table, event="ended", cause=1, horizon=15)["causes"]
    found = []
    for at, cause in enumerate(causes.values()):
        truths = []
        for each in (hazards(GRID, 0), hazards(GRID, 1)):
            ended = 1 - np.exp(-15 * each.sum(0))
            truths.append((each[at] / each.sum(0) * np.stack([ended, 15 - ended / each.sum(0)])).mean(1))
        incidence, lost = truths[1] - truths[0]
        found += [(cause["incidence"][-1]["effects"]["1"], incidence), (cause["time_lost"]["effects"]["1"], lost)]
        found.append((cause["incidence"][-1]["arms"]["1"], truths[1][0]))
    return found


def amount(rng: np.random.Generator) -> Found:
    """Hours follow the offer and a hidden trait, and each hour adds 0.05."""
    x, hidden = rng.normal(size=(2, ROWS))
    offer = 1 * (rng.random(ROWS) < expit(0.7 * x))
    hours = np.maximum(0, 15 * offer + 8 * hidden + 4 * x + rng.normal(0, 5, ROWS))
    table = pd.DataFrame({"x": x, "t": offer, "hours": hours, "y": x + hidden + 0.05 * hours + rng.normal(size=ROWS)})
    return [(_evaluated(table, received="hours")["complier_effect"]["1"], 0.05)]


def censored_dose(rng: np.random.Generator) -> Found:
    def times(x: np.ndarray, dose: Any, noise: np.ndarray) -> np.ndarray:
        return 20 * np.exp(0.3 * x + 0.1 * (dose - 5) + 0.5 * noise)

    x, noise = rng.normal(size=(2, ROWS))
    dose = 5 + 0.7 * x + rng.normal(0, 2, ROWS)
    time, left = times(x, dose, noise), rng.uniform(5, 100, ROWS)
    table = pd.DataFrame({"x": x, "t": dose, "y": np.minimum(time, left), "ended": time <= left})
    means = _evaluated(table, dose=True, event="ended", horizon=35, doses=[3, 5, 7])["average_outcome"]
    return [(mean, np.minimum(times(GRID, int(at), GRID[::-1]), 35).mean()) for at, mean in means.items()]


def recorded_dose(rng: np.random.Generator) -> Found:
    """The dose follows a trait that only its recorded density shows."""
    x, hidden, noise = rng.normal(size=(3, ROWS))
    dose = 5 + 0.5 * x + 0.7 * hidden + 2 * noise
    y = x + hidden + 0.2 * dose + rng.normal(size=ROWS)
    table = pd.DataFrame({"x": x, "t": dose, "density": np.exp(-(noise**2) / 2), "y": y})
    metrics = _evaluated(table, dose=True, propensity="density", doses=[3, 5, 7])
    return [(mean, 0.2 * int(at)) for at, mean in metrics["average_outcome"].items()] + [
        (metrics["average_effect"]["7"], 0.8)
    ]


def ordered(rng: np.random.Generator) -> Found:
    x = rng.normal(size=ROWS)
    arm = 1 * (rng.random(ROWS) < expit(0.7 * x))
    cuts = np.array([-1, 0.3, 1.5])
    y = pd.cut(
        x + 0.5 * arm + rng.normal(size=ROWS), [-np.inf, *cuts, np.inf], labels=["poor", "fair", "good", "great"]
    )
    metrics = _evaluated(pd.DataFrame({"x": x, "t": arm, "y": y}), utility='y >= "good"')
    before, after = (ndtr((shift - cuts) / 2**0.5) for shift in (0, 0.5))
    return [(metrics["average_effect"]["1"], (after - before).sum()), (metrics["treat_all"]["1"], after[1])]


SIMULATIONS: dict[str, Callable[[np.random.Generator], Found]] = {
    "a roll-out to 150 of 300 units": lambda rng: roll_out(rng, 300, 150),
    "a roll-out to 3 of 50 units": lambda rng: roll_out(rng, 50, 3),
    "competing causes": competing,
    "take-up as an amount": amount,
    "a dose with a censored time": censored_dose,
    "a dose with a recorded density": recorded_dose,
    "ordered labels": ordered,
}


def measure(name: str, seed: int) -> tuple[str, list[bool]]:
    found = SIMULATIONS[name](np.random.default_rng([seed, list(SIMULATIONS).index(name)]))
    return name, [bool(interval["low"] <= truth <= interval["high"]) for interval, truth in found]


def table(results: list[tuple[str, list[bool]]]) -> str:
    rows = []
    for name in SIMULATIONS:
        studies = [held for own, held in results if own == name]
        held = np.concatenate(studies)
        rows.append({"study": name, "studies": len(studies), "intervals": len(held), "that held": f"{held.mean():.1%}"})
    return grid(rows)
