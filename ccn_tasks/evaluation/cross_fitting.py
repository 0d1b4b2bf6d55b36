"""A policy evaluation without counterfactuals. Each row is judged by a model that was trained and tuned without it."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from ccn_tasks.data.study import splits
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.decision.goal import Goal
from ccn_tasks.designs.identifications.choosing import identification_of
from ccn_tasks.evaluation.assembling import assemble, check, evaluate_fold
from ccn_tasks.evaluation.crossfit.folds import Fold
from ccn_tasks.evaluation.report.page import Evaluation
from ccn_tasks.fitting.fit import fit
from ccn_tasks.model.stacks.outcome import OUTCOME_LEARNERS
from ccn_tasks.model.stacks.stacking import Learners
from ccn_tasks.processes import in_processes
from ccn_tasks.settings import Settings

WORTH_WORKERS = 3.0  # seconds for a fold. A new process takes about as long to import torch


def _on_all_cores(jobs: list[Callable[[], Fold]]) -> list[Fold]:
    """Run the jobs and return their folds in order. If the first job is slow, the rest run in other processes."""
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
    """Train a model for each fold, and return the cross-fitted `Evaluation`. `run` may run the folds in parallel."""
    check(sample, goal, subgroups)
    if not identification_of(sample).can_cross_fit(sample):
        return assemble(sample, goal, [])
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
