"""Separating a benchmark's repetition into what a model may see and what only the evaluation may."""

import pandas as pd

from ccn_tasks.data.study.roles import Roles
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.from_table import make_sample

BENCHMARKS = ("ihdp", "edu")
# The paper's utilities, each as that of control and that of treatment.
UTILITIES = {
    "ihdp": {
        "linear": ("y", "y - 4"),
        "threshold": ("y > mu0", "y > mu0 + 4"),
        "average": ("y > average0", "y > average1"),
    },
    "edu": {"personal": ("y > v", "y > v + 1 - m")},
}


def covariates(drawn: pd.DataFrame) -> list[str]:
    """The names of a draw's covariates: x1, x2 and so on."""
    return list(drawn.columns[drawn.columns.str.fullmatch(r"x\d+")])


def training_sample(drawn: pd.DataFrame) -> Sample:
    """The training rows, with only their covariates, arm and factual outcome."""
    rows = ~drawn["test"] & ~drawn.get("band", pd.Series(False, drawn.index))
    seen = drawn.loc[rows, [*covariates(drawn), "treatment", "outcome"]]
    return make_sample(seen, Roles("treatment", "outcome", allow=covariates(drawn)))


def held_out(drawn: pd.DataFrame, flag: str = "test") -> pd.DataFrame:
    """The flagged rows with their truth, and each arm's true average outcome, which one utility refers to."""
    return drawn[drawn[flag]].assign(average0=drawn["mu0"].mean(), average1=drawn["mu1"].mean())
