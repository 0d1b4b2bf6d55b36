"""The people whom no weight can stand for: in their arm, next to nobody like them has an outcome."""

import numpy as np
import pandas as pd

from ccn_tasks.data.dropout import LEAST_MISSING, _chance_known

UNHEARD = 0.1  # of the arm's share of known outcomes


def unheard_shares(
    covariates: pd.DataFrame, arm: np.ndarray, known: np.ndarray, weight: np.ndarray, keys: np.ndarray | None
) -> list[float]:
    """Their share of each arm's weight."""
    shares = []
    for own in (arm == each for each in np.unique(arm)):
        unheard = np.zeros(own.sum(), bool)
        if min(known[own].sum(), (~known[own]).sum()) >= LEAST_MISSING:
            chance = _chance_known(covariates[own], known[own], weight[own], None if keys is None else keys[own])
            unheard = ~known[own] & (chance < UNHEARD * known[own].mean())
        shares.append(float(np.sort(weight[own][unheard]).sum() / np.sort(weight[own]).sum()))
    return shares
