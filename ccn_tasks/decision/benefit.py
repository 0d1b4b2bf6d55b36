"""Makarov's bounds from each arm's CDF on a grid, which is quick in a graph. `certainty` has them for any utility."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ccn_tasks.arrays import NUMPY, Array
from ccn_tasks.decision.expectation import portions
from ccn_tasks.decision.language import Node, evaluate
from ccn_tasks.decision.pieces import FLAT, Pieces, direction, is_straight
from ccn_tasks.outcome.law import Law
from ccn_tasks.outcome.support import MAX_ATOMS

REACH = 2.3  # standard deviations either side of each component's centre
POINTS, LEAST_POINTS = 16, 7  # for each arm, and at least for each component


class _Spread(NamedTuple):
    """A utility's distribution: where to look at it, and Pr(U <= t) and Pr(U < t) at such points."""

    points: Array  # (points, rows)
    cdfs: Callable[[Array], tuple[Array, Array]]


def leads(laws: list[Law], payoffs: list[Node], columns: Mapping[Any, Array]) -> Array | None:
    """For each pair of arms, the bounds on Pr(U(first) > U(second)), as (arms * arms * 2, rows).

    None unless each payoff is straight, or takes only a few values.
    """
    xp, spreads = laws[0].xp, []
    for law, payoff in zip(laws, payoffs, strict=True):
        if (spread := _few_values(law, payoff, columns) or _straight(law, payoff, columns)) is None:
            return None
        spreads.append(spread)
    points = xp.concatenate([spread.points for spread in spreads])
    points = xp.where(xp.isnan(points), 0.0, points)  # a closed arm's utility may be unknown
    cdfs, zeros, found = [spread.cdfs(points) for spread in spreads], laws[0].zeros[0], []
    for first, (first_upto, first_under) in enumerate(cdfs):
        for second, (upto, under) in enumerate(cdfs):
            if first == second:
                found += [zeros, zeros]
            else:
                behind = upto - first_upto
                if under is not upto or first_under is not first_upto:  # the lead may peak just before a jump
                    behind = xp.maximum(behind, under - first_under)
                found += [xp.double(xp.max(behind, 0)), 1.0 - xp.double(xp.max(first_upto - under, 0))]
    return xp.clip(xp.stack(found), 0.0, 1.0)


def _few_values(law: Law, payoff: Node, columns: Mapping[Any, Array]) -> _Spread | None:
    xp, support = law.xp, law.support
    stepped = Pieces(xp, payoff, columns).degree == FLAT and not (support.step and payoff.is_personal)
    if len(support.atoms) > MAX_ATOMS or (support.body and not stepped):
        return None
    values, masses = [], []
    for value, mass, over_nodes in portions(law, payoff, columns):
        value = value + 0.0 * mass
        values.append(value[0] if over_nodes else value)
        masses.append(mass[0] if over_nodes else mass)
    value, mass = xp.concatenate(values), xp.concatenate(masses)

    def cdfs(t: Array) -> tuple[Array, Array]:
        upto, under = (
            xp.single(xp.sum(mass * xp.double(test), 1)) for test in (value <= t[:, None], value < t[:, None])
        )
        return upto, under

    return _Spread(value, cdfs)


def _straight(law: Law, payoff: Node, columns: Mapping[Any, Array]) -> _Spread | None:
    xp, support, slope_tree = law.xp, law.support, direction(payoff)
    if slope_tree is None or slope_tree.is_personal or not is_straight(payoff) or not support.body:
        return None
    if not (slope := float(evaluate(NUMPY, slope_tree, None, {}))):
        return None
    intercept = evaluate(xp, payoff, np.float64(0), columns)
    count = max(LEAST_POINTS, POINTS // law.weight.shape[1])
    z = law.location[0][:, None] + law.scale[0][:, None] * np.linspace(-REACH, REACH, count)[:, None]
    y = support.outcome(xp, z.reshape((law.weight.shape[1] * count, -1)))
    if support.step:
        y = support.on_lattice(xp.floor(y / support.step + 0.5))
    edges = {edge for edge in (*support.atoms, support.low, support.high) if edge is not None}
    y = xp.concatenate([y, *(law.zeros + edge for edge in sorted(edges))])

    def cdfs(t: Array) -> tuple[Array, Array]:
        y = (t - intercept) * (1 / slope)
        if support.atoms or support.step:
            slack = 1e-11 * (xp.abs(y) + xp.abs(t * (1 / slope))) + 1e-30  # for the rounding in going there and back
            upto, under = xp.single(law.cdf(y + slack)), xp.single(law.cdf(y - slack))
        else:
            upto = under = xp.single(law.probability_below(y))
        return (upto, under) if slope > 0 else (1.0 - under, 1.0 - upto)

    return _Spread(slope * y + intercept, cdfs)
