"""What each learner and correction earns: the error of the stacks without it, over their error with it.

The student is left out, since it only follows the stacks. A learner whose rows have not changed is not fitted again.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import joblib
import numpy as np
import pandas as pd

from benchmarks import contests, dose_sets, outside
from benchmarks.markdown import grid
from benchmarks.variants import as_sample
from ccn_tasks.arrays import NUMPY
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.fitting.means import stack_means
from ccn_tasks.model.doses import teacher as dose_teacher
from ccn_tasks.model.features import representation
from ccn_tasks.model.learners.base import FoldLearner
from ccn_tasks.model.learners.boosting import Boosting
from ccn_tasks.model.run import Run
from ccn_tasks.model.stacks import effect, outcome, propensity, teacher
from ccn_tasks.model.stacks.stacking import CONSTANT
from ccn_tasks.model.threads import one_thread
from ccn_tasks.settings import Settings

Change = Callable[[], AbstractContextManager]

WHOLE = "nothing"
FLOOR = 0.01  # of the outcome's sd. It is added to each error, so that two tiny ones count as equal
CASES = {  # those that defaults may be tuned on
    "stream": range(300, 328),
    "shapes": range(300, 308),
    "doses": range(3),
    "acic2016": (0, 3),
    "acic2017": (12, 22, 32),
    "psid": (0, 1),
    "cps": (0,),
}
STACKS = {"e": propensity.PROPENSITY_LEARNERS, "outcome": outcome.OUTCOME_LEARNERS, "effect": effect.EFFECT_LEARNERS}


def _without(learners: Any, name: str) -> AbstractContextManager:
    return patch.dict(learners, {other: each for other, each in learners.items() if other != name}, clear=True)


@contextmanager
def _replaced(name: str, value: Any, *owners: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for owner in owners:
            stack.enter_context(patch.object(owner, name, value))
        yield


CHANGES: dict[str, Change] = {
    WHOLE: ExitStack,
    **{
        f"{stack}: {name}": partial(_without, learners, name)
        for stack, learners in STACKS.items()
        for name in learners
        if name != CONSTANT and (name != "boosting" or stack == "effect")  # elsewhere it guides the other learners
    },
    "outcome: mars with e": partial(_replaced, "ALSO_WITH_PROPENSITY", (), outcome),
    "outcome: the log scale": partial(_replaced, "ALSO_ON_LOG_SCALE", (), outcome),
    "effect: the outcome's contrasts": partial(_replaced, "LENDERS", (), outcome),
    "precision weights": partial(_replaced, "NOISE_FLOOR", 1e6, outcome),
    "winsorising": partial(_replaced, "winsorised", lambda values: values, outcome, effect),
    "limited translation": partial(_replaced, "limited_translation", lambda *given: 0.0, teacher, dose_teacher),
    "damping": partial(_replaced, "fit", lambda *given: None, teacher.Damping),
    "target encodings": partial(_replaced, "learn_encodings", lambda *given: ((), ()), representation),
}


def measure(family: str, case: int, data: Path, changes: dict[str, Change] = CHANGES) -> list[dict[str, Any]]:
    """Under each change, the error of the effects (or of a dose's curves) and of the means, on one study."""
    sample, new, errors = _doses(case, data) if family == "doses" else _arms(family, case, data)
    lines = []
    with one_thread(), warnings.catch_warnings(action="ignore"), _remembering(FoldLearner), _remembering(Boosting):
        for name, change in changes.items():
            with change():
                found = errors(_means(sample, new))
            lines.append({"family": family, "case": case, "without": name} | found)
    return lines


def table(lines: list[dict[str, Any]]) -> str:
    """The geometric mean of each change's rise in error, by family. The last column is for the means, over all."""
    errors = pd.DataFrame(lines).set_index(["without", "family", "case"]) + FLOOR
    logs = np.log(errors / errors.xs(WHOLE))
    rise = logs["effect"].groupby(["without", "family"]).mean().unstack()[list(CASES)]
    rise["the means"] = logs["mean"].groupby("without").mean()
    cells = np.expm1(rise).map("{:+.1%}".format).loc[errors.index.unique("without").drop(WHOLE)]
    return grid(cells.reset_index().to_dict("records"))


Errors = Callable[[np.ndarray], dict[str, float]]


def _arms(family: str, name: int, data: Path) -> tuple[Sample, pd.DataFrame, Errors]:
    case = contests.acic_2017(name, data, draw=2) if family == "acic2017" else outside.load(family, name, data)
    draws = getattr(case, "draws", None)
    true_effect = case.effect[case.test] if draws is None else (draws[1] - draws[0]).mean(0)
    unit = case.y.std() if family in ("stream", "shapes") else 1.0

    def errors(means: np.ndarray) -> dict[str, float]:
        own = np.choose(case.arm[case.test], means)
        return {"effect": _rms(means[1] - means[0] - true_effect) / unit, "mean": _rms(own - case.y[case.test]) / unit}

    return as_sample(*case.train, allow=True), case.x[case.test], errors


def _doses(number: int, data: Path) -> tuple[Sample, pd.DataFrame, Errors]:
    case = (dose_sets.ihdp, dose_sets.vcnet, dose_sets.from_stream)[number % 3](60 + number, data)
    sample = as_sample(case.x[~case.test], case.dose[~case.test], case.y[~case.test], allow=True, dose=True)
    assert sample.arms.doses
    basis = sample.arms.doses.basis(NUMPY, dose_sets.GRID)
    return sample, case.x[case.test], lambda means: {"effect": case.root_mise(basis.T @ means)}


def _means(sample: Sample, new: pd.DataFrame) -> np.ndarray:
    """The stacks' means as (arms or knots, rows), in the outcome's units."""
    _, target, encoding, _, taught = stack_means(sample, Settings(), Run(), outcome.OUTCOME_LEARNERS)
    x = encoding.features(encoding.encoder.cells(new))
    members = [taught.teacher.predict(fold, x) for fold in range(taught.rows.folds)]
    means = np.array([each.means for each in members])
    if taught.damping:
        means = taught.damping(NUMPY, means, np.mean([each.e for each in members], 0))
    return target.link.origin + target.link.unit * means.mean(0)


def _remembering(kind: Any) -> AbstractContextManager:
    cross_fit = kind.cross_fit
    fits = {}

    def remembered(learner: Any, rows: Any, relevance: Any) -> Any:
        key = repr(learner), joblib.hash((rows.x, rows.y, rows.weight, relevance))
        if key not in fits:
            fits[key] = cross_fit(learner, rows, relevance)
        return fits[key]

    return patch.object(kind, "cross_fit", remembered)


def _rms(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(errors**2)))
