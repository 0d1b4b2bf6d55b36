"""Exploring as release 0.1.0 did, which hashed ids in another way. Its stores kept no copy of their decisions."""

import numpy as np
import pandas as pd

from ccn_tasks.bundle.scorer import Bundle
from ccn_tasks.data.cells.names import Header
from ccn_tasks.data.study import splits
from ccn_tasks.decision.request import Request
from ccn_tasks.decision.scores import Scoring
from ccn_tasks.outcome.predictor import Cells


class FirstDraws(Bundle):
    """The same bundle, with those draws."""

    def __init__(self, bundle: Bundle) -> None:
        vars(self).update(vars(bundle))

    def scoring(self, request: Request, rows: int) -> Scoring:
        return _Scoring(**vars(super().scoring(request, rows)))


class _Scoring(Scoring):
    def exploration_draws(self, table: pd.DataFrame, cells: Cells) -> np.ndarray | None:
        if not self.request.explore or not (id_column := self.id_column(Header(table.columns))):
            return super().exploration_draws(table, cells)
        keys = splits.label_keys(table[id_column], lambda: splits.position_keys(table.index, cells))
        return splits.uniform(keys, 2 * splits.PERMANENT + self.request.seed) / self.request.explore
