"""Bounds on the probability of benefit (Makarov, 1981), from each arm's CDF on a grid, which is quick in ONNX.

`certainty.benefit_bounds` computes the same bounds for any utility.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, cast

import numpy as np

from ccn_tasks.arrays import NUMPY, A, InferenceOps, Operand
from ccn_tasks.decision.engines.expectation import portions
from ccn_tasks.decision.engines.pieces import FLAT, Pieces, direction
from ccn_tasks.decision.expressions.language import COMPARISONS, Inputs, Node, Y, evaluate
from ccn_tasks.outcome.law import Law
from ccn_tasks.outcome.support import MAX_ATOMS

REACH = 2.3  # standard deviations either side of each component's centre
POINTS = 16  # for each arm
LEAST_POINTS = 7  # for each component
SLACK = 1e-11
TINY = 1e-250
HUGE = 1e250


class _UtilityCdf(NamedTuple, Generic[A]):
    """A utility's distribution: a grid of `points`, and a function that gives Pr(U <= t) and Pr(U < t)."""

    points: A  # (points, rows)
    cdfs: Callable[[A], tuple[A, A]]


def leads(laws: list[Law[A]], payoffs: list[Node], columns: Inputs) -> A | None:
    """Return the lower and upper bounds on Pr(U(first) > U(second)) for each pair of arms, as (arms * arms * 2, rows).

    Return None unless each arm's payoff reads one outcome, and either is monotone or takes only a few values.
    """
    xp = laws[0].xp
    distributions = []
    for law, payoff in zip(laws, payoffs, strict=True):
        if len(payoff.outcomes) > 1:
            return None
        law = law.margin(max(payoff.outcomes, default=0))
        if (distribution := _few_values(law, payoff, columns) or _monotone(law, payoff, columns)) is None:
            return None
        distributions.append(distribution)
    points = xp.concatenate([distribution.points for distribution in distributions])
    points = xp.where(xp.isnan(points), 0.0, points)  # a closed arm's utility may be unknown
    cdfs = [distribution.cdfs(points) for distribution in distributions]
    zeros = laws[0].zeros[0]
    bounds = []
    for first, (first_upto, first_under) in enumerate(cdfs):
        for second, (upto, under) in enumerate(cdfs):
            if first == second:
                bounds += [zeros, zeros]
            else:
                behind = upto - first_upto
                if under is not upto or first_under is not first_upto:  # the lead may peak just before a jump
                    behind = xp.maximum(behind, under - first_under)
                bounds += [xp.double(xp.max(behind, 0)), 1.0 - xp.double(xp.max(first_upto - under, 0))]
    return xp.clip(xp.stack(bounds), 0.0, 1.0)


def _few_values(law: Law[A], payoff: Node, columns: Inputs) -> _UtilityCdf[A] | None:
    xp = law.xp
    support = law.support
    stepped = Pieces(xp, payoff, columns).degree == FLAT and not (support.step and payoff.is_personal)
    if len(support.atoms) > MAX_ATOMS or (support.body and not stepped):
        return None
    values = []
    masses = []
    for value, mass, over_nodes in portions(law, payoff, columns):
        value = value + 0.0 * mass
        values.append(value[0] if over_nodes else value)
        masses.append(mass[0] if over_nodes else mass)
    value = xp.concatenate(values)
    mass = xp.concatenate(masses)

    def cdfs(t: A) -> tuple[A, A]:
        upto, under = (
            xp.single(xp.sum(mass * xp.double(test), 1)) for test in (value <= t[:, None], value < t[:, None])
        )
        return upto, under

    return _UtilityCdf(value, cdfs)


def _monotone(law: Law[A], payoff: Node, columns: Inputs) -> _UtilityCdf[A] | None:
    xp = law.xp
    support = law.support
    slope = direction(payoff)
    steps = {node.op for node in payoff.walk() if node.has_y}
    if slope is None or not (support.body and steps) or steps & COMPARISONS.keys():
        return None
    may_be_flat = slope.is_personal or not evaluate(NUMPY, slope, None, {}) or steps & {"min", "max"}
    count = max(LEAST_POINTS, POINTS // law.weight.shape[1])
    z = law.location[0][:, None] + law.scale[0][:, None] * np.linspace(-REACH, REACH, count)[:, None]
    y = support.outcome(xp, z.reshape((law.weight.shape[1] * count, -1)))
    if support.step:
        y = support.on_lattice(xp.floor(y / support.step + 0.5))
    edges = {edge for edge in (*support.atoms, support.low, support.high) if edge is not None}
    y = xp.concatenate([y, *(law.zeros + edge for edge in sorted(edges))])

    def below(t: A, side: int) -> A:
        y, sign = _crossing(xp, payoff, t, side, columns)
        below_y = law.cdf(y) if support.atoms or support.step else law.probability_below(y)
        return xp.single(below_y * sign + 0.5 * (1.0 - sign))

    def cdfs(t: A) -> tuple[A, A]:
        if support.atoms or support.step or may_be_flat:
            return below(t, 1), below(t, -1)
        return (upto := below(t, 0)), upto

    return _UtilityCdf(evaluate(xp, payoff, y, columns), cdfs)


def _crossing(xp: InferenceOps[A], node: Node, t: A, side: int, columns: Inputs) -> tuple[A, Operand]:
    """Return the outcome at which a monotone payoff crosses `t`, and 1 if it rises there or -1 if it falls.

    The payoff's operations are inverted from the outside in. With a `side` of 1 or -1, the crossing is of a value just
    above or just below `t`, whatever the rounding error of the inversion.
    """
    sign = 1.0
    while True:
        if side:
            t = xp.clip(t, -HUGE, HUGE)
            t = t + xp.maximum(SLACK * xp.abs(t), TINY) * (side * sign)
        if node.op == "y":
            return t, sign
        inner, *others = sorted(node.args, key=lambda arg: not arg.has_y)
        if node.op in ("+", "-", "*", "/"):
            if others[0].has_y:  # then the whole is straight
                line = node
                inner = Y
            else:
                line = node._replace(args=tuple(Y if arg.has_y else arg for arg in node.args))
            slope = evaluate(xp, cast(Node, direction(line)), None, columns) + 0.0  # which turns -0 into 0
            t = (t - evaluate(xp, line, np.float64(0), columns)) * (1.0 / slope)
            sign = sign * (1.0 - 2.0 * xp.for_values([slope]).double(slope < 0.0))
        elif node.op in ("min", "max"):
            limit = evaluate(xp, others[0], None, columns)
            t = xp.where(t < limit, -np.inf, t) if node.op == "max" else xp.where(t > limit, np.inf, t)
        elif node.op in ("exp", "log"):
            t = xp.exp(t) if node.op == "log" else xp.log(xp.maximum(t, 0.0))
        else:
            power = float(evaluate(NUMPY, others[0], None, {})) if others else 0.5
            t = xp.where(t < 0.0, -np.inf * power, xp.power(t, 1 / power))
            sign = sign * np.sign(power)
        node = inner
