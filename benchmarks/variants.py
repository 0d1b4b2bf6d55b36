"""Our model: the default, the paper's, and CCN."""

import numpy as np
import pandas as pd

from ccn_tasks.data.study.roles import Roles
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.from_table import make_sample
from ccn_tasks.fitting.fit import fit
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.settings import Settings

OURS = "fccn"
SETTINGS = {OURS: Settings(), "paper": Settings(architecture="paper"), "ccn": Settings(method="CCN")}


def as_sample(x: pd.DataFrame, treatment: np.ndarray, y: np.ndarray, allow: bool = False, dose: bool = False) -> Sample:
    """With `allow`, no covariate is refused as a leak."""
    roles = Roles("given arm", "seen outcome", allow=list(x) if allow else [], dose=dose)
    return make_sample(x.assign(**{roles.treatment: treatment, roles.outcome: y}), roles)


def fitted(variant: str, x: pd.DataFrame, arm: np.ndarray, y: np.ndarray, allow: bool = False) -> Fitted:
    return fit(as_sample(x, arm, y, allow), SETTINGS[variant])
