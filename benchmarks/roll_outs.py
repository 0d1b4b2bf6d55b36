"""Roll-outs simulated on the stream's real tables: how well is a waiting unit's effect of starting predicted?

A table's rows are the units. Each has its own level, and a trend that follows its covariates. Units with steep trends
start sooner, and the effect grows after the start. The peers are the average effect on the cohorts that started, and
an R-learner on the table of changes.
"""

import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from benchmarks import rivals, stream
from benchmarks.markdown import grid
from ccn_tasks import FCCN

REPORTED = [seed for seed in range(7000, 7040) if seed % 4 != 3]  # the others have binary outcomes
PERIODS = 6
COHORTS = (2, 3, 4)
MOST_UNITS = 1200


class RollOut(NamedTuple):
    panel: pd.DataFrame
    waiting: pd.DataFrame  # the covariates of other units
    effect: np.ndarray  # theirs, over the periods after the start as the treated rows have them
    on_treated: float


def growth(after: np.ndarray) -> np.ndarray:
    return (after >= 0) * (0.6 + 0.3 * after)


def study(seed: int) -> RollOut:
    case = stream.study(seed)
    rng = np.random.default_rng(seed)
    units = np.flatnonzero(~case.test)[:MOST_UNITS]
    effect = case.effect / case.potential[0].std()
    trend = stream.standard(stream.predicted(case.x, case.potential[0], len(case.x) // 3))[units].clip(-3, 3)
    start = np.where(rng.random(len(units)) < expit(0.7 * trend), rng.choice(COHORTS, len(units)), PERIODS)
    unit, period = np.divmod(np.arange(len(units) * PERIODS), PERIODS)
    after = period - start[unit]
    caused = growth(after) * effect[units][unit]
    level = stream.standard(case.potential[0][units])[unit] + rng.normal(0, 0.3, PERIODS)[period]
    y = level + 0.1 * period * trend[unit] + caused + rng.normal(0, 0.5, len(unit))
    panel = case.x.iloc[units[unit]].assign(unit=unit, period=period, started=1 * (after >= 0), y=y)
    mixed = growth(after[after >= 0]).mean()
    return RollOut(
        panel.reset_index(drop=True), case.x[case.test], mixed * effect[case.test], caused[after >= 0].mean()
    )


def stacked_changes(panel: pd.DataFrame) -> pd.DataFrame:
    """For the R-learner: each unit's mean change in the periods after each start, less that of the waiting units."""
    wide = panel.pivot(index="unit", columns="period", values="y")
    start = PERIODS - panel.groupby("unit")["started"].sum()
    parts = []
    for cohort in COHORTS:
        rows = (start == cohort) | (start == PERIODS)
        change = wide.loc[rows, cohort:].mean(axis=1) - wide.loc[rows, cohort - 1]
        parts.append(
            pd.DataFrame({"arm": 1 * (start[rows] == cohort), "change": change - change[start == PERIODS].mean()})
        )
    return pd.concat(parts).groupby(level=0).mean()  # a row for each unit, so that no fold sees another's units


def measure(seed: int) -> dict[str, Any]:
    """Each method's root mean square error in the waiting units' effects."""
    panel, waiting, effect, _ = study(seed)
    with warnings.catch_warnings(action="ignore"):
        model = FCCN().fit(panel, "started", "y", cluster="unit", time="period", allow=list(waiting))
        changes = stacked_changes(panel)
        x = panel.groupby("unit")[list(waiting)].nth(0).reset_index(drop=True)
        answer = rivals.r_learner(x, changes["arm"].to_numpy(int), changes["change"].to_numpy())(waiting)
    found = {
        "ours": model.effect(waiting),
        "cohorts' average": model.model_.study["roll_out"]["effects"]["effect_on_treated"]["1"]["estimate"],
        "r-learner": answer.effect,
    }
    return {"kind": stream.kind_of(seed)} | {
        name: np.sqrt(np.mean((each - effect) ** 2)) for name, each in found.items()
    }


def table(results: list[dict[str, Any]]) -> str:
    """Geometric means of our error over each peer's, and over that of whichever was better in the study."""
    errors = pd.DataFrame(results).set_index("kind") + 0.01
    errors["the better"] = errors.drop(columns="ours").min(axis=1)
    logs = np.log(errors.drop(columns="ours").rdiv(errors["ours"], axis=0)).add_prefix("over ")
    groups = {"**all**": logs} | dict(list(logs.groupby(level=0)))
    return grid([{"effect": name, "studies": len(own), **np.exp(own.mean()).round(2)} for name, own in groups.items()])
