"""Weights for outcomes that go missing, so that the rows which have one speak for everyone who was assigned.

They are right if, within an arm, the covariates explain who goes missing. No outcome's value has a part in them.
"""

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from ccn_tasks.data.training_rows import encode_rows
from ccn_tasks.regression.levels import learn_levels
from ccn_tasks.regression.propensity import fit_propensity

FOLDS = 4
LEAST_MISSING = 8  # with fewer, an arm's rows are all weighted alike
RAREST = 0.05  # of the arm's share of known outcomes: a row's weight stops growing below this chance


def dropout_weights(
    covariates: pd.DataFrame, arm: np.ndarray, known: np.ndarray, weight: np.ndarray, keys: np.ndarray | None
) -> np.ndarray:
    """New weights for the rows whose outcome is `known`. Each arm keeps the total that all its rows had."""
    found = weight.copy()
    for own in (arm == each for each in np.unique(arm)):
        if min(known[own].sum(), (~known[own]).sum()) >= LEAST_MISSING:
            chance = _chance_known(covariates[own], known[own], weight[own], None if keys is None else keys[own])
            found[own] /= np.maximum(chance, RAREST * known[own].mean())
        found[own] *= np.sort(weight[own]).sum() / np.sort(found[own & known]).sum()
    return found[known]


def _chance_known(
    covariates: pd.DataFrame, known: np.ndarray, weight: np.ndarray, keys: np.ndarray | None
) -> np.ndarray:
    with threadpool_limits(1):
        order, encoder, cells, rows = encode_rows(
            covariates, known.astype(int), weight, weight, keys, folds=FOLDS, seed=0
        )
        rows = rows.extended(learn_levels(rows, None, cells, len(encoder.numbers))[1])
        return fit_propensity(rows).predict(rows.x)[np.argsort(order), 1]
