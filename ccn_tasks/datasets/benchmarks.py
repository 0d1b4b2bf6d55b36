"""Splitting one draw of a benchmark into the data that a model may see, and the truth kept for evaluation."""

import pandas as pd

from ccn_tasks.data.study.roles import Roles
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.from_table import make_sample

BENCHMARKS = ("ihdp", "edu")
# The paper's utilities, each as a pair of expressions: (under control, under treatment).
UTILITIES = {
    "ihdp": {
        "linear": ("y", "y - 4"),
        "threshold": ("y > mu0", "y > mu0 + 4"),
        "average": ("y > average0", "y > average1"),
    },
    "edu": {"personal": ("y > v", "y > v + 1 - m")},
}


def covariates(drawn: pd.DataFrame) -> list[str]:
    """Return the names of a benchmark draw's covariate columns: x1, x2 and so on."""
    return list(drawn.columns[drawn.columns.str.fullmatch(r"x\d+")])


def training_sample(drawn: pd.DataFrame) -> Sample:
    """Return a draw's training rows as a `Sample`, with only their covariates, arm and observed outcome."""
    rows = ~drawn["test"] & ~drawn.get("band", pd.Series(False, drawn.index))
    seen = drawn.loc[rows, [*covariates(drawn), "treatment", "outcome"]]
    return make_sample(seen, Roles("treatment", "outcome", allow=covariates(drawn)))


def held_out(drawn: pd.DataFrame, flag: str = "test") -> pd.DataFrame:
    """Return the rows where column `flag` is true, adding each arm's true mean outcome as `average0` and `average1`."""
    return drawn[drawn[flag]].assign(average0=drawn["mu0"].mean(), average1=drawn["mu1"].mean())
