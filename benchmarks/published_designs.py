"""Real roll-outs and competing risks, beside the estimates that were published for them."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.markdown import grid
from ccn_tasks import FCCN

# Estimates and standard errors, by years since the start. They compare with the counties that never start.
MPDTA = {-3: (0.0305, 0.015), -2: (-0.0006, 0.013), -1: (-0.0245, 0.014), 0: (-0.0199, 0.012)}
MPDTA |= {1: (-0.0510, 0.017), 2: (-0.1373, 0.037), 3: (-0.1008, 0.036)}
NSW = (-871, 396)
NSW_COVARIATES = ["age", "educ", "black", "married", "nodegree", "hisp", "re74"]
MGUS = {"F": (1.323, 0.174), "M": (1.065, 0.142)}

Comparisons = dict[str, tuple[dict[str, float], tuple[float, float]]]


def minimum_wage(counties: pd.DataFrame) -> Comparisons:
    """The event study of Callaway and Sant'Anna (2021), with no covariates."""
    has_started = (counties["first.treat"] > 0) & (counties["year"] >= counties["first.treat"])
    panel = counties[["countyreal", "year", "lemp"]].assign(started=1 * has_started)
    found = FCCN().evaluate(panel, "started", "lemp", cluster="countyreal", time="year").summary()
    return {f"year {year}": (found.loc[f"event_study.{year}"], theirs) for year, theirs in MPDTA.items()}


def job_training(people: pd.DataFrame) -> Comparisons:
    """The placebo test of Sant'Anna and Zhao (2020): the experiment's controls against a survey's."""
    people = people.query("treated == 0 or sample == 2").reset_index(names="person")
    kept = people[["person", *NSW_COVARIATES]]
    before = kept.assign(year=1975, started=0, earnings=people["re75"])
    after = kept.assign(year=1978, started=people["experimental"].astype(int), earnings=people["re78"])
    panel = pd.concat([before, after], ignore_index=True)
    found = FCCN().evaluate(panel, "started", "earnings", cluster="person", time="year").metrics
    return {"effect on the treated": (found["effect_on_treated"]["1"], NSW)}


def malignancy(patients: pd.DataFrame) -> Comparisons:
    """The years with a malignancy in the first 20, by sex.

    Aalen and Johansen's estimate has no covariates. We need one, so ours is noise.
    """
    noise = np.random.default_rng(0).normal(size=len(patients))
    table = patients[["sex", "event"]].assign(years=patients["etime"] / 12, noise=noise)
    found = FCCN().evaluate(table, "sex", "years", event="event", cause=1, horizon=20).metrics
    return {
        f"years lost, {sex}": (found["causes"]["1"]["time_lost"]["arms"][sex], theirs) for sex, theirs in MGUS.items()
    }


STUDIES = {"mpdta": minimum_wage, "drdid_nsw": job_training, "mgus2": malignancy}


def measure(data: Path) -> str:
    rows: list[dict[str, Any]] = []
    for name, compare in STUDIES.items():
        for what, (ours, (estimate, error)) in compare(pd.read_parquet(data / "designs" / f"{name}.parquet")).items():
            rows.append(
                {"table": name, "estimate": what, "ours": f"{ours['estimate']:.4g}", "published": estimate}
                | {"standard errors apart": f"{abs(ours['estimate'] - estimate) / error:.2f}"}
                | {"our se over theirs": f"{ours['se'] / error:.2f}"}
            )
    return grid(rows)
