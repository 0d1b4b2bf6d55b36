"""One method on one case of data that others made."""

import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import contests, real_tables
from benchmarks.real_tables import Case
from benchmarks.rivals import LEVELS, RIVALS, Answer, Predict
from benchmarks.variants import variant
from ccn_tasks import FCCN, InputError

SWEPT = 200


def load(family: str, case: Any, data: Path) -> Case:
    if family == "planted":
        return real_tables.planted(case, data)
    if family.startswith("sweep"):
        return real_tables.small_tables(SWEPT, half=int(family == "sweep"))[case]
    if family == "acic2017":
        return contests.acic_2017(case, data)
    return contests.acic_2016(case) if family == "acic2016" else contests.real_cause(family, case, data)


def measure(family: str, name: Any, method: str, data: Path) -> dict[str, Any]:
    case, started = load(family, name, data), time.process_time()
    try:
        with warnings.catch_warnings(action="ignore"):
            predict = RIVALS[method](*case.train) if method in RIVALS else _ours(method, *case.train)
            found: dict[str, Any] = {"rows": int((~case.test).sum()), "cpu": time.process_time() - started}
            answer = predict(case.x[case.test])
    except InputError as error:
        return {"refused": error.public}
    except Exception as error:  # counting these is the point of the sweep
        return {"crashed": repr(error)}
    miss = answer.effect - case.effect[case.test]
    found |= {"pehe": np.sqrt(np.mean(miss**2)), "ate_error": abs(miss.mean())}
    if answer.quantiles is None or case.potential is None:
        return found
    # Where the arm is a coin with no effect, the two arms' quantiles are pooled.
    quantiles = answer.quantiles.mean(0, keepdims=True) if family.startswith("sweep") else answer.quantiles
    under = case.potential[:, None, case.test] - quantiles
    inside = (under[:, 1] >= 0) & (under[:, -2] <= 0)
    return found | {"crps": 2 * np.mean(under * (LEVELS[:, None] - (under < 0))), "in_85": inside.mean()}


def evaluated(setting: int, data: Path) -> dict[str, float]:
    """The average effect of ACIC 2017 as `evaluate` gives it, beside the truth."""
    case = contests.acic_2017(setting, data)
    return FCCN().evaluate(case.x, case.arm, case.y).metrics["average_effect"]["1"] | {"truth": case.effect.mean()}


def _ours(method: str, x: pd.DataFrame, arm: np.ndarray, y: np.ndarray) -> Predict:
    with variant(method) as estimator:
        model = estimator.fit(x, arm, y)

    def predict(new: pd.DataFrame) -> Answer:
        outcomes = model.predict(new)
        quantiles = np.stack([outcomes[each].quantile(LEVELS[:, None]) for each in (0, 1)])
        return Answer(outcomes[1].mean() - outcomes[0].mean(), quantiles)

    return predict
