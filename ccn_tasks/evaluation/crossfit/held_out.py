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
    """Return the half-width of the log score's window: an eighth of the outcome's standard deviation."""
    return float(y.std()) / 8


def forecasts(model: Predictor, test: Sample, observation: Observation | None = None) -> Forecasts:
    """Return forecast scores for each row at its own arm or dose. By default, censoring is modelled on these rows."""
    blocks = _judging(test, Goal.of(model.arms), observation).blocks(model, test.dose)
    return Forecasts.joined(list(map(Forecasts.of, blocks)))


def values(model: Predictor, test: Sample, goal: Goal) -> Values:
    """Return the rows' predicted and realised utilities and costs. Each outcome must be at its arm's exact dose."""
    return Values.joined(list(map(Values.of, _judging(test, goal.within(test.horizon), None).blocks(model))))


def _judging(test: Sample, goal: Goal, observation: Observation | None) -> Judging:
    return Judging(test, observation or response_of(test).observation(test), window(test.y), goal, np.empty(0))
