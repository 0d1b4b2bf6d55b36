"""A policy evaluation without counterfactuals. Each row is judged by a model that was trained and tuned without it."""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from ccn_tasks.data.cells.names import Header
from ccn_tasks.data.study import splits
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.decision.allocation import left_over
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.goal import Goal
from ccn_tasks.designs.treatments.choosing import treatment_for
from ccn_tasks.errors import InputError, quote
from ccn_tasks.evaluation.crossfit.folds import Fold, judged, measure_fold
from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.estimands import estimate_all, needed
from ccn_tasks.evaluation.report.page import Evaluation
from ccn_tasks.evaluation.report.verdict import verdict
from ccn_tasks.fitting.fit import fit
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.model.stacks.outcome import OUTCOME_LEARNERS
from ccn_tasks.model.stacks.stacking import Learners
from ccn_tasks.processes import in_processes
from ccn_tasks.settings import Settings
from ccn_tasks.storage import to_json

LEAST_ROWS, LEAST_UNITS = 20, 8
WORTH_WORKERS = 3.0  # seconds for a fold. A new process takes about as long to import torch


def check(sample: Sample, goal: Goal, subgroups: Sequence[str] = ()) -> None:
    """Refuse before any training what could not be evaluated after it."""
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


def evaluate_fold(model: Fitted, sample: Sample, held: np.ndarray, goal: Goal) -> Fold:
    """All that the estimands need of the `held` rows, from a model that was trained without them."""
    return measure_fold(model, sample, held, goal, needed(sample, goal))


def assemble(sample: Sample, goal: Goal, folds: list[Fold], subgroups: Sequence[str] = ()) -> Evaluation:
    """The evaluation, from folds that between them hold each row once that has the goal's outcomes."""
    pooled = Pooled.of(sample, goal, folds, _as_spelt(sample, subgroups))
    metrics = estimate_all(pooled)
    metrics = json.loads(to_json({"verdict": verdict(metrics)} | metrics))
    return Evaluation(metrics, max(folds, key=lambda fold: len(fold.rows)).people, pooled.table())


def _on_all_cores(jobs: list[Callable[[], Fold]]) -> list[Fold]:
    """The first fold shows whether the rest are worth other processes."""
    started = time.thread_time()
    first = jobs[0]()
    if time.thread_time() - started <= WORTH_WORKERS:
        return [first, *(job() for job in jobs[1:])]
    return [first, *(fold for _, fold in sorted(in_processes(jobs[1:])))]


def evaluate(
    sample: Sample,
    goal: Goal,
    settings: Settings,
    subgroups: Sequence[str] = (),
    run: Callable[[list[Callable[[], Fold]]], Iterable[Fold]] = _on_all_cores,
    learners: Learners = OUTCOME_LEARNERS,
) -> Evaluation:
    """Train a model for each fold, and judge them. `run` may run the folds side by side."""
    check(sample, goal, subgroups)
    masks = (splits.held_out(sample.key, repetition, settings.seed) for repetition in range(splits.FOLDS))
    # With few clusters, a fold may have no rows.
    valued = sample.has(goal.outcomes)
    folds = run(
        [partial(_fit_and_evaluate, sample, held, goal, settings, learners) for held in masks if held[valued].any()]
    )
    return assemble(sample, goal, list(folds), subgroups)


def _fit_and_evaluate(sample: Sample, held: np.ndarray, goal: Goal, settings: Settings, learners: Learners) -> Fold:
    model = fit(sample.training_rows(held), settings, learners=learners, compliers=False)
    return evaluate_fold(model, sample, held, goal)


def _as_spelt(sample: Sample, subgroups: Sequence[str]) -> list[str]:
    header = Header(sample.covariates.columns)
    names = [subgroups] if isinstance(subgroups, str) else subgroups
    return list(dict.fromkeys(header.find(name, "a subgroup, which must be a covariate") for name in names))
