"""Payoffs whose mean is in closed form: sums of L, L ** 2 and exp(k * L), where L is y or, on a log scale, log(y).

That covers variances, exponential utility on the plain scale, and power and log utility on the log scale.
"""

from itertools import product
from typing import Any, NamedTuple

from ccn_tasks.arrays import A, Operand
from ccn_tasks.decision.expressions.language import Inputs, Node, apply, evaluate
from ccn_tasks.outcome.law import Law

MOST_TERMS = 8


class Monomial(NamedTuple):
    """The term Z ** power * exp(rate * Z), where Z is the outcome on the model's standardised (perhaps log) scale."""

    power: int = 0
    rate: float = 0.0


Series = dict[Monomial, Operand]  # each term's coefficient
CONSTANT = Monomial()
LINEAR = Monomial(1)


class _NoSeries(Exception):
    pass


def body_mean(law: Law[A], payoff: Node, columns: Inputs) -> A | None:
    """Return the payoff's mean over the distribution's continuous part, as (members, rows). None if no closed form."""
    try:
        series = _Expansion(law, columns).of(payoff)
    except _NoSeries:
        return None
    if law.support.step or any(term.power > (0 if term.rate else 2) for term in series):
        return None
    total = law.zeros
    for term, coefficient in series.items():
        total = total + coefficient * (1.0 if term == CONSTANT else law.moment(*term))
    return total


class _Expansion:
    def __init__(self, law: Law, columns: Inputs) -> None:
        self.xp = law.xp
        self.support = law.support
        self.columns = columns

    def of(self, node: Node) -> Series:
        if not node.has_y:
            return {CONSTANT: evaluate(self.xp, node, None, self.columns)}
        if node.op == "y":
            latent: Series = {CONSTANT: self.support.centre, LINEAR: self.support.scale}
            return self._exp(latent) if self.support.log else latent
        first, *rest = (self.of(arg) for arg in node.args)
        match node.op:
            case "+" | "-":
                return _sum([*first.items(), *((term, c if node.op == "+" else -c) for term, c in rest[0].items())])
            case "*":
                return _product(first, rest[0])
            case "/" if not node.args[1].has_y:
                return {term: coefficient / rest[0][CONSTANT] for term, coefficient in first.items()}
            case "/":
                return _product(first, self._power(rest[0], -1.0))
            case "**" if not node.args[1].has_y:
                return self._power(first, _number(rest[0][CONSTANT]))
            case "sqrt":
                return self._power(first, 0.5)
            case "exp":
                return self._exp(first)
            case "log":
                rate, coefficient = _exponential(first)
                return {CONSTANT: apply(self.xp, "log", [coefficient]), LINEAR: rate}
        raise _NoSeries

    def _exp(self, series: Series) -> Series:
        if not series.keys() <= {CONSTANT, LINEAR}:
            raise _NoSeries
        exponent = series.get(CONSTANT, 0.0)
        return {Monomial(rate=_number(series.get(LINEAR, 0.0))): apply(self.xp, "exp", [exponent])}

    def _power(self, series: Series, exponent: float) -> Series:
        if exponent == 2:
            return _product(series, series)
        rate, coefficient = _exponential(series)
        return {Monomial(rate=rate * exponent): apply(self.xp, "**", [coefficient, exponent])}


def _sum(terms: list[tuple[Monomial, Operand]]) -> Series:
    series: Series = {}
    for term, coefficient in terms:
        series[term] = series[term] + coefficient if term in series else coefficient
    if len(series) > MOST_TERMS:
        raise _NoSeries
    return series


def _product(left: Series, right: Series) -> Series:
    pairs = product(left.items(), right.items())
    return _sum([(Monomial(a.power + b.power, a.rate + b.rate), c * d) for (a, c), (b, d) in pairs])


def _exponential(series: Series) -> tuple[float, Operand]:
    """Return the rate and the coefficient of a series that is a single exponential, or raise `_NoSeries`."""
    (term, coefficient), *others = series.items()
    if others or term.power:
        raise _NoSeries
    return term.rate, coefficient


def _number(value: Any) -> float:
    """Return a value as a float, or raise `_NoSeries` if it is an array that may differ between rows."""
    if getattr(value, "shape", ()):
        raise _NoSeries
    return float(value)
