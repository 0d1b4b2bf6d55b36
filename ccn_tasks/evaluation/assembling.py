"""The steps that all evaluations share: checking the study, measuring each fold, and joining the folds."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ccn_tasks.data.cells.names import Header
from ccn_tasks.data.study import splits
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.decision.allocation import left_over
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.goal import Goal
from ccn_tasks.designs.identifications.choosing import identification_of
from ccn_tasks.designs.missing import having
from ccn_tasks.designs.nuisances import Nuisances
from ccn_tasks.designs.treatments.choosing import treatment_for
from ccn_tasks.errors import InputError, quote
from ccn_tasks.evaluation.crossfit.folds import Fold, judged, measure_fold
from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.estimands import estimate_all, needed
from ccn_tasks.evaluation.report.page import Evaluation
from ccn_tasks.evaluation.report.verdict import verdict
from ccn_tasks.intervals import LEAST_UNITS
from ccn_tasks.outcome.predictor import Predictor
from ccn_tasks.storage import to_json

if TYPE_CHECKING:
    from ccn_tasks.model.fitted import Fitted

LEAST_ROWS = 20  # in each arm
COVERS = "Each interval covers the value of this bundle's policy, provided that it was trained on none of these rows."


def check(sample: Sample, goal: Goal, subgroups: Sequence[str] = ()) -> None:
    """Raise InputError, before any training, if the sample, goal or subgroups could not be evaluated."""
    if not identification_of(sample).can_cross_fit(sample):
        return
    sample.check_sizes(LEAST_ROWS)
    for outcome in sample.outcomes:
        sample.check_rows({outcome, *goal.outcomes}, LEAST_ROWS)
    sample = judged(sample, goal)
    treatment_for(sample.roles).check_evaluable(sample, LEAST_ROWS)
    if (units := len(np.unique(sample.key))) < LEAST_UNITS:
        raise InputError(
            f"An evaluation needs at least {LEAST_UNITS} clusters, but {quote(sample.roles.unit)} has {units}."
        )
    goal.within(sample.horizon)
    columns = Columns(sample.personal, levels=sample.levels)
    columns.load(goal.inputs)
    if not any(utility.statistics for utility in goal.utilities):
        goal.realised(sample.arm, sample.outcomes, columns)
    for rule in goal.rules.values():
        rule.arms(columns)
    if goal.costs:
        least = goal.prices(columns).min(0) @ sample.counts
        if goal.budget is not None:
            left_over(goal.budget, least)
    _as_spelt(sample, subgroups)


def evaluate_fold(model: "Fitted", sample: Sample, held: np.ndarray, goal: Goal) -> Fold:
    """Return the `Fold` of predictions and scores for the `held` rows, from a model trained without them."""
    rows = judged(sample, goal)
    held = held[sample.has(goal.outcomes)]
    fitted = model.propensities(rows[held].covariates).T
    propensities = treatment_for(sample.roles).propensities(rows, fitted, model.arms)
    return measure_fold(model, rows, held, goal, needed(sample, goal), propensities)


def evaluate_new_rows(
    model: Predictor, sample: Sample, goal: Goal, subgroups: Sequence[str] = (), covers: str = COVERS
) -> Evaluation:
    """Evaluate a trained model's policy on rows that it never saw, with propensities fitted on those rows."""
    check(sample, goal, subgroups)
    folds = []
    if identification_of(sample).can_cross_fit(sample):
        rows = judged(sample, goal)
        known = having(sample, goal.outcomes)
        fitted = Nuisances(known.covariates, known.arm, known.weight, known.units).propensities
        folds = in_halves(model, rows, goal, treatment_for(sample.roles).propensities(rows, fitted, sample.arms))
    return assemble(sample, goal, folds, subgroups, interval_covers=covers)


def in_halves(model: Predictor, rows: Sample, goal: Goal, propensities: np.ndarray) -> list[Fold]:
    """Split the rows in two, and return a `Fold` for each half, both measured with the same trained model.

    The model must have seen none of the rows, which come from `judged`. Two folds are needed because the policy tree is
    learned on one and valued on the other.
    """
    half = splits.folds(rows.key, rows.arm, 2, salt=0)
    kinds = needed(rows, goal)
    return [measure_fold(model, rows, half == each, goal, kinds, propensities[:, half == each]) for each in (0, 1)]


def assemble(sample: Sample, goal: Goal, folds: list[Fold], subgroups: Sequence[str] = (), **known: Any) -> Evaluation:
    """Join the folds into an `Evaluation`. Each row that has the goal's outcomes must be in exactly one fold.

    `folds` is empty if the design cannot be cross-fitted. `known` overrides entries of the metrics.
    """
    return reported(Pooled.of(sample, goal, folds, _as_spelt(sample, subgroups)), **known)


def reported(pooled: Pooled, **known: Any) -> Evaluation:
    """Compute every estimand and the verdict, and return the `Evaluation`. `known` overrides metrics."""
    metrics = json.loads(to_json(estimate_all(pooled) | known))
    metrics = {"verdict": verdict(metrics)} | metrics
    if not pooled.folds:
        return Evaluation(metrics, [], pd.DataFrame())
    return Evaluation(metrics, max(pooled.folds, key=lambda fold: len(fold.rows)).people, pooled.table())


def _as_spelt(sample: Sample, subgroups: Sequence[str]) -> list[str]:
    """Return the subgroups' names as the covariates spell them. Raise InputError for one that is no covariate."""
    header = Header(sample.covariates.columns)
    names = [subgroups] if isinstance(subgroups, str) else subgroups
    return list(dict.fromkeys(header.find(name, "a subgroup, which must be a covariate") for name in names))
