"""The last step of scoring: the columns of the scores, which docs/scoring.md explains.

A column's type never depends on the policy, so that one table can hold the scores of many.
"""

from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.decision.batches import Batch
from ccn_tasks.decision.choice import Choice
from ccn_tasks.decision.goal import Goal
from ccn_tasks.decision.prediction import Prediction
from ccn_tasks.decision.request import Request
from ccn_tasks.errors import InputError, quote
from ccn_tasks.outcome.predictor import Predictor


def score_table(
    model: Predictor, goal: Goal, request: Request, batch: Batch, prediction: Prediction, choice: Choice
) -> pd.DataFrame:
    """Return one batch's table of scores: each row's decision, gain, utilities, means and any optional columns."""
    arms = goal.arms
    expected = prediction.expected
    decision = choice.decision
    names = arms.as_column
    rows = np.arange(len(decision))
    scores: dict[str, Any] = {"decision": names.take(decision), "gain": choice.gain}
    by_arm = {"utility": prediction.computed, "mean": expected.means[0]}
    if len(expected.means) > 1:
        by_arm |= {f"mean_{name}": means for name, means in zip(model.outcomes, expected.means, strict=True)}
    by_arm |= zip(request.levels, model.support.unless_beyond(expected.quantiles), strict=True)
    for kind, table in by_arm.items():
        scores |= {f"{kind}_{name}": row for name, row in zip(arms.names, table, strict=True)}
    scores |= prediction.interval
    scores["supported"] = prediction.supported & batch.unflagged
    if (explore := request.explore) is not None:
        scores["recommended"] = names.take(choice.recommended)
        scores["probability"] = explore / expected.open.sum(0) + (1 - explore) * (decision == choice.recommended)
    if arms.reference is not None:
        scores["uplift"] = expected.utilities[decision, rows] - expected.utilities[arms.reference]
    if arms.reference is not None or goal.costs:
        scores["cost"] = expected.costs[decision, rows].astype(np.float64, copy=False)
    scores |= {f"eligible_{arms.names[at]}": prediction.eligible[at] for at in sorted(goal.eligible)}
    scores |= prediction.reasons
    if choice.priority is not None:
        scores["priority"] = choice.priority
    if batch.ids is not None:
        if (name := request.id or model.id or str(batch.ids.name)) in scores:
            raise InputError(f"The id column must not share a score column's name, but it is {quote(name)}. Rename it.")
        scores = {name: batch.ids.array} | scores
    return pd.DataFrame(scores, index=batch.index, copy=False)
