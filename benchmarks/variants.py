"""Our model: the default, the paper's, and the default less some part."""

import numpy as np
import pandas as pd

from ccn_tasks.data.study.roles import Roles
from ccn_tasks.designs.from_table import make_sample
from ccn_tasks.fitting.fit import Stacks, fit
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.settings import Settings

OURS = "fccn"
SETTINGS = {"paper": Settings(architecture="paper"), "ccn": Settings(method="CCN"), "no Wass-loss": Settings(alpha=0.0)}
# The learners that each variant lacks, in every stack.
WITHOUT = {
    "no trees": ("boosting", "forest"),
    "no MARS": ("mars",),
    "no additive model": ("additive",),
    "no kernel": ("kernel",),
    "no networks": ("bayesian network", "deep network"),
    "no linear or single-index model": ("ridge", "logistic", "weak logistic", "single index"),
}


def fitted(variant: str, x: pd.DataFrame, arm: np.ndarray, y: np.ndarray, allow: bool = False) -> Fitted:
    """With `allow`, no covariate is refused as a leak."""
    lacking = WITHOUT.get(variant, ())
    stacks = {
        stack: {name: learner for name, learner in learners.items() if name not in lacking}
        for stack, learners in vars(Stacks()).items()
    }
    roles = Roles("given arm", "seen outcome", allow=list(x) if allow else [])
    sample = make_sample(x.assign(**{roles.treatment: arm, roles.outcome: y}), roles)
    return fit(sample, SETTINGS.get(variant, Settings()), stacks=Stacks(**stacks))
