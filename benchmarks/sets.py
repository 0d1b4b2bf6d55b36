"""The paper's sets, as training rows and test rows that every method shares, and a simulation of any size."""

import io
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from ccn_tasks.data.files.reading import Reading
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.datasets import benchmarks, edu, ihdp
from ccn_tasks.designs.from_table import read_sample

STUDIES = {
    "star": ("star.csv", Roles("stark", "mathk", id="student", cluster="schoolidk", reference="regular")),
    "nsw": ("nsw.dta", Roles("treat", "re78")),
    "hillstrom": ("hillstrom.csv", Roles("treatment", "spend", ignore=["visit", "conversion"])),
    "nhefs": ("nhefs.csv", Roles("qsmk", "wt82_71", id="seqn")),
    "thornton": ("thornton.csv", Roles("any", "got", cluster="villnum")),
}


@dataclass(frozen=True)
class Trial:
    name: str
    train: Sample
    covariates: pd.DataFrame
    truth: pd.DataFrame


def study(name: str, data: Path) -> Sample:
    file, roles = STUDIES[name]
    return read_sample(data / "studies" / file, roles, Reading())


def trial(name: str, seed: int, data: Path | None) -> Trial:
    """Seeds from 1000 up were used in tuning, and are never reported."""
    if name == "ihdp":
        drawn = ihdp.simulate(pd.read_csv(ihdp.TABLE), seed)
    elif name == "ihdp-official":
        drawn = _official(data)[seed]
    else:
        drawn = edu.simulate(pd.read_csv(io.StringIO(edu.stand_in())), seed)
    truth = benchmarks.held_out(drawn)
    return Trial(name, benchmarks.training_sample(drawn), truth[benchmarks.covariates(drawn)], truth)


def simulated(rows: int, columns: int, seed: int = 0) -> tuple[pd.DataFrame, np.ndarray]:
    """A confounded study on at least eight covariates, with curves, steps and uneven noise, and its true effects."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((columns, rows))
    baseline = np.sin(1.5 * x[0]) + x[1] + 0.5 * x[2] * x[3] + (x[4] > 0.3) * np.abs(x[5])
    effect = 0.5 + np.tanh(x[0] + x[4]) + 0.5 * (x[6] > -0.2)
    treated = rng.random(rows) < expit(0.6 * x[1] - 0.4 * x[0])
    outcome = baseline + treated * effect + rng.standard_normal(rows) * (0.5 + expit(2 * x[7]))
    table = pd.DataFrame(x.T, columns=[f"x{at + 1}" for at in range(columns)])
    return table.assign(treatment=treated.astype(int), outcome=outcome), effect


@cache
def _official(data: Path) -> list[pd.DataFrame]:
    return list(ihdp.read_official(data / "ihdp" / "ihdp_npci_1-50.train.npz"))
