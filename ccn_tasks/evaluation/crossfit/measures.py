"""The per-row quantities that estimands need from held-out rows. Each kind is computed only if an estimand needs it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from ccn_tasks.arrays import NUMPY
from ccn_tasks.decision.engines.certainty import spread_out
from ccn_tasks.decision.goal import Goal, means_of
from ccn_tasks.decision.support import on_open_arms
from ccn_tasks.designs.responses.observation import Exact, Observation
from ccn_tasks.evaluation.crossfit.blocks import Block
from ccn_tasks.evaluation.inference import calibration, tails
from ccn_tasks.evaluation.inference.policy import along
from ccn_tasks.evaluation.inference.remainder import Nodes, PayoffRanks
from ccn_tasks.outcome.copula import pair_cdf
from ccn_tasks.outcome.distributions import Distribution


@dataclass(frozen=True)
class Measure:
    """The base class of per-row quantities for held-out rows. Each field has rows last, and any arms axis first."""

    @classmethod
    def of(cls, block: Block) -> Self:
        """Compute this measure for one block of rows."""
        raise NotImplementedError

    @classmethod
    def joined(cls, parts: Sequence[Self], order: np.ndarray | slice = slice(None)) -> Self:
        """Concatenate several parts along the rows, and put the rows in this `order`."""
        return cls(*(np.concatenate([getattr(part, f.name) for part in parts], -1)[..., order] for f in fields(cls)))


@dataclass(frozen=True)
class Forecasts(Measure):
    """Each row's PIT, CRPS and log score for the first outcome's predicted distribution under the row's own arm."""

    pit: np.ndarray  # (levels, rows), as `Observation.ranks_below` gives them
    crps: np.ndarray
    log_score: np.ndarray

    @classmethod
    def of(cls, block: Block) -> Self:
        return cls(*_scored(block.outcomes, block.arm, block.observation, block.judging.eps, block.rng))


@dataclass(frozen=True)
class Values(Measure):
    """Each row's predicted mean, utility and cost under every arm, and the realised ones under its own arm.

    For a censored time, the realised values are unbiased scores.
    """

    means: np.ndarray
    utilities: np.ndarray
    costs: np.ndarray
    open: np.ndarray
    choosable: np.ndarray  # by our policy: the open arms, less any doses that are unsupported
    supported: np.ndarray
    realised: np.ndarray
    realised_cost: np.ndarray
    y: np.ndarray
    squares: np.ndarray  # the squared residual of y

    @classmethod
    def of(cls, block: Block) -> Self:
        seen = block.seen
        utilities, costs, is_open = block.prospects
        on_offer = block.goal.arms.choosable(NUMPY, block.supported, is_open)
        utility, cost = block.observed
        return cls(
            means=block.means,
            utilities=utilities,
            costs=costs,
            open=is_open,
            choosable=on_offer,
            supported=on_open_arms(block.supported, on_offer),
            realised=seen.mean(utility),
            realised_cost=seen.mean(cost),
            y=seen.mean(seen.values),
            squares=seen.mean((seen.values - along(block.means, block.arm)) ** 2),
        )


@dataclass(frozen=True)
class Cdfs(Measure):
    """Each row's predicted CDF under each arm, on the grid of outcomes."""

    predicted: np.ndarray  # (arms, grid, rows)

    @classmethod
    def of(cls, block: Block) -> Self:
        return cls(block.cdfs)


@dataclass(frozen=True)
class SeenCdf(Measure):
    """Each row's censoring-weighted indicators of being at or below each grid point, for a censored outcome."""

    scores: np.ndarray  # (grid, rows)

    @classmethod
    def of(cls, block: Block) -> Self:
        seen = block.seen
        return cls(np.stack([seen.mean(seen.values <= point) for point in block.judging.grid]).astype(np.float32))


@dataclass(frozen=True)
class UntakenCdfs(Measure):
    """For an offer: the predicted probability of both not taking the treatment and an outcome at most each point."""

    predicted: np.ndarray  # (arms, grid, rows)

    @classmethod
    def of(cls, block: Block) -> Self:
        by_arm = [
            pair_cdf(NUMPY, cdf.astype(float), 1 - outcome.margin(-1).mean(), outcome.law.correlation[0, -1])
            for outcome, cdf in zip(block.outcomes, block.cdfs, strict=True)
        ]
        return cls(np.stack(by_arm).astype(np.float32))


@dataclass(frozen=True)
class Tails(Measure):
    """How far a hidden confounder could move each arm's utility."""

    predicted: np.ndarray  # as `tails.tails` gives them
    tilted: np.ndarray  # (signs, strengths, rows): the row's own residual, as `tails.tilt` weighs it

    @classmethod
    def of(cls, block: Block) -> Self:
        parts = block.outcomes[0].blocks(tails.NODES * len(block.outcomes))
        predicted = np.concatenate([np.stack([tails.tails(*n) for n in cls._nodes(block, rows)]) for rows in parts], -1)
        residuals = cls._residuals(block)
        cuts = predicted[block.arm, :, 0, :, np.arange(len(block.arm))].transpose(1, 2, 0)
        tilted = [
            [
                block.seen.mean(tails.tilt(residuals, cut, strength, sign))
                for cut, strength in zip(side, tails.STRENGTHS, strict=True)
            ]
            for side, sign in zip(cuts, tails.SIGNS, strict=True)
        ]
        return cls(predicted, np.array(tilted))

    @staticmethod
    def _nodes(block: Block, rows: slice) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        return spread_out(block.goal, block.outcomes, block.columns, rows, tails.NODES)

    @staticmethod
    def _residuals(block: Block) -> np.ndarray:
        return block.observed[0] - along(block.prospects.utilities, block.arm)


@dataclass(frozen=True)
class OutcomeTails(Tails):
    """How far a hidden confounder could move each arm's mean of the first outcome."""

    @staticmethod
    def unless_the_utility(goal: Goal) -> type[Tails]:
        """Return the measure with the outcome's tails: `Tails` if the utility is just y, and else `OutcomeTails`."""
        return Tails if all(str(utility) == "y" for utility in goal.utilities) else OutcomeTails

    @staticmethod
    def _nodes(block: Block, rows: slice) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        return [outcome[rows].nodes(tails.NODES) for outcome in block.outcomes]

    @staticmethod
    def _residuals(block: Block) -> np.ndarray:
        return block.seen.values - along(block.means, block.arm)


@dataclass(frozen=True)
class Risk(Measure):
    """Each row's quantiles and payoff PIT, which widen the intervals of a risk-sensitive utility such as a CVaR."""

    nodes: np.ndarray  # each arm's `Nodes.table`
    payoff_pit: np.ndarray  # as `Forecasts.pit`, of the utility's payoff. It has no levels if that reads only y

    @classmethod
    def of(cls, block: Block) -> Self:
        pairs = list(zip(block.goal.utilities, block.outcomes, strict=True))
        if not any(any(utility.outcomes) for utility in block.goal.utilities):
            tables = [Nodes.table(utility, outcome, block.columns) for utility, outcome in pairs]
            return cls(np.stack(tables), np.empty((0, len(block.arm))))
        ranks = [PayoffRanks.of(utility, outcome, block.columns) for utility, outcome in pairs]
        below = [[block.seen.mean(level) for level in each.below(block.values)] for each in ranks]
        return cls(np.stack([each.table for each in ranks]), np.choose(block.arm, np.array(below)))


@dataclass(frozen=True)
class Further(Measure):
    """Predicted means, PIT and CRPS of the outcomes after the first, by outcome. A missing outcome scores zero."""

    means: np.ndarray
    pit: np.ndarray
    crps: np.ndarray

    @classmethod
    def of(cls, block: Block) -> Self:
        further = [y[block.rows] for at, y in block.judging.test.outcomes.items() if at]
        pit = np.zeros((len(further), len(calibration.LEVELS), len(block.arm)), np.float32)
        crps = np.zeros((len(further), len(block.arm)))
        for at, y in enumerate(further):
            if (known := ~np.isnan(y)).any():
                outcomes = [each.margin(at + 1)[known] for each in block.outcomes]
                pit[at][:, known], crps[at, known], _ = _scored(
                    outcomes, block.arm[known], Exact(y[known]), 1.0, block.rng
                )
        return cls(means_of(block.outcomes)[1:], pit, crps)


def measured(blocks: Iterator[Block], kinds: Sequence[type[Measure]]) -> dict[type[Measure], Measure]:
    """Compute each kind of measure on all these blocks' rows, and return them by kind."""
    parts = [[kind.of(block) for kind in kinds] for block in blocks]
    return {kind: kind.joined(own) for kind, own in zip(kinds, zip(*parts, strict=True), strict=True)}


def _scored(
    outcomes: list[Distribution], arm: np.ndarray, observation: Observation, eps: float, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return each row's PIT indicators, CRPS and log score under its own arm, which are the fields of `Forecasts`."""
    by_arm = []
    for at in np.unique(arm):
        outcome = outcomes[at][arm == at]
        seen = observation[arm == at]
        below = seen.ranks_below(outcome, calibration.LEVELS, rng).astype(np.float32)
        by_arm.append((below, seen.crps(outcome), seen.log_score(outcome, eps)))
    order = np.argsort(np.argsort(arm, kind="stable"))
    return [np.concatenate(parts, -1)[..., order] for parts in zip(*by_arm, strict=True)]
