"""Expected utility: exact where the utility is piecewise linear, and by quadrature elsewhere."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from ccn_tasks.arrays import NUMPY, A, InferenceOps
from ccn_tasks.decision.engines import joint
from ccn_tasks.decision.engines.pieces import CURVED, FLAT, Pieces, is_additive, is_number, is_straight, ordered, terms
from ccn_tasks.decision.engines.series import body_mean
from ccn_tasks.decision.expressions.language import Inputs, Node, Outcomes, apply, evaluate, first_outcome
from ccn_tasks.outcome.law import FARTHEST_STEP, NEGLIGIBLE, REACH, Law
from ccn_tasks.outcome.support import Support

SMOOTH_NODES = 26
ROUGH_NODES = 1024
COARSE_SMOOTH_NODES = 12
COARSE_ROUGH_NODES = 128
COARSE_REACH = 5.0

Payoff = Node | Callable  # a tree of the outcomes that has no statistic, or a Python function of the first


def payoff_at(xp: InferenceOps[A], payoff: Payoff, y: Outcomes | None, columns: Inputs) -> A:
    """Evaluate a payoff (a tree or a Python function) at the outcome values `y`, whose last axis is the rows."""
    if isinstance(payoff, Node):
        return evaluate(xp, payoff, y, columns)
    return payoff(None if y is None else first_outcome(y), columns)


def nodes_needed(payoff: Payoff) -> int:
    """Return roughly how many values `expected` holds in memory for each mixture component and row."""
    if not isinstance(payoff, Node):
        return ROUGH_NODES
    if len(payoff.outcomes) > 1:
        return max(joint.WORK if len(term.outcomes) > 1 else nodes_needed(term) for term in terms(payoff))
    with np.errstate(all="ignore"):
        pieces = Pieces(NUMPY, payoff, dict.fromkeys(payoff.inputs, np.ones(1)))
    return 1 if pieces.degree < CURVED else ROUGH_NODES if pieces.rough else SMOOTH_NODES


def expected(law: Law[A], utility: Payoff, columns: Inputs) -> A:
    """Return E[U(Y)] as (members, rows). It is NaN where the utility is not finite on more than a negligible mass."""
    xp = law.xp
    if isinstance(utility, Node):
        outcomes = utility.outcomes
        if is_straight(utility):
            at_mean = evaluate(xp, utility, {at: law.margin(at).mean() for at in outcomes}, columns)
            return at_mean + 0.0 * at_mean if outcomes else at_mean + law.zeros  # infinity becomes NaN
        if len(outcomes) > 1:
            return _of_several(law, utility, columns)
        law = law.margin(max(outcomes, default=0))
    sums: list[Any] = [0.0, 0.0, 0.0]  # of the utility, the mass where it is finite, and all the mass
    for value, mass, over_nodes in portions(law, utility, columns):
        finite = xp.isfinite(value := xp.double(value))
        for at, part in enumerate((xp.where(finite, value, 0.0) * mass, xp.double(finite) * mass, mass)):
            sums[at] = sums[at] + (xp.sum(part, 1) if over_nodes else part)
    # The masses sum to one only to single precision, which matters for a utility far from zero.
    return xp.where(sums[2] - sums[1] > NEGLIGIBLE, float("nan"), sums[0] / sums[1])


def _of_several(law: Law[A], utility: Node, columns: Inputs) -> A:
    """Return the expected utility of several outcomes: from the marginals for a sum, and else from the joint law."""
    xp = law.xp
    if is_additive(utility):
        total = apply(xp, utility.op, [expected(law, arg, columns) for arg in utility.args])
        return total + 0.0 * total
    members = (law.member(at) for at in range(law.zeros.shape[0]))
    return xp.concatenate([joint.Payoffs.of(member, utility, columns).mean[None] for member in members])


def portions(law: Law[A], utility: Payoff, columns: Inputs) -> Iterator[tuple[A, A, bool]]:
    """Yield (utility, mass, has an axis of nodes) for each part of a distribution. The weighted sum is E[U(Y)]."""
    xp = law.xp
    support = law.support
    pieces = Pieces(xp, utility, columns) if isinstance(utility, Node) else None

    def of_body(y: A) -> A:
        if not support.step:
            return payoff_at(xp, utility, y, columns)
        # Rounding at random averages the utility at the two nearest lattice points.
        floor = xp.floor(y / support.step)
        up = y / support.step - floor
        below, above = (payoff_at(xp, utility, support.on_lattice(floor + k), columns) for k in (0, 1))
        return below * (1 - up) + above * up

    if support.atoms:
        yield payoff_at(xp, utility, law.atoms, columns), xp.double(law.mass), True
    breaks: list[Any] = pieces.breaks if pieces else []
    degree = pieces.degree if pieces else CURVED
    if support.body and support.step and degree == FLAT and isinstance(utility, Node) and not utility.is_personal:
        for value, mass in _levels(law, utility, breaks):
            yield value, mass, False
    elif support.body:
        if degree == CURVED and isinstance(utility, Node) and (mean := body_mean(law, utility, columns)) is not None:
            yield mean, law.probability_below(None), False
            return
        if support.step and breaks:
            nearest = [xp.for_values([b]).floor(b / support.step + 0.5) for b in breaks]
            breaks = ordered(xp, [(k + d) * support.step for k in nearest for d in (-1, 0, 1)])
            degree = max(degree, 1)
        breaks = [b for b in breaks if not is_number(b) or _inside(support, b)]
        edges = [None, *(xp.double(b).reshape((1, -1)) for b in breaks), None]

        @cache
        def below(edge: int) -> tuple[Any, Any]:
            if edge == 0:
                return 0.0, 0.0
            return (law.probability_below(edges[edge]), 0.0) if degree == FLAT else law.below(edges[edge])

        for at, ends in enumerate(pairwise([support.low, *breaks, support.high])):
            start, stop = edges[at : at + 2]
            if degree == CURVED and not _one_step(support, *ends):
                rule = _rule(rough=pieces is None or pieces.rough, coarse=law.coarse)
                values, masses = law.nodes(*rule, start, stop, COARSE_REACH if law.coarse else REACH)
                yield of_body(values), masses, True
                continue
            # A straight utility's mean over an interval is its value at the interval's mean.
            before = below(at)
            after = below(at + 1)
            mass = xp.maximum(after[0] - before[0], 0.0)
            y = xp.constant(support.origin)
            if degree != FLAT:
                y = support.origin + (after[1] - before[1]) / xp.maximum(mass, 1e-30)
            yield of_body(_within(law, y, start, stop)), mass, False


def _one_step(support: Support, start: Any, stop: Any) -> bool:
    """Return whether an interval lies between adjacent lattice points, where random rounding makes a utility linear."""
    if not (support.step and all(isinstance(end, int | float) or is_number(end) for end in (start, stop))):
        return False
    return np.ceil(stop / support.step - 1e-6) - np.floor(start / support.step + 1e-6) <= 1


def _inside(support: Support, y: float) -> bool:
    return (support.low is None or y > support.low) and (support.high is None or y < support.high)


def _levels(law: Law, utility: Node, breaks: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield each value of a step utility that is the same for all rows, and its mass under the body once rounded."""
    xp = law.xp
    support = law.support
    nearest = np.clip(np.round([b / support.step for b in breaks or [np.float64(0)]]), -FARTHEST_STEP, FARTHEST_STEP)
    multiples = np.unique(nearest[:, None] + (-1, 0, 1))
    with np.errstate(all="ignore"):
        values = np.broadcast_to(payoff_at(NUMPY, utility, support.on_lattice(multiples), {}), multiples.shape)
    jumps = np.flatnonzero(values[:-1] != values[1:])
    below = [0.0, *(law.rounded_below(xp.constant([[multiples[at]]])) for at in jumps), law.probability_below(None)]
    for value, (before, after) in zip(values[[*jumps, -1]], pairwise(below), strict=True):
        yield value, xp.maximum(after - before, 0.0)


def _within(law: Law[A], y: A, start: A | None, stop: A | None) -> A:
    """Return `y` clipped to lie strictly inside the interval, so that a comparison at an edge comes out right."""
    xp = law.xp
    support = law.support
    if support.low is not None and start is None:
        start = xp.constant(support.low)
    if support.high is not None and stop is None:
        stop = xp.constant(support.high)
    if start is not None:
        y = xp.maximum(y, start + 1e-12 * xp.abs(start) + support.hair)
    if stop is not None:
        y = xp.minimum(y, stop - 1e-12 * xp.abs(stop) - support.hair)
    return y


@cache
def _rule(rough: bool, coarse: bool) -> tuple[np.ndarray, np.ndarray]:
    if rough:  # even spacing bounds the error at a jump
        count = COARSE_ROUGH_NODES if coarse else ROUGH_NODES
        return (np.arange(count) + 0.5) / count, np.full(count, 1 / count)
    points, weights = np.polynomial.legendre.leggauss(COARSE_SMOOTH_NODES if coarse else SMOOTH_NODES)
    return (points + 1) / 2, weights / 2
