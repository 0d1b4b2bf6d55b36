"""Checking that a criterion of a time to an event does not depend on times beyond the follow-up horizon.

A payoff can be computed if it is constant past the horizon. The mean of a linear payoff is read as a restricted mean.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ccn_tasks.arrays import NUMPY, A, InferenceOps, Operand
from ccn_tasks.decision.engines.expectation import Payoff, payoff_at
from ccn_tasks.decision.engines.pieces import Pieces, direction, is_straight, parts_in, terms
from ccn_tasks.decision.expressions.criteria import Criterion
from ccn_tasks.decision.expressions.language import Inputs, Node, call, evaluate
from ccn_tasks.designs.responses.follow_up import spelt
from ccn_tasks.errors import SetupError, quote
from ccn_tasks.outcome.law import Law
from ccn_tasks.outcome.support import just_past

# Multiples of the horizon at which a payoff is probed. One whose jumps are unknown gets more probes.
TRIED = (1.01, 2.0, 1e6)
TRIED_BLIND = tuple(1 + np.geomspace(1e-3, 1e6, 64))


class Guarded(Criterion):
    """A criterion whose value is NaN for those rows in which it depends on times beyond the follow-up horizon."""

    def __init__(self, plain: Criterion, doubtful: list[tuple[Payoff, Node | None]], horizon: float) -> None:
        vars(self).update(vars(plain))
        self.doubtful = doubtful
        self.horizon = horizon

    def value(self, law: Law[A], columns: Inputs) -> A:
        """Return `Criterion.value`, but with NaN for a row whose value depends on times past the horizon."""
        xp = law.xp
        value = super().value(law, columns)
        for payoff, level in self.doubtful:
            open_ended = _varies(xp, payoff, columns, self.horizon) + law.zeros
            if level is not None and isinstance(payoff, Node) and (slope := direction(payoff)) is not None:
                # The lower tail of a payoff that rises with time is known if that share of events precede the horizon.
                reached = call(">=", law.cdf(xp.constant([[self.horizon]])), level)
                known = evaluate(xp, call("and", call(">=", slope, 0.0), reached), None, columns)
                open_ended = open_ended * (1.0 - known)
            value = xp.where(open_ended > 0.0, np.nan, value)
        return value


def within(criterion: Criterion, horizon: float, *, is_test: bool = False) -> Criterion:
    """Return the criterion, wrapped if need be to give NaN for rows in which it depends on times past the horizon.

    Raise SetupError if it depends on such times for every row. An eligibility test (`is_test`) may not have a quantile
    or CVaR that could lie past the horizon: an unknown test fails, which would exclude the people who do best.
    """
    doubtful: list[tuple[Payoff, Node | None]] = []
    for payoff, *level in _of_the_time(criterion):
        with np.errstate(all="ignore"):
            if not isinstance(payoff, Node) or (payoff.is_personal and not (is_test and level)):
                doubtful.append((payoff, next(iter(level), None)))
            elif _varies(NUMPY, payoff, dict.fromkeys(payoff.inputs, np.float64(1)), horizon):
                slope = direction(payoff)
                if is_test or not level or slope is None or evaluate(NUMPY, slope, None, {}) < 0:
                    raise SetupError(f"The expression {quote(criterion)} cannot be known: {beyond(horizon)}.")
                doubtful.append((payoff, level[0]))
    return Guarded(criterion, doubtful, horizon) if doubtful else criterion


def _of_the_time(criterion: Criterion) -> Iterator[Sequence[Any]]:
    """Yield each payoff of the event time alone that the criterion needs, followed by its tail's level, if any.

    The time is the first outcome. In a term that mixes it with other outcomes, each part that reads it has no level.
    """
    statistics: list[tuple[str, Any]] = [(each.op, each.args) for each in criterion.statistics]
    for statistic, (payoff, *level) in statistics or [("mean", [criterion.payoff])]:
        if not isinstance(payoff, Node):
            yield [payoff]
            continue
        for term in terms(payoff) if statistic == "mean" else [payoff]:
            if term.outcomes != [0]:
                yield from ([part] for part in parts_in(term, 0))
            elif not (statistic == "mean" and is_straight(term)):
                yield [term, *level]


def beyond(horizon: float) -> str:
    """Return the part of an error message that says a criterion reaches past the horizon, and what to write instead."""
    end = spelt(horizon)
    return (
        f"it depends on times beyond the follow-up, which reaches {end}. Use a threshold of at most that, or write "
        f"min(y, {end}) in place of y"
    )


def _varies(xp: InferenceOps, payoff: Payoff, columns: Inputs, horizon: float) -> Operand:
    """Return a value that is positive where the payoff is not constant past the horizon, by probing several times."""
    start = just_past(horizon)
    if not isinstance(payoff, Node):
        values = payoff_at(xp, payoff, start * np.array([1.0, *TRIED_BLIND])[:, None], columns)
        return (values != values[0]).sum(0)
    pieces = Pieces(xp, payoff, columns)
    times: list[Operand] = [np.float64(start * multiple) for multiple in (TRIED_BLIND if pieces.rough else TRIED)]
    for edge in pieces.breaks:
        edge = xp.for_values([edge]).maximum(edge, start)
        times += [edge, just_past(edge)]
    first = evaluate(xp, payoff, np.float64(start), columns)
    changes = (call("!=", evaluate(xp, payoff, time, columns), first) for time in times)
    return sum(evaluate(xp, change, None, columns) for change in changes)
