"""Computing each arm's expected utility, cost and outcome for one batch of rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ccn_tasks.decision.engines.certainty import benefit_bounds, gain_margin
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.goal import Goal, Prospects, means_of
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.predictor import Cells, Predictor

BLOCK = 4096


class Expectations(NamedTuple):
    """A batch's expected values under each arm. `utilities`, `costs` and `open` (eligibility) are (arms, rows)."""

    utilities: np.ndarray
    costs: np.ndarray
    open: np.ndarray
    means: np.ndarray  # (outcomes, arms, rows)
    quantiles: np.ndarray  # (levels, arms, rows), of the first outcome
    supported: np.ndarray  # (arms, rows)

    @property
    def prospects(self) -> Prospects:
        """The utilities, costs and open arms alone, as `Goal.check` takes them."""
        return Prospects(self.utilities, self.costs, self.open)


class Engine(Protocol):
    """The interface for evaluating a goal under a model. Calling an engine returns a batch's `Expectations`."""

    def __call__(self, cells: Cells, columns: Columns) -> Expectations: ...

    def utilities(self, cells: Cells, columns: Columns) -> np.ndarray:
        """Return the expected utilities alone, as (arms, rows), without checking that they are finite."""

    def margin(self, cells: Cells, columns: Columns, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the half-width of a 95% interval for each row's gain in utility from arm `first` over `second`."""

    def benefit(self, cells: Cells, columns: Columns, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return Makarov's lower and upper bounds on Pr(U(first) > U(second)) for each row, as (2, rows)."""


def blocks(
    model: Predictor, cells: Cells, columns: Columns, dose: np.ndarray | None = None
) -> Iterator[tuple[list[Distribution], Columns, np.ndarray]]:
    """Yield each arm's distributions, the columns and the support mask, for successive blocks of a batch's rows.

    A block is small enough to hold every ensemble member's distribution in memory. If each row's `dose` is given, every
    arm gets the first outcome's distribution at that dose, which is the distribution to evaluate.
    """
    size = max(16, min(BLOCK * 2 // len(model.arms), 500_000 // (1 + len(model.support.atoms))))
    for start in range(0, max(len(columns.positions), 1), size):
        rows = slice(start, start + size)
        part = {name: column[rows] for name, column in cells.items()}
        laws, supported = model.laws(part)
        if dose is not None:
            laws = model.laws_at(part, dose[rows])[:1] * len(laws)
        yield [Distribution(law, model.members.share) for law in laws], columns.part(rows), supported


@dataclass(frozen=True)
class PlainEngine:
    """The `Engine` that takes expectations in NumPy, which works for any model and any utility."""

    model: Predictor
    goal: Goal
    levels: Sequence[float] = ()

    def __call__(self, cells: Cells, columns: Columns) -> Expectations:
        parts = []
        for outcomes, part, supported in blocks(self.model, cells, columns):
            means = means_of(outcomes)
            quantiles = [[outcome.quantile(level) for outcome in outcomes] for level in self.levels]
            shape = (len(self.levels), *supported.shape)
            parts.append((*self.goal.as_computed(outcomes, part), means, np.reshape(quantiles, shape), supported))
        return Expectations(*(np.concatenate(pieces, -1) for pieces in zip(*parts, strict=True)))

    def utilities(self, cells: Cells, columns: Columns) -> np.ndarray:
        parts = blocks(self.model, cells, columns)
        return np.hstack([self.goal.unchecked(outcomes, part) for outcomes, part, _ in parts])

    def margin(self, cells: Cells, columns: Columns, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        ensemble = self.model.ensemble
        return np.hstack(
            [
                gain_margin(self.goal, outcomes, part, ensemble.members, first[part.positions], second[part.positions])
                for outcomes, part, _ in blocks(ensemble, cells, columns)
            ]
        )

    def benefit(self, cells: Cells, columns: Columns, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.hstack(
            [
                benefit_bounds(self.goal, outcomes, part, first[part.positions], second[part.positions])
                for outcomes, part, _ in blocks(self.model.ensemble, cells, columns)
            ]
        )
