"""A criterion turns one person's distribution into a number: a mean, a measure of risk, or a mix of those.

CVaR is computed in the form of Rockafellar and Uryasev (2000).
"""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from ccn_tasks.arrays import NUMPY, A, Array
from ccn_tasks.decision.engines import joint
from ccn_tasks.decision.engines.expectation import Payoff, expected, nodes_needed, payoff_at
from ccn_tasks.decision.engines.pieces import Pieces, direction, parts_in
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.expressions.language import (
    Expression,
    Inputs,
    Label,
    Node,
    Outcomes,
    call,
    evaluate,
    first_outcome,
)
from ccn_tasks.decision.expressions.scope import Scope
from ccn_tasks.errors import InputError, private, quote
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.law import Law

WINDOW = 0.25  # half-width of the window in a quantile's influence function, as a share of the nearer tail
WIDEST = 64.0  # bisection for a payoff's quantile starts from this bound on its asinh
HALVINGS = 54  # bisection steps, which narrow that range to 1e-14


class Criterion:
    """A utility, a cost or an eligibility test, given as an expression or a Python function.

    Its *payoff* is a function of the outcomes. If the payoff holds no *statistic* (a call of `mean`, `std`, `quantile`,
    `cvar` or `prob`), the criterion is the payoff's mean.

    >>> from ccn_tasks.outcome.support import Support
    >>> coin = Law(NUMPY, Support(0, 1, atoms=(0.0, 10.0), body=False), None, None, None, np.full((1, 2, 1), 0.5))
    >>> for text in ["y", "min(y, 4)", "prob(y > 3)", "mean(y) - 0.5 * std(y)", "cvar(y, 0.8)"]:
    ...     print(text, "is", Criterion(text).value(coin, {}).item())
    y is 5.0
    min(y, 4) is 2.0
    prob(y > 3) is 0.5
    mean(y) - 0.5 * std(y) is 2.5
    cvar(y, 0.8) is 3.75
    """

    def __init__(self, given: str | float | Callable, scope: Scope | None = None) -> None:
        self.source = _Function(given, scope) if callable(given) else Expression(str(given), scope)
        self.payoff: Payoff = self.source.tree if isinstance(self.source, Expression) else self.source
        self.statistics = self.payoff.statistics if isinstance(self.payoff, Node) else []
        self.inputs: list[str | Label] = self.payoff.inputs if isinstance(self.payoff, Node) else []
        self.outcomes = self.payoff.outcomes if isinstance(self.payoff, Node) else [0]
        self.has_y = bool(self.outcomes)

    def __str__(self) -> str:
        return str(self.source)

    @cached_property
    def work(self) -> int:
        """The rough number of values held in memory for each mixture component and row during an evaluation."""
        payoffs: list[Payoff] = [call("**", s.args[0], 2.0) if s.op == "std" else s.args[0] for s in self.statistics]
        is_joint = any(each.op != "mean" and len(each.outcomes) > 1 for each in self.statistics)
        return max(joint.WORK * is_joint, *map(nodes_needed, payoffs or [self.payoff]))

    @cached_property
    def total_payoff(self) -> Payoff:
        """The payoff itself if it has no statistics, and otherwise the sum of the statistics' arguments."""
        if not self.statistics:
            return self.payoff
        return reduce(partial(call, "+"), [each.args[0] for each in self.statistics])

    def nodes(self, outcome: Distribution, columns: Inputs, count: int) -> tuple[Outcomes, np.ndarray]:
        """Return a grid of values of the outcomes that the criterion reads, and their masses, as (nodes, rows)."""
        if len(self.outcomes) <= 1:
            return outcome.margin(max(self.outcomes, default=0)).nodes(count)
        assert isinstance(self.total_payoff, Node)
        with np.errstate(all="ignore"):
            y, masses = joint.nodes(outcome.law, self.total_payoff, columns, max(joint.LEVELS, count // 4))
        shape = (math.prod(masses.shape[:-1]), -1)
        return {at: np.broadcast_to(each, masses.shape).reshape(shape) for at, each in y.items()}, masses.reshape(shape)

    def value(self, law: Law[A], columns: Inputs) -> A:
        """Return the criterion's value for each row, as (1, rows), under the distribution `law`.

        The law must have one ensemble member. If the criterion has no statistic, it may have any number of members.
        """
        if not self.has_y and not self.statistics:
            return payoff_at(law.xp, self.payoff, None, columns) + law.zeros
        if not self.statistics:
            return expected(law, self.payoff, columns)
        return self._mixed(law, {each: _statistic(law, each, columns) for each in self.statistics}, columns) + law.zeros

    def sure(self, y: Outcomes | None, columns: Inputs) -> np.ndarray:
        """Return the criterion's value if the outcome were certain to be `y`, so that any `std` is 0."""
        return payoff_at(NUMPY, self.sure_tree if self.statistics else self.payoff, y, columns)

    @property
    def sure_tree(self) -> Node:
        """The expression for an outcome that is certain: each statistic is its argument, and a `std` is 0."""
        assert isinstance(self.payoff, Node)
        return self.payoff.with_statistics(lambda each: Node("number", value=0.0) if each.op == "std" else each.args[0])

    def observed(self, law: Law, y: Outcomes, columns: Inputs) -> np.ndarray:
        """Return the predicted criterion plus its influence function at `y`. For a mean, that is the payoff of `y`.

        The result's mean under the true distribution is the true criterion, up to a term of second order in the model's
        error.
        """
        return payoff_at(NUMPY, self._linearised(law, columns), y, columns)

    def on_nodes(self, y: Outcomes, masses: np.ndarray, columns: Inputs) -> np.ndarray:
        """Return each row's criterion under a discrete distribution: the fine grid `y`, as (nodes, rows), and `masses`.

        Quantiles are interpolated, so a jump is spread over the gap between two nodes.
        """
        masses = np.broadcast_to(masses, first_outcome(y).shape)
        if not self.statistics:
            return (masses * payoff_at(NUMPY, self.payoff, y, columns)).sum(0)
        assert isinstance(self.payoff, Node)
        tree = self.payoff.with_statistics(lambda each: Node("given", value=_on_nodes(each, y, masses, columns)))
        return evaluate(NUMPY, tree, None, columns)

    def variance(self, members: Law[A], share: np.ndarray, columns: Inputs) -> A:
        """Return the approximate variance of `observed`, as (1, rows), under the members mixed by weights `share`."""
        members = replace(members, coarse=True)
        weights = members.xp.constant(share[None])
        observed = self._linearised(members.pooled(share), columns)
        mean = (weights @ expected(members, observed, columns))[0]

        def by_function(y: np.ndarray, columns: Inputs) -> np.ndarray:
            return (payoff_at(NUMPY, observed, y, columns) - mean) ** 2

        squared = call("*", *[call("-", observed, mean)] * 2) if isinstance(observed, Node) else by_function
        return members.xp.maximum(weights @ expected(members, squared, columns), 0.0)

    def _linearised(self, law: Law, columns: Inputs) -> Payoff:
        if not self.statistics:
            return self.payoff
        xp = law.xp
        predicted = {each: _statistic(law, each, columns) for each in self.statistics}
        centre = self._mixed(law, predicted, columns)
        total = Node("given", value=centre)
        for each, value in predicted.items():
            nudge = 1e-6 * (xp.abs(value) + 1e-3 * xp.abs(centre)) + 1e-12
            up, down = (
                (self._mixed(law, predicted | {each: value + side}, columns) - centre) / side
                for side in (nudge, -nudge)
            )
            # Of the two one-sided slopes, the smaller does not straddle a jump.
            slope = xp.where(xp.abs(down) < xp.abs(up), down, up)
            total = call("+", total, call("*", slope, _influence(law, each, value, columns)))
        return total

    def landmarks(self, law: Law, columns: Inputs, outcome: int = 0) -> list[float]:
        """Return, for a single row, the outcome values at which the criterion jumps, bends, or cuts off a tail."""
        marks: list[Any] = []
        payoffs: list[Payoff] = [each.args[0] for each in self.statistics]
        with np.errstate(all="ignore"):
            for payoff in payoffs or [self.payoff]:
                for part in parts_in(payoff, outcome) if isinstance(payoff, Node) else []:
                    marks += Pieces(NUMPY, part, columns).breaks
            for payoff, level in (each.args for each in self.statistics if len(each.args) == 2):
                if payoff.outcomes == [outcome] and (slope := direction(payoff)) is not None:
                    marks.append(_tail(law, outcome, slope, evaluate(NUMPY, level, None, columns), columns)[0])
        return [float(np.squeeze(each)) for each in marks]

    def _mixed(self, law: Law[A], statistics: dict[Node, Array], columns: Inputs) -> A:
        assert isinstance(self.payoff, Node)
        tree = self.payoff.with_statistics(lambda each: Node("given", value=statistics[each]))
        return evaluate(law.xp, tree, None, columns)


def _statistic(law: Law, statistic: Node, columns: Inputs) -> Array:
    """Return each row's value of one `mean`, `std`, `quantile` or `cvar` call."""
    xp = law.xp
    payoff = statistic.args[0]
    if statistic.op == "mean":
        return expected(law, payoff, columns)[0]
    if statistic.op == "std":
        away = call("-", payoff, expected(law, payoff, columns)[0])
        return xp.sqrt(xp.maximum(expected(law, call("*", away, away), columns)[0], 0.0))
    level = evaluate(xp, statistic.args[1], None, columns)
    cut = (_cvar if statistic.op == "cvar" else _quantile)(law, payoff, level, columns)
    if not statistic.args[1].is_personal:
        return cut
    return xp.where((level > 0.0) & (level <= 1.0 if statistic.op == "cvar" else level < 1.0), cut, np.nan)


def _on_nodes(statistic: Node, y: Outcomes, masses: np.ndarray, columns: Inputs) -> np.ndarray:
    payoffs = np.broadcast_to(evaluate(NUMPY, statistic.args[0], y, columns), masses.shape)
    mean = (masses * payoffs).sum(0)
    if statistic.op == "mean":
        return mean
    if statistic.op == "std":
        return np.sqrt((masses * (payoffs - mean) ** 2).sum(0))
    level = evaluate(NUMPY, statistic.args[1], None, columns)
    order = np.argsort(payoffs, 0, kind="stable")
    payoffs = np.take_along_axis(payoffs, order, 0)
    masses = np.take_along_axis(masses, order, 0)
    middles = masses.cumsum(0) - masses / 2
    climbed = np.clip((level - middles[:-1]) / np.diff(middles, axis=0), 0, 1)
    cut = payoffs[0] + (climbed * np.diff(payoffs, axis=0)).sum(0)
    return cut - (masses * np.maximum(cut - payoffs, 0)).sum(0) / level if statistic.op == "cvar" else cut


def _cvar(law: Law, payoff: Node, level: Array, columns: Inputs) -> Array:
    """Return each row's CVaR in Rockafellar and Uryasev's form, which splits a point mass that straddles the level."""
    if len(payoff.outcomes) > 1:
        payoffs = joint.Payoffs.of(law, payoff, columns)
        cut = payoffs.quantile(level)
        return cut - payoffs.shortfall(cut) / level
    cut, in_tail = _lower_tail(law, payoff, level, columns)
    return cut - expected(law, call("*", call("-", cut, payoff), in_tail), columns)[0] / level


def _quantile(law: Law, payoff: Node, level: Array, columns: Inputs) -> Array:
    if len(payoff.outcomes) > 1:  # unlike a mean, a quantile is off by as much as the nodes lie apart
        return joint.Payoffs.of(law, payoff, columns, 2 * joint.LEVELS).quantile(level)
    return _lower_tail(law, payoff, level, columns)[0]


def _lower_tail(law: Law, payoff: Node, level: Array, columns: Inputs) -> tuple[Array, Node]:
    """Return the quantile of a payoff of one outcome, and a test that is true below it and false above it."""
    xp = law.xp
    slope = direction(payoff)
    if slope is None:
        cut = _by_bisection(law, payoff, level, columns)
        return cut, call("<", payoff, cut)
    y, in_tail = _tail(law, max(payoff.outcomes, default=0), slope, level, columns)
    return evaluate(xp, payoff, y, columns) + law.zeros[0], in_tail


def _tail(law: Law, outcome: int, slope: Node, level: Array, columns: Inputs) -> tuple[Array, Node]:
    """Return the outcome at which a monotone payoff's worst `level` share ends, and a test for being in that tail."""
    falls = evaluate(law.xp, call("<", slope, 0.0), None, columns)
    y = law.margin(outcome).quantile(level + falls * (1 + 2e-12 - 2 * level) + law.zeros)[0]
    return y, call("<", call("*", call("-", Node("y", value=outcome), y), 1 - 2 * falls), 0.0)


def _by_bisection(law: Law, payoff: Node, level: Array, columns: Inputs) -> Array:
    xp = law.xp

    def sinh(u: Array) -> Array:
        return 0.5 * (xp.exp(u) - xp.exp(-u))

    def halve(high: Array, width: Array) -> tuple[Array, list[Array]]:
        reached = expected(law, call("<=", payoff, sinh(high - width)), columns)[0] - level
        # Where the payoff is undefined, so is the answer.
        return width > 0.0, [high - width * xp.double(reached >= -1e-12) + 0.0 * reached, 0.5 * width]

    start = law.zeros[0] + WIDEST
    return sinh(xp.iterate(halve, [start, start], HALVINGS)[0])


def _influence(law: Law, statistic: Node, value: Array, columns: Inputs) -> Node:
    """Return the statistic's influence function as a tree in y: how a little more mass at y would move it."""
    xp = law.xp
    payoff = statistic.args[0]
    if statistic.op == "mean":
        return call("-", payoff, value)
    if statistic.op == "std":
        mean = expected(law, payoff, columns)[0]
        excess = call("-", call("**", call("-", payoff, mean), 2.0), value * value)
        return call("*", excess, xp.where(value > 1e-12 * xp.abs(mean), 0.5 / value, 0.0))
    level = evaluate(xp, statistic.args[1], None, columns) + law.zeros[0]
    if statistic.op == "cvar":
        cut = _quantile(law, payoff, level, columns)
        return call("-", cut - value, call("/", call("max", call("-", cut, payoff), 0.0), level))
    reach = WINDOW * xp.minimum(level, 1 - level)
    low, high = (_quantile(law, payoff, level + side, columns) for side in (-reach, reach))
    # Use the influence function of the window's mean quantile, which is right on either side of a jump.
    clipped = call("-", call("min", call("max", payoff, low), high), value)
    return call("/", call("-", clipped, expected(law, clipped, columns)[0]), 2 * reach)


@dataclass(frozen=True)
class _AtDose(Mapping[str | Label, np.ndarray]):
    """The columns passed to a Python utility. As in an expression, the treatment's name gives the candidate dose."""

    columns: Columns
    scope: Scope

    def __getitem__(self, name: str | Label) -> np.ndarray:
        if self.scope.arm is None or isinstance(name, Label) or not self.scope.is_dose(name):
            return self.columns[name]
        return np.full(len(self.columns.positions), float(self.scope.known.arms.values[self.scope.arm]))

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def __len__(self) -> int:
        return len(self.columns)


class _Function:
    """A user's vectorised Python function of y, or of y and the columns, wrapped as a payoff."""

    def __init__(self, function: Callable, scope: Scope | None) -> None:
        self.function = function
        self.scope = scope
        if isinstance(function, np.ufunc):
            self.takes_columns = False
        else:
            parameters = inspect.signature(function).parameters.values()
            self.takes_columns = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) > 1

    def __call__(self, y: np.ndarray, columns: Columns) -> np.ndarray:
        """Apply the function to `y`, and raise InputError if a spot check shows that it is not elementwise.

        A few values are recomputed alone and compared. The function is given an (outcomes, rows) array, so that no axis
        of length one can hide a reduction.
        """
        shape = (*y.shape[:-1], len(columns.positions))
        y = np.broadcast_to(y, shape).reshape(math.prod(shape[:-1]), shape[-1])
        values = self._apply(y, columns)
        for flat in {int(y.argmin()), int(y.argmax()), y.size // 3, y.size - 1} if y.size else ():
            place = np.unravel_index(flat, y.shape)
            one = tuple(slice(at, at + 1) for at in place)
            if not np.allclose(self._apply(y[one], columns.part(one[-1])), values[place], 1e-5, 1e-12, equal_nan=True):
                raise self._refusal("its value at one outcome depends on the others")
        return values.reshape(shape)

    def __str__(self) -> str:
        return getattr(self.function, "__name__", "function")

    def _apply(self, y: np.ndarray, columns: Columns) -> np.ndarray:
        read = _AtDose(columns, self.scope) if self.scope and self.scope.known.arms.doses else columns
        try:
            values = self.function(y.copy(), read) if self.takes_columns else self.function(y.copy())
            return np.broadcast_to(np.asarray(values, dtype=np.float64), y.shape)
        except InputError:
            raise
        except (TypeError, ValueError, IndexError) as error:
            raise self._refusal(f"it fails on an array ({private(error)})") from error

    def _refusal(self, why: str) -> InputError:
        return InputError(
            f"The function {quote(self)} must be elementwise, but {why}. Take each person's values from its second "
            'argument, and write a statistic as an expression, such as "mean(y) - std(y)".'
        )
