"""One fold of cross-fitting: a model's predictions and scores for the rows that it was trained without."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import numpy as np
import pandas as pd

from ccn_tasks.data.study.sample import Sample
from ccn_tasks.decision.allocation import top_two
from ccn_tasks.decision.engines.certainty import benefit_bounds, gain_margin
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.goal import Goal
from ccn_tasks.designs.design import Design
from ccn_tasks.designs.missing import having
from ccn_tasks.designs.responses.observation import Observation
from ccn_tasks.designs.treatments.choosing import treatment_for
from ccn_tasks.evaluation.crossfit.blocks import Judging
from ccn_tasks.evaluation.crossfit.held_out import window
from ccn_tasks.evaluation.crossfit.measures import Measure, Values, measured
from ccn_tasks.evaluation.inference import explanation
from ccn_tasks.model.threads import one_thread
from ccn_tasks.outcome.predictor import Predictor

DRAWN_AT = np.array([0.03, 0.35, 0.65, 0.97])
M = TypeVar("M", bound=Measure)


@dataclass(frozen=True)
class Fold:
    """One model's predictions and scores for its held-out rows. The last axis of every array is those rows."""

    rows: np.ndarray  # positions among the rows that are `judged`
    measures: dict[type[Measure], Measure]
    propensities: np.ndarray  # fitted from the covariates alone
    outcomes: np.ndarray  # (outcomes, rows): as observed, or for a dose moved to the dose of the row's arm
    entered: np.ndarray  # (arms, rows): the chance of lasting until follow-up began
    capped: int  # the number of rows whose censoring weight reached its cap
    plain: np.ndarray  # the baseline's CRPS and log score
    drivers: pd.DataFrame
    people: list[dict[str, Any]]
    outcome_types: list[str]

    def __getitem__(self, kind: type[M]) -> M:
        return cast(M, self.measures[kind])


def judged(sample: Sample, goal: Goal) -> Sample:
    """Return the rows to evaluate: those that have the goal's outcomes, reweighted and recoded to the goal's arms."""
    return treatment_for(sample.roles).under(having(sample, goal.outcomes), goal.arms)


def measure_fold(
    model: Predictor,
    sample: Sample,
    held: np.ndarray,
    goal: Goal,
    kinds: Sequence[type[Measure]],
    propensities: np.ndarray,
) -> Fold:
    """Return the `Fold` of measures for the `held` rows, which the model never saw. `sample` comes from `judged`.

    The `kinds` of measure must include `Values`. The `propensities` are those rows', fitted from their covariates.
    """
    treatment, response, identification = Design.of(sample)
    eps = window(response.known_outcomes(sample))
    with one_thread():
        model = model.under(goal.arms)
        test = treatment.at_own_arms(model, sample[held], keep_levels=identification.cancels_levels)
        test = identification.as_predicted(model, test)
        y = sample.y.copy()
        y[held] = test.y
        observation = response.observation(replace(sample, y=y))[held]
        judging = Judging(test, observation, eps, goal.within(test.horizon), response.cdf_grid(sample))
        measures = measured(judging.blocks(model), kinds)
        return Fold(
            rows=np.flatnonzero(held),
            measures=measures,
            propensities=propensities,
            outcomes=np.stack(list(test.outcomes.values())),
            entered=np.broadcast_to(observation.entered.T, propensities.shape),
            capped=observation.capped,
            plain=_baseline_scores(sample[~held], test.arm, observation, eps),
            drivers=explanation.drivers(model, test, goal),
            people=_people(model, test, goal, cast(Values, measures[Values])),
            outcome_types=[support.describe() for support in model.supports],
        )


def _baseline_scores(train: Sample, arm: np.ndarray, observation: Observation, eps: float) -> np.ndarray:
    scores = np.empty((2, len(arm)))
    for at in np.unique(arm):
        alike = train[train.arm == at] if at in train.arm else train
        scores[:, arm == at] = observation[arm == at].baseline_scores(alike, eps)
    return scores


def _people(model: Predictor, test: Sample, goal: Goal, held: Values) -> list[dict[str, Any]]:
    """Return up to four example people for the report, spread over the utility gain of the last arm over the first."""
    ranked = np.argsort(held.utilities[-1] - held.utilities[0], kind="stable")
    ranked = ranked[held.choosable[:, ranked].sum(0) > 1]
    if not len(ranked):
        return []
    rows = ranked[np.unique((DRAWN_AT * len(ranked)).astype(int))]
    few = test[rows]
    best, second, gain = top_two(held.utilities[:, rows], held.choosable[:, rows], held.costs[:, rows])
    outcomes, columns = list(model.ensemble.predict(few.covariates).values()), Columns(few.personal, levels=few.levels)
    margin = gain_margin(goal, outcomes, columns, model.ensemble.members, best, second)
    low, high = benefit_bounds(goal, outcomes, columns, best, second)
    tail = np.clip(0.05 * np.mean(test.y != np.median(test.y)), 5e-4, 0.005)
    start, stop = np.min([o.quantile(0.005) for o in outcomes], 0), np.max([o.quantile(1 - tail) for o in outcomes], 0)
    pad = 0.05 * (stop - start) + 1e-3 * test.y.std()
    grid = np.linspace(start - pad, stop + pad, 200)
    if test.horizon is not None:
        grid = np.linspace(np.zeros(len(rows)), test.horizon, 200)
    cdfs, names = np.stack([outcome.cdf(grid) for outcome in outcomes]), test.arms.names
    return [
        {"row": few.covariates.index[at], "best": names[best[at]], "second": names[second[at]], "grid": grid[:, at]}
        | {"gain": {"estimate": gain[at], "low": gain[at] - margin[at], "high": gain[at] + margin[at]}}
        | {"benefit": (low[at], high[at]), "cdfs": dict(zip(names, cdfs[..., at], strict=True))}
        for at in range(len(rows))
    ]
