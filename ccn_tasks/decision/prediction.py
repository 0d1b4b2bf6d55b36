"""The second step of scoring: running the model on a batch. It may run on any worker."""

from typing import NamedTuple

import numpy as np

from ccn_tasks.arrays import NUMPY
from ccn_tasks.decision import support
from ccn_tasks.decision.allocation import top_two
from ccn_tasks.decision.engines.batch import Engine, Expectations
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.goal import Goal, tied
from ccn_tasks.decision.reasons import reasons
from ccn_tasks.decision.request import Request
from ccn_tasks.outcome.predictor import Cells, Predictor


class Prediction(NamedTuple):
    """The model's utilities, eligibility, support, intervals and reasons for a batch. Most arrays are (arms, rows)."""

    expected: Expectations  # with utilities that differ only by rounding made equal
    computed: np.ndarray  # the utilities as they were computed
    rounding: list[np.ndarray]  # the estimated rounding error of each arm's utility
    eligible: np.ndarray  # a dose that is unsupported may be eligible, and yet not open
    supported: np.ndarray  # (rows,): whether the row is supported under every open arm
    interval: dict[str, np.ndarray]  # the score columns that the option `interval` adds
    reasons: dict[str, np.ndarray]  # the score columns that the option `reasons` adds


def predict(model: Predictor, goal: Goal, engine: Engine, request: Request, rows: tuple[Cells, Columns]) -> Prediction:
    """Work out each arm's utility, cost and eligibility, and any intervals and reasons that the request asks for."""
    cells, columns = rows
    computed = engine(cells, columns)
    goal.check(computed.prospects, columns)
    eligible = computed.open
    if not goal.rules:
        computed = computed._replace(open=goal.arms.choosable(NUMPY, computed.supported, eligible))
    rounding = goal.roundings(NUMPY, computed.utilities, computed.means, model.supports, columns)
    expected = computed._replace(utilities=tied(computed.prospects, rounding))
    interval = _interval(engine, expected, cells, columns) if request.interval else {}
    count = int(request.reasons)
    why = reasons(count, model.encoder, goal, engine, computed, cells, columns) if count else {}
    supported = support.on_open_arms(expected.supported, expected.open)
    return Prediction(expected, computed.utilities, rounding, eligible, supported, interval, why)


def _interval(engine: Engine, expected: Expectations, cells: Cells, columns: Columns) -> dict[str, np.ndarray]:
    best, second, gain = top_two(expected.utilities, expected.open, expected.costs)
    margin = engine.margin(cells, columns, best, second)
    bounds = engine.benefit(cells, columns, best, second)
    margin, low, high = np.where(best == second, 0.0, [margin, *bounds])
    return {"gain_low": gain - margin, "gain_high": gain + margin, "benefit_low": low, "benefit_high": high}
