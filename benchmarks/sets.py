"""The data sets, each as training rows and held-out rows that every method shares."""

import io
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import pandas as pd

from benchmarks import simulations
from ccn_tasks.data import benchmarks, edu, ihdp, splits
from ccn_tasks.data.reading import Reading
from ccn_tasks.data.sample import Roles, Sample, read_sample

DEVELOPMENT = 1000  # seeds from here up were used in tuning, and are never reported
STUDIES = {
    "star": ("star.csv", Roles("stark", "mathk", id="student", cluster="schoolidk", reference="regular")),
    "nsw": ("nsw.dta", Roles("treat", "re78")),
    "hillstrom": ("hillstrom.csv", Roles("treatment", "spend", ignore=["visit", "conversion"])),
    "nhefs": ("nhefs.csv", Roles("qsmk", "wt82_71", id="seqn")),
    "thornton": ("thornton.csv", Roles("any", "got", cluster="villnum")),
}


@dataclass(frozen=True)
class Trial:
    """`truth` is None for a real study, and `test` is None where the truth is known."""

    name: str
    train: Sample
    covariates: pd.DataFrame
    truth: pd.DataFrame | None = None
    test: Sample | None = None


def study(name: str, data: Path) -> Sample:
    file, roles = STUDIES[name]
    return read_sample(data / "studies" / file, roles, Reading())


def trial(name: str, seed: int, data: Path | None) -> Trial:
    if name in STUDIES:
        whole = study(name, data)
        held = splits.held_out(whole.key, seed)
        return Trial(name, whole[~held], whole[held].covariates, test=whole[held])
    drawn = _draw(name, seed, data)
    truth = benchmarks.held_out(drawn)
    return Trial(name, benchmarks.training_sample(drawn), truth[benchmarks.covariates(drawn)], truth)


def _draw(name: str, seed: int, data: Path | None) -> pd.DataFrame:
    if name == "ihdp":
        return ihdp.simulate(pd.read_csv(ihdp.TABLE), seed)
    if name == "ihdp-official":
        return list(ihdp.read_official(data / "ihdp"))[seed]
    if name == "edu":
        return edu.simulate(_stand_in(), seed)
    if name == "acic":  # sets 1 to 5 are for development, and 6 to 10 for the report
        return _acic(seed - DEVELOPMENT + 1 if seed >= DEVELOPMENT else seed + 6)
    return simulations.simulate(name, seed)


@cache
def _stand_in() -> pd.DataFrame:
    return pd.read_csv(io.StringIO(edu.stand_in()))


def _acic(number: int) -> pd.DataFrame:
    """ACIC 2016 (Dorie, Hill, Shalit, Scott and Cervone), from the files in causallib's wheel."""
    folder = Path(str(distribution("causallib").locate_file("causallib/datasets/data/acic_challenge_2016")))
    x, facts = pd.read_csv(folder / "x.csv"), pd.read_csv(folder / f"zymu_{number}.csv")
    return x.rename(columns=lambda name: name.replace("_", "")).assign(
        treatment=facts["z"],
        outcome=facts["y1"].where(facts["z"] == 1, facts["y0"]),
        counterfactual=facts["y0"].where(facts["z"] == 1, facts["y1"]),
        mu0=facts["mu0"],
        mu1=facts["mu1"],
        test=x.index % 5 == 0,
    )
