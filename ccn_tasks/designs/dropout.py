"""Inverse probability weights for missing outcomes, so that the rows with an outcome represent all assigned rows.

The weights are right if, within an arm, the covariates explain who goes missing. They never use an outcome's value.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ccn_tasks.data.study import splits
from ccn_tasks.designs.nuisances import Nuisances

LEAST_MISSING = 8  # an arm with fewer missing, or fewer known, outcomes has all its rows reweighted alike
RAREST = 0.05  # floor on a row's probability of having an outcome, as a multiple of its arm's response rate
UNHEARD = 0.1  # below this multiple of its arm's response rate, a missing row has no similar row with an outcome


class Dropout(NamedTuple):
    weight: np.ndarray  # for the rows whose outcome is known. Each arm keeps the total that all its rows had
    unheard: list[float]  # each arm's share of people who lack an outcome and resemble nobody who has one


def weigh_dropout(
    covariates: pd.DataFrame, arm: np.ndarray, known: np.ndarray, weight: np.ndarray, keys: np.ndarray | None
) -> Dropout:
    """Return inverse probability weights for the rows whose outcome is `known`, fitted separately in each arm."""
    raised = weight.copy()
    unheard = []
    for own in (arm == each for each in np.unique(arm)):
        relative = np.ones(own.sum())
        total = np.sort(weight[own]).sum()  # sorted, so that no sum depends on the order
        if min(known[own].sum(), (~known[own]).sum()) >= LEAST_MISSING:
            chance = _chance_known(covariates[own], known[own], weight[own], None if keys is None else keys[own])
            relative = chance / known[own].mean()
        raised[own] /= np.maximum(relative, RAREST)
        raised[own] *= total / np.sort(raised[own & known]).sum()
        unheard.append(float(np.sort(weight[own][~known[own] & (relative < UNHEARD)]).sum() / total))
    return Dropout(raised[known], unheard)


def _chance_known(
    covariates: pd.DataFrame, known: np.ndarray, weight: np.ndarray, keys: np.ndarray | None
) -> np.ndarray:
    """Return each row's cross-fitted probability of having an outcome, given its covariates."""
    nuisances = Nuisances(covariates, known.astype(int), weight, keys)
    order = nuisances.order
    chance = pd.Series(nuisances.propensities[1, order])
    # Identical rows were put in folds by their order, so average their probabilities to remove that dependence.
    alike = splits.content_hashes(covariates.iloc[order], nuisances.rows.arm)
    return chance.groupby(alike).transform("mean").to_numpy()[np.argsort(order)]
