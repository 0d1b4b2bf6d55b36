"""The third step of scoring: choosing each row's arm. These are pure functions of arrays."""

from typing import NamedTuple

import numpy as np

from ccn_tasks.arrays import NUMPY
from ccn_tasks.decision.allocation import Allocator, Steps, hull, top_two
from ccn_tasks.decision.engines.batch import Expectations
from ccn_tasks.decision.expressions.rounding import near_best
from ccn_tasks.decision.goal import Goal
from ccn_tasks.decision.prediction import Prediction


class Given(NamedTuple):
    """The inputs to each row's decision that do not come from the model: a rule's arm, a random draw, a count."""

    prescribed: np.ndarray | None = None  # the arm that the user's rule names
    draws: np.ndarray | None = None  # uniform on (0, 1) for a row that is randomised, and otherwise at least 1
    people: np.ndarray | None = None  # how many the row stands for, in a table of counts


class Choice(NamedTuple):
    """A batch's decisions, each as an index into the arms, with their gains, priorities and the remaining budget."""

    decision: np.ndarray
    recommended: np.ndarray  # the decision, had the row not been randomised
    gain: np.ndarray
    priority: np.ndarray | None  # utility gained per unit of cost, if there is a budget or a cutoff
    allocator: Allocator | None  # what these rows leave of the budget for the next ones


def choose(prediction: Prediction, goal: Goal, given: Given, allocator: Allocator | None = None) -> Choice:
    """Choose each row's arm by the rule, budget or cutoff, or else by utility. Randomised rows get their drawn arm."""
    expected = prediction.expected
    recommended, _, gain = top_two(expected.utilities, expected.open, expected.costs)
    priority = None
    if given.prescribed is not None:
        recommended = goal.allowed(given.prescribed, expected.open)
    elif allocator is not None:
        steps = _hull(expected)
        wanted = _worth_paying_for(steps, given)
        payable = _after_draws(wanted, expected, given)
        recommended = allocator.assign(payable, wanted)
        allocator = allocator.after(payable)
        priority = _priority(steps, recommended)
    elif goal.cutoff is not None:
        recommended = _best_at_price(prediction, goal.cutoff)
        priority = _priority(_hull(expected), recommended)
    decision = recommended
    if given.draws is not None:
        decision = np.where(given.draws < 1, _drawn_arms(given.draws, expected), recommended)
    return Choice(decision, recommended, gain, priority, allocator)


def demand(prediction: Prediction, given: Given) -> Steps:
    """Return the upgrades that a batch would buy from a budget. The whole cohort's demand sets the shadow price."""
    expected = prediction.expected
    return _after_draws(_worth_paying_for(_hull(expected), given), expected, given)


def _hull(expected: Expectations) -> Steps:
    """Return each row's upgrade steps at the cost for one person, including steps that lose utility."""
    return hull(expected.utilities, expected.costs, expected.open, only_gains=False)


def _worth_paying_for(steps: Steps, given: Given) -> Steps:
    """Return the steps with costs scaled by the people in each row, and zeroed for steps that gain no utility."""
    cost = steps.cost * (steps.slope > 0)
    if given.people is None:
        return steps._replace(cost=cost)
    return steps._replace(least=steps.least * given.people, cost=cost * given.people[:, None])


def _after_draws(steps: Steps, expected: Expectations, given: Given) -> Steps:
    """Return the steps, changed so that a randomised row pays for the arm that it drew and buys no upgrades."""
    if given.draws is None:
        return steps
    drawn = given.draws < 1
    cost = expected.costs[_drawn_arms(given.draws, expected), np.arange(len(drawn))]
    if given.people is not None:
        cost = cost * given.people
    return steps._replace(least=np.where(drawn, cost, steps.least), cost=steps.cost * ~drawn[:, None])


def _drawn_arms(draws: np.ndarray, expected: Expectations) -> np.ndarray:
    """Return the arm that each row's uniform draw selects, with equal chances for the row's open arms."""
    place = (np.minimum(draws, 1 - 1e-12) * expected.open.sum(0)).astype(int)
    return (expected.open.cumsum(0) <= place).sum(0)


def _best_at_price(prediction: Prediction, price: float) -> np.ndarray:
    """Return each row's open arm with the highest utility less `price` times cost. Near ties go to the cheapest."""
    expected = prediction.expected
    net = np.where(expected.open, prediction.computed - price * expected.costs, -np.inf)
    return np.where(near_best(NUMPY, list(net), prediction.rounding), expected.costs, np.inf).argmin(0)


def _priority(steps: Steps, arm: np.ndarray) -> np.ndarray:
    """Return the utility per unit of cost of the step up to each row's arm, or of its first step if it took none."""
    slopes = np.where(steps.cost > 0, steps.slope, np.nan)
    return slopes[np.arange(len(arm)), (steps.arm == arm[:, None]).argmax(1)]
