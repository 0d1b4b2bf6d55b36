"""Weights for outcomes that go missing, so that the rows which have one speak for everyone who was assigned.

They are right if, within an arm, the covariates explain who goes missing. No outcome's value has a part in them.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ccn_tasks.data.study import splits
from ccn_tasks.designs.nuisances import Nuisances

LEAST_MISSING = 8  # with fewer, an arm's rows are all weighted alike
RAREST = 0.05  # of the arm's share of known outcomes: a row's weight stops growing below this chance
UNHEARD = 0.1  # of the same share


class Dropout(NamedTuple):
    weight: np.ndarray  # for the rows whose outcome is known. Each arm keeps the total that all its rows had
    unheard: list[float]  # each arm's share of people whom no weight can stand for: none like them is known


def weigh_dropout(
    covariates: pd.DataFrame, arm: np.ndarray, known: np.ndarray, weight: np.ndarray, keys: np.ndarray | None
) -> Dropout:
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
    nuisances = Nuisances(covariates, known.astype(int), weight, keys)
    order = nuisances.order
    chance = pd.Series(nuisances.propensities[1, order])
    # Rows that look the same fell in folds by the order that they came in, so they share their chances.
    alike = splits.content_hashes(covariates.iloc[order], nuisances.rows.arm)
    return chance.groupby(alike).transform("mean").to_numpy()[np.argsort(order)]
