"""The paper's sets, each as training rows and test rows that every method shares."""

import io
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pandas as pd

from ccn_tasks.data.files.reading import Reading
from ccn_tasks.data.study.sample import Roles, Sample, read_sample
from ccn_tasks.datasets import benchmarks, edu, ihdp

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


@cache
def _official(data: Path) -> list[pd.DataFrame]:
    return list(ihdp.read_official(data / "ihdp" / "ihdp_npci_1-50.train.npz"))
