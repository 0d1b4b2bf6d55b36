"""Cross-fitted nuisance models that a design needs before the main fit: the propensities and an outcome's mean."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.features.target_encoding import learn_encodings
from ccn_tasks.model.features.training_rows import encode_rows
from ccn_tasks.model.learners.additive import Additive
from ccn_tasks.model.learners.boosting import Boosting
from ccn_tasks.model.learners.constant import Constant
from ccn_tasks.model.learners.ridge import Ridge
from ccn_tasks.model.stacks.propensity import Propensity
from ccn_tasks.model.stacks.stacking import CONSTANT, Learners, Stack

FOLDS = 4
QUICK_LEARNERS: Learners = {
    "boosting": Boosting(leaves=8, rate=0.12),
    CONSTANT: Constant(),
    "ridge": Ridge(),
    "additive": Additive(),
}


class Nuisances:
    """Quick cross-fitted propensity and outcome models, fitted on first use. Rows that share a key share a fold.

    `rows` are the encoded rows, shuffled. `order` has the position of each among the rows that were given.
    """

    def __init__(self, covariates: pd.DataFrame, arm: np.ndarray, weight: np.ndarray, keys: np.ndarray | None) -> None:
        self._columns = covariates, arm, weight, weight, keys

    @property
    def order(self) -> np.ndarray:
        return self._encoded[0]

    @property
    def rows(self) -> Rows:
        return self._encoded[1]

    @cached_property
    def propensities(self) -> np.ndarray:
        """Return the cross-fitted propensities as (arms, rows), in the rows' original order."""
        with threadpool_limits(1):
            return Propensity.fit(self.rows).held_out[:, np.argsort(self.order)]

    def prognosis(self, y: np.ndarray) -> np.ndarray:
        """Return each row's cross-fitted prediction of `y`, averaged over the arms, in the rows' original order."""
        scale = y.std() or 1.0
        rows = replace(self.rows, y=(y[self.order] - y.mean()) / scale)
        with threadpool_limits(1):
            means = Stack.fit(QUICK_LEARNERS, rows).held_out
        return y.mean() + scale * (rows.shares @ means)[np.argsort(self.order)]

    @cached_property
    def _encoded(self) -> tuple[np.ndarray, Rows]:
        with threadpool_limits(1):
            order, encoder, cells, rows = encode_rows(*self._columns, folds=FOLDS, seed=0)
            return order, rows.extended(learn_encodings(rows, None, cells, len(encoder.numbers))[1])
