"""One method on one case of real covariates."""

import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import blend, contests, real_tables, rivals, shapes, stream, trials
from benchmarks.real_tables import Case
from benchmarks.rivals import LEVELS, Answer, Predict
from benchmarks.variants import fitted
from ccn_tasks import FCCN, InputError
from ccn_tasks.decision.engines.certainty import gain_margin
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.goal import Goal
from ccn_tasks.model.threads import one_thread
from ccn_tasks.outcome.predictor import Predictor

FAMILIES = ("stream", "shapes", "trials", "large", "acic2017", "acic2016", "cps", "psid")
RIVALS = {
    "blend": blend.blend,
    "causal forest": blend.causal_forest,
    "lightgbm": rivals.boosting,
    "r-learner": rivals.r_learner,
    "bcf": rivals.bcf,
}


def load(family: str, case: Any, data: Path) -> Case:
    if family == "stream":
        return stream.study(case)
    if family == "shapes":
        return shapes.study(case)
    if family == "trials":
        return trials.trial(case, data)
    if family == "large":
        return real_tables.with_an_effect(case, data)
    if family == "acic2017":
        return contests.acic_2017(case, data)
    return contests.acic_2016(case) if family == "acic2016" else contests.real_cause(family, case, data)


def measure(family: str, name: Any, method: str, data: Path) -> dict[str, Any]:
    """`cpu` is the time to fit and to answer for the test rows, in all threads. No method starts a process."""
    case = load(family, name, data)
    started = time.process_time()
    try:
        with one_thread(), warnings.catch_warnings(action="ignore"):
            answer = RIVALS.get(method, partial(_ours, method))(*case.train)(case.x[case.test])
    except InputError as error:
        return {"refused": error.public}
    figures = {"rows": int((~case.test).sum()), "cpu": time.process_time() - started}
    if isinstance(case, shapes.ShapedCase):
        return figures | shapes.errors(case, answer.quantiles)
    if family == "trials":
        return figures | trials.explained(case, answer.effect)

    unit = case.potential[0].std() if family == "stream" else 1.0
    miss = (answer.effect - case.effect[case.test]) / unit
    figures |= {"pehe": np.sqrt(np.mean(miss**2)), "ate_error": abs(miss.mean())}
    if answer.margin:
        figures["effect_covered"] = np.mean(np.abs(miss) * unit <= answer.margin())
    if answer.chances is not None:  # the CRPS of a binary outcome is the Brier score
        return figures | {"crps": np.mean((answer.chances - case.potential[:, case.test]) ** 2) / unit}
    if answer.quantiles is None or case.potential is None:
        return figures
    under = case.potential[:, None, case.test] - answer.quantiles
    inside = (under[:, 1] >= 0) & (under[:, -2] <= 0)
    return figures | {"crps": 2 * np.mean(under * (LEVELS[:, None] - (under < 0))) / unit, "in_85": inside.mean()}


def evaluated(name: int | str, data: Path) -> dict[str, float]:
    """The average effect as `evaluate` gives it, beside the truth, on a setting of ACIC 2017 or a confounded table."""
    if isinstance(name, int):
        case = contests.acic_2017(name, data)
    else:
        case = stream.strongly_confounded(real_tables.with_an_effect(name, data), stream.REPORTED[0])
    metrics = FCCN().evaluate(case.x, case.arm, case.y, allow=list(case.x)).metrics
    plain = case.y[case.arm == 1].mean() - case.y[case.arm == 0].mean()
    return metrics["average_effect"]["1"] | {"truth": case.effect.mean(), "unadjusted": plain}


def _ours(variant: str, x: pd.DataFrame, arm: np.ndarray, y: np.ndarray) -> Predict:
    model = fitted(variant, x, arm, y)

    def predict(new: pd.DataFrame) -> Answer:
        outcomes = model.predict(new).values()
        means = np.stack([outcome.mean() for outcome in outcomes])
        answer = Answer(means[1] - means[0], margin=partial(_margin, model.ensemble, new))
        if rivals.is_binary(y):
            return answer._replace(chances=means)
        return answer._replace(quantiles=np.stack([outcome.quantile(LEVELS[:, None]) for outcome in outcomes]))

    return predict


def _margin(ensemble: Predictor, new: pd.DataFrame) -> np.ndarray:
    treated = np.ones(len(new), int)
    outcomes = list(ensemble.predict(new).values())
    return gain_margin(Goal.of(ensemble.arms), outcomes, Columns(new), ensemble.members, treated, 1 - treated)
