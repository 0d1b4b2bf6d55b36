"""Spending a budget, as a multiple-choice knapsack.

Each row moves along the upper convex hull of its arms' costs and utilities, and the steps with the most utility per
unit of cost are paid for first. This is the greedy method for the linear relaxation (Sinha and Zoltners, 1979).
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ccn_tasks.errors import InputError

RADIX = 1 << 16
SHIFTS = (48, 32, 16, 0)  # bit offsets of a float's four 16-bit digits, highest first


class Steps(NamedTuple):
    """Each row's sequence of upgrades from its cheapest arm to dearer ones, along the hull of cost against utility.

    `start` and `least` are (rows,). The other fields are (rows, arms - 1), with zero slope and cost after the last
    step.
    """

    start: np.ndarray
    least: np.ndarray  # the cost of the starting arm
    arm: np.ndarray
    slope: np.ndarray  # utility gained per unit of cost
    cost: np.ndarray

    def payable(self) -> np.ndarray:
        """Return the slope and the cost of each step whose cost is positive, as (steps, 2)."""
        paid = self.cost > 0
        return np.column_stack([self.slope[paid], self.cost[paid]])


def hull(utilities: np.ndarray, costs: np.ndarray, open: np.ndarray | None = None, *, only_gains: bool = True) -> Steps:
    """Return each row's upgrades along the upper convex hull of cost against utility, from (arms, rows) arrays.

    If `only_gains` is false, steps that lose utility are included too, up to the dearest open arm.
    """
    rows = np.arange(utilities.shape[1])
    if open is not None:
        costs = np.where(open, costs, np.inf)
    start = here = np.where(costs == costs.min(0), utilities, -np.inf).argmax(0)
    arms = []
    slopes = []
    extras = []
    ceiling = np.full(len(rows), np.inf)
    for _ in range(len(utilities) - 1):
        extra = costs - costs[here, rows]
        dearer = (extra > 0) & (extra < np.inf)
        slope = np.where(dearer, (utilities - utilities[here, rows]) / np.where(dearer, extra, 1), -np.inf)
        best = slope.argmax(0)
        ceiling = np.minimum(ceiling, slope[best, rows])
        climbs = ceiling > (0 if only_gains else -np.inf)
        here = np.where(climbs, best, here)
        arms.append(here)
        slopes.append(np.where(climbs, ceiling, 0))
        extras.append(np.where(climbs, extra[best, rows], 0))
    return Steps(start, costs[start, rows], *(np.column_stack(parts) for parts in (arms, slopes, extras)))


def left_over(budget: float, unavoidable: float) -> float:
    """Return the budget less the `unavoidable` cost of every row's cheapest arm. Raise InputError if it is negative."""
    if (left := budget * (1 + 1e-12) - unavoidable) < 0:
        raise InputError(f"The budget must cover the cheapest arms, {unavoidable:g} in all, but it is {budget:g}.")
    return left


class Histogram(NamedTuple):
    """The total cost of steps, grouped by one 16-bit digit of their slopes. Only the digits that occur are listed."""

    digits: np.ndarray
    costs: np.ndarray

    @classmethod
    def of(cls, blocks: Iterable[np.ndarray], prefix: int = 0, shift: int = SHIFTS[0]) -> "Histogram":
        """Sum the costs in `Steps.payable` blocks by the digit at `shift`, for slopes with higher bits `prefix`."""
        costs = np.zeros(RADIX)
        for block in blocks:
            slope, cost = block.T
            bits = np.ascontiguousarray(slope).view(np.int64) >> shift
            near = bits >> 16 == prefix
            costs += np.bincount(bits[near] & (RADIX - 1), cost[near], RADIX)
        digits = np.flatnonzero(costs)
        return cls(digits, costs[digits])


@dataclass(frozen=True)
class Allocator:
    """A rule for spending a budget: buy every step whose slope exceeds `price`, and spend `left` on ties with it."""

    price: float
    left: float

    @classmethod
    def of(cls, steps: Steps, budget: float) -> "Allocator":
        """Return the allocator that spends `budget` on these steps, for a cohort that is all in memory."""
        blocks = [steps.payable()]
        left = left_over(budget, steps.least.sum())
        (allocator,) = find_price([Histogram.of(blocks)], lambda *digit: [Histogram.of(blocks, *digit)], left)
        return allocator

    def assign(self, steps: Steps, unforced: Steps | None = None) -> np.ndarray:
        """Return each row's arm index. Ties at the price go to the first rows, so use `after` for the next batch.

        `unforced` is for batches in which some rows were randomised, and so have no payable `steps`. It holds the steps
        without randomisation. Such a row gets the arm that it would have had with those, all other rows being as they
        are.
        """
        unforced = unforced or steps
        tied = (steps.slope == self.price) & (unforced.cost > 0)
        spent = np.where(tied, steps.cost, 0).cumsum().reshape(tied.shape)
        spent += np.where(tied, unforced.cost - steps.cost, 0).cumsum(1) - (steps.least - unforced.least)[:, None]
        taken = ((steps.slope > self.price) | (tied & (spent <= self.left))).sum(1)
        return np.column_stack([steps.start, steps.arm])[np.arange(len(taken)), taken]

    def after(self, steps: Steps) -> "Allocator":
        """Return the allocator for the next batch, with the cost of this batch's tied steps taken from `left`."""
        return Allocator(self.price, self.left - steps.cost[(steps.slope == self.price) & (steps.cost > 0)].sum())


def find_price(
    first: Sequence[Histogram], refine: Callable[[int, int], Iterable[Histogram]], left: float
) -> list[Allocator]:
    """Find the shadow price exactly, by radix selection, and return an allocator for each part of the cohort.

    Positive floats sort as their bits do, so each round of histograms fixes one digit of the price. `first` has each
    part's histogram of the highest digit, and `refine(prefix, shift)` gives each part's histogram of a later one.
    """
    if sum(part.costs.sum() for part in first) <= left:
        return [Allocator(0.0, 0.0) for _ in first]
    prefix = 0
    parts: Iterable[Histogram] = first
    for shift in SHIFTS:
        if shift != SHIFTS[0]:
            parts = refine(prefix, shift)
        if shift == SHIFTS[-1]:
            parts = list(parts)  # read again below, for the ties
        costs = np.zeros(RADIX)
        for part in parts:
            costs[part.digits] += part.costs
        from_top = np.append(costs[::-1].cumsum()[::-1], 0)
        digit = max(int((from_top > left).sum()) - 1, 0)
        left -= from_top[digit + 1]
        prefix = prefix << 16 | digit
    price = float(np.array(prefix, np.int64).view(np.float64))
    allocators = []
    for part in parts:
        allocators.append(Allocator(price, left))
        left -= part.costs[part.digits == digit].sum()
    return allocators


def choose(
    utilities: np.ndarray, costs: np.ndarray | None, budget: float | None, open: np.ndarray | None = None
) -> np.ndarray:
    """Return each row's arm index, for a cohort in memory: its best open arm, subject to any budget for the costs."""
    if costs is None or budget is None:
        return top_two(utilities, open, costs)[0]
    steps = hull(utilities, costs, open)
    return Allocator.of(steps, budget).assign(steps)


def top_two(
    utilities: np.ndarray, open: np.ndarray | None = None, costs: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's best open arm, its runner-up, and the difference between their utilities.

    A tie goes to the cheaper arm, and then to the earlier one. If only one arm is open, it is its own runner-up.
    """
    if costs is not None and not (costs[:-1] <= costs[1:]).all():  # otherwise the earlier arm is never the dearer
        best, second, gain = top_two(utilities, open)
        if len(tied := np.flatnonzero(gain == 0)):
            equal = (utilities[:, tied] == utilities[best[tied], tied]) & (True if open is None else open[:, tied])
            cheapest = np.where(equal, np.broadcast_to(costs, utilities.shape)[:, tied], np.inf).argmin(0)
            second[tied] = np.where(cheapest == best[tied], second[tied], best[tied])
            best[tied] = cheapest
        return best, second, gain
    if open is not None and not open.all():
        best, second, gain = top_two(np.where(open, utilities, -np.inf))
        alone = np.isinf(gain)
        return best, np.where(alone, best, second), np.where(alone, 0.0, gain)
    if len(utilities) == 2:
        best = (utilities[1] > utilities[0]).astype(int)
        return best, 1 - best, np.abs(utilities[1] - utilities[0])
    rows = np.arange(utilities.shape[1])
    others = np.fmax(utilities, -np.inf)  # NaN comes last
    best = _first_highest(others)
    others[best, rows] = -np.inf
    second = _first_highest(others)
    return best, second, utilities[best, rows] - others[second, rows]


def _first_highest(table: np.ndarray) -> np.ndarray:
    """Return `table.argmax(0)` for a table with no NaN. NumPy's own is several times slower along the first axis."""
    last = len(table) - 1
    countdown = np.arange(last, -1, -1).astype(np.min_scalar_type(last))[:, None]
    return last - ((table == table.max(0)) * countdown).max(0).astype(int)
