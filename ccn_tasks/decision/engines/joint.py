"""The distribution of a payoff of several outcomes, under the copula that joins them.

Each outcome is cut into bins, at the payoff's own jumps and bends and, unless it is flat in between, at quantiles. Two
outcomes take every pair of bins, with its exact mass. More take the bins that fixed draws of the copula fall in.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Generic

import numpy as np

from ccn_tasks.arrays import A, Array, InferenceOps, Operand
from ccn_tasks.decision.engines.pieces import FLAT, Pieces, parts_in
from ccn_tasks.decision.expressions.language import COMPARISONS, Inputs, Node, evaluate
from ccn_tasks.outcome.bins import Bins, binned
from ccn_tasks.outcome.copula import DRAWS, draws, pair_cdf
from ccn_tasks.outcome.law import NEGLIGIBLE, Law

LEVELS = 14  # the number of quantiles at which an outcome is cut into bins
WORK = 512  # values held for each component and row, as `nodes_needed` counts them
HALVINGS = 11  # bisection steps in the search for a quantile


@dataclass(frozen=True)
class Payoffs(Generic[A]):
    """A payoff's discrete distribution: values and masses, each (nodes, rows). Masses are NaN where it is undefined."""

    xp: InferenceOps[A]
    values: A
    masses: A

    @classmethod
    def of(cls, law: Law[A], payoff: Node, columns: Inputs, levels: int = LEVELS) -> "Payoffs[A]":
        """Return the discrete distribution of a payoff of several outcomes, under a law of one ensemble member."""
        xp = law.xp
        y, masses = nodes(law, payoff, columns, levels)
        shape = (math.prod(masses.shape[:-1]), -1)
        values = xp.double(evaluate(xp, payoff, y, columns)).reshape(shape)
        finite = xp.isfinite(values)
        masses = masses.reshape(shape)
        kept = masses * xp.double(finite)
        total = xp.sum(kept, 0)
        factor = xp.where(xp.sum(masses, 0) - total > NEGLIGIBLE, np.nan, 1.0 / total)
        return cls(xp, xp.where(finite, values, 0.0), kept * factor)

    @cached_property
    def mean(self) -> A:
        """The payoff's mean for each row."""
        return self.xp.sum(self.masses * self.values, 0)

    def quantile(self, level: Operand) -> A:
        """Return each row's quantile at `level`, which is one of `values`, by bisection between Cantelli's bounds."""
        xp = self.xp
        away = self.values - self.mean
        scores = xp.single(away * (1.0 / xp.maximum(xp.sqrt(xp.sum(self.masses * away * away, 0)), 1e-300)))
        masses = xp.single(self.masses)
        share = xp.single(xp.clip(0.0 * self.mean + level, 1e-6, 1 - 1e-6))
        high = xp.sqrt(share / (1.0 - share)) + 1e-3
        width = high + xp.sqrt((1.0 - share) / share)
        for _ in range(HALVINGS):
            width = 0.5 * width
            high = high - width * xp.single(xp.sum(masses * xp.single(scores <= high - width), 0) >= share)
        return xp.max(xp.where(scores <= high, self.values, -np.inf), 0) + 0.0 * self.mean

    def shortfall(self, cut: Array) -> A:
        """Return each row's expected shortfall below `cut`: E[max(cut - payoff, 0)]."""
        return self.xp.sum(self.masses * self.xp.maximum(-(self.values - cut), 0.0), 0)


def nodes(law: Law[A], payoff: Node, columns: Inputs, levels: int) -> tuple[dict[int, A], A]:
    """Return a discrete approximation to the joint law of a payoff's outcomes: values by outcome index, and masses.

    The values broadcast to the shape of the masses.
    """
    outcomes = payoff.outcomes
    if len(outcomes) > 2:
        return _drawn(law, payoff, columns, 2 * levels)
    xp = law.xp
    # The second outcome is binned anew within each bin of the first, which helps most if it is continuous.
    first, second = sorted(outcomes, key=lambda at: law.margin(at).support.body)
    tests = [part for part in parts_in(payoff, first, COMPARISONS) if second in part.outcomes]
    at_atoms = [
        test.with_outcome(second, np.float64(atom)) for test in tests for atom in law.margin(second).support.atoms
    ]
    outer = _bins(law.margin(first), parts_in(payoff, first) + at_atoms, columns, levels)
    given = outer.values[:, 0]
    parts = [part.with_outcome(first, given) for part in parts_in(payoff, second, COMPARISONS)]
    # With the same levels as the first, sums of the two would bunch on a few values.
    inner = _bins(law.margin(second), parts, columns, levels + 3 if law.margin(first).support.body else 2 * levels)

    count = given.shape[0]
    correlation = float(law.correlation[first, second])
    u = xp.concatenate([law.zeros, outer.levels[:, 0], law.zeros + 1.0])[None]
    if inner.levels.shape[1] == 1:
        corners = pair_cdf(xp, u, inner.levels, correlation)
        strips = corners[:, 1:] - corners[:, :count]
    else:
        low, high = (pair_cdf(xp, ends, inner.levels, correlation) for ends in (u[:, :count], u[:, 1:]))
        strips = high - low
    whole = u[:, 1:] - u[:, :count]
    masses = xp.concatenate([strips, whole]) - xp.concatenate([0.0 * whole, strips])
    return {first: given, second: inner.values}, xp.maximum(masses, 0.0)


def _drawn(law: Law[A], payoff: Node, columns: Inputs, levels: int) -> tuple[dict[int, A], A]:
    xp = law.xp
    outcomes = payoff.outcomes
    y = {}
    for at, drawn in zip(outcomes, draws(law.correlation[np.ix_(outcomes, outcomes)]), strict=True):
        bins = _bins(law.margin(at), parts_in(payoff, at), columns, levels)
        y[at] = bins.values[0]
        for edge in range(bins.levels.shape[0]):
            y[at] = xp.where(bins.levels[edge] < drawn[:, None], bins.values[edge + 1], y[at])
    return y, law.zeros + np.full((DRAWS, 1), 1 / DRAWS)


def _bins(law: Law[A], parts: list[Node], columns: Inputs, levels: int) -> Bins[A]:
    """Return one outcome's bins, cut at the breaks of `parts`, and at quantiles unless all parts are step functions."""
    pieces = [Pieces(law.xp, part, columns) for part in parts]
    is_flat = all(each.degree == FLAT for each in pieces)
    return binned(law, [edge for each in pieces for edge in each.breaks], 0 if is_flat else levels)
