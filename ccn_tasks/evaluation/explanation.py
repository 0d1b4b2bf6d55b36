"""Why the policy decides as it does: the covariates that drive it."""

import numpy as np
import pandas as pd

from ccn_tasks.data.sample import Sample
from ccn_tasks.decision.goal import Columns, Goal
from ccn_tasks.decision.scores import PlainEngine
from ccn_tasks.outcome.predictor import Predictor

SHUFFLED_ROWS = 200


def drivers(model: Predictor, test: Sample, goal: Goal) -> pd.DataFrame:
    """What shuffling each covariate does: how far it moves the gains between arms, and how many choices it changes."""
    rng = np.random.default_rng(0)
    few = test[rng.permutation(len(test))[: SHUFFLED_ROWS if model.ensemble.members.folds > 1 else 20]]
    cells, columns, engine = model.encoder.cells(few.covariates), Columns(few.personal), PlainEngine(model, goal)
    before, found = engine(cells, columns).utilities, {}
    for name, column in cells.items():
        after = engine(cells | {name: rng.permutation(column)}, columns).utilities
        found[name] = {
            "shift": np.ptp(after - before, axis=0).mean(),
            "changed": np.mean(after.argmax(0) != before.argmax(0)),
        }
    return pd.DataFrame(found).T
