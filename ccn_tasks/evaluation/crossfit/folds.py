"""What one fold's model says of the rows that it was trained without."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.data.study.sample import Sample
from ccn_tasks.decision.allocation import top_two
from ccn_tasks.decision.engines.certainty import benefit_bounds, gain_margin
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.goal import Goal
from ccn_tasks.evaluation.crossfit import nearest_dose
from ccn_tasks.evaluation.crossfit.held_out import HeldOut, cdf_grid, hold_out, window
from ccn_tasks.evaluation.estimates import calibration
from ccn_tasks.evaluation.estimates.policy import along
from ccn_tasks.evaluation.estimates.times.censoring import Censoring, known_outcomes
from ccn_tasks.evaluation.estimates.within_units import is_compared_within
from ccn_tasks.evaluation.report import explanation
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.model.threads import one_thread

DRAWN_AT = np.array([0.03, 0.35, 0.65, 0.97])


@dataclass(frozen=True)
class Fold:
    rows: np.ndarray  # positions among the sample's rows that have the goal's outcomes
    held: HeldOut
    propensities: np.ndarray
    plain: np.ndarray  # the baseline's CRPS and log score
    drivers: pd.DataFrame
    people: list[dict[str, Any]]
    outcome_types: list[str]
    capped: int  # rows whose weight for censoring reached its cap
    grid: np.ndarray  # the outcomes at which `held` has CDFs
    entered: np.ndarray  # with late entry, each row's chance of lasting until then, and else ones
    moved: np.ndarray | None  # for a dose, as (outcomes, rows): each outcome at its arm's dose


def evaluate_fold(model: Fitted, sample: Sample, held: np.ndarray, goal: Goal) -> Fold:
    """`model` was trained on the rows that are not `held`."""
    held = held[sample.has(goal.outcomes)]
    sample = sample.having(goal.outcomes).under(goal.arms)
    test = sample[held]
    eps = window(known_outcomes(sample))
    grid = cdf_grid(sample)
    with one_thread():
        propensities = model.propensities(test.covariates).T
        moved = None
        if sample.dose is not None:
            propensities = nearest_dose.chances_near(sample, model.arms) @ propensities
            model = model.under(goal.arms)
            moved = nearest_dose.moved_outcomes(model, test, within_units=is_compared_within(sample))
            test = nearest_dose.with_outcomes(test, moved)
        censoring = Censoring.of(sample)
        censoring = censoring and censoring[held]
        entered = censoring.entered.T if censoring else np.ones_like(propensities)
        if sample.entry is not None:  # the propensities among everyone at time 0, and not only those who lasted
            propensities = propensities / entered / (propensities / entered).sum(0)
        held_out = hold_out(model, test, goal, eps, grid, censoring)
        return Fold(
            rows=np.flatnonzero(held),
            held=held_out,
            propensities=propensities,
            plain=np.stack(calibration.marginal_scores(sample[~held], test, eps, censoring)),
            drivers=explanation.drivers(model, test, goal),
            people=_people(model, test, goal, held_out),
            outcome_types=[support.describe() for support in model.supports],
            capped=censoring.capped if censoring else 0,
            grid=grid,
            entered=along(entered, test.arm),
            moved=moved,
        )


def _people(model: Fitted, test: Sample, goal: Goal, held: HeldOut) -> list[dict[str, Any]]:
    """Four rows that have a choice, spread from one end of the gain between the first and last arms to the other."""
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
