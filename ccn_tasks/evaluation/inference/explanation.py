"""Why the policy decides as it does: the permutation importance of each covariate."""

import numpy as np
import pandas as pd

from ccn_tasks.arrays import NUMPY
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.decision.allocation import top_two
from ccn_tasks.decision.engines.batch import blocks
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.goal import Goal
from ccn_tasks.outcome.predictor import Cells, Predictor

SHUFFLED_ROWS = 200


def drivers(model: Predictor, test: Sample, goal: Goal) -> pd.DataFrame:
    """Return each covariate's permutation importance: the `shift` in gains, and the share of decisions `changed`."""
    rng = np.random.default_rng(0)
    few = test[rng.permutation(len(test))[: SHUFFLED_ROWS if model.ensemble.members.folds > 1 else 20]]
    cells = model.encoder.cells(few.covariates)
    columns = Columns(few.personal, levels=few.levels)

    def decide(cells: Cells) -> tuple[np.ndarray, np.ndarray]:
        parts = [(*goal.prospects(outcomes, part), each) for outcomes, part, each in blocks(model, cells, columns)]
        utilities, costs, eligible, supported = (np.concatenate(each, -1) for each in zip(*parts, strict=True))
        is_open = goal.arms.choosable(NUMPY, supported, eligible)
        return np.nan_to_num(utilities, posinf=0, neginf=0), top_two(utilities, is_open, costs)[0]

    before, chosen = decide(cells)
    importance = {}
    for name in model.encoder.names:
        after, rechosen = decide(cells | {name: rng.permutation(cells[name])})
        importance[name] = {"shift": np.ptp(after - before, axis=0).mean(), "changed": np.mean(rechosen != chosen)}
    return pd.DataFrame(importance).T
