"""Judging a model on rows that it never saw, outside of a full evaluation: for a promotion, a review or a score."""

import numpy as np

from ccn_tasks.data.study.sample import Sample
from ccn_tasks.decision.goal import Goal
from ccn_tasks.designs.responses.choosing import response_of
from ccn_tasks.designs.responses.observation import Observation
from ccn_tasks.evaluation.crossfit.blocks import Judging
from ccn_tasks.evaluation.crossfit.measures import Forecasts, Values
from ccn_tasks.outcome.predictor import Predictor


def window(y: np.ndarray) -> float:
    """The half-width of the window in the log score: an eighth of the outcome's spread, in any units."""
    return float(y.std()) / 8


def forecasts(model: Predictor, test: Sample, observation: Observation | None = None) -> Forecasts:
    """Each row is scored at its own arm or dose. Its `observation` is learned from these rows, unless it is given."""
    blocks = _judging(test, Goal.of(model.arms), observation).blocks(model, test.dose)
    return Forecasts.joined(list(map(Forecasts.of, blocks)))


def values(model: Predictor, test: Sample, goal: Goal) -> Values:
    """Each outcome must be that under the row's very arm."""
    return Values.joined(list(map(Values.of, _judging(test, goal.within(test.horizon), None).blocks(model))))


def _judging(test: Sample, goal: Goal, observation: Observation | None) -> Judging:
    return Judging(test, observation or response_of(test).observation(test), window(test.y), goal, np.empty(0))
