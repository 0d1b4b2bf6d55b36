"""Spending a budget: each row climbs the upper hull of its arms' costs and utilities, steepest steps first."""

import tempfile
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ccn_tasks.errors import InputError


class Steps(NamedTuple):
    """Each row starts at its cheapest arm. The other fields are (rows, arms - 1), with zeros past a row's last step."""

    start: np.ndarray
    least: np.ndarray  # what the start costs
    arm: np.ndarray
    slope: np.ndarray  # utility gained per unit of cost
    cost: np.ndarray


def hull(utilities: np.ndarray, costs: np.ndarray, open: np.ndarray | None = None, *, only_gains: bool = True) -> Steps:
    """From (arms, rows) arrays. Without `only_gains` the climb goes on to the dearest open arm, downhill too."""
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
    """What the budget leaves once every row has its cheapest arm."""
    if (left := budget * (1 + 1e-12) - unavoidable) < 0:
        raise InputError(f"The budget must cover the cheapest arms, {unavoidable:g} in all, but it is {budget:g}.")
    return left


class Allocator:
    """Finds the shadow price in one pass over a cohort's batches. `assign` then takes the same batches, in order.

    Steps wait in a temporary file, so memory does not grow with the cohort.
    """

    def __init__(self, batches: Iterable[Steps], budget: float) -> None:
        with tempfile.TemporaryFile() as spill:
            unavoidable = 0.0
            for steps in batches:
                unavoidable += steps.least.sum()
                spill.write(np.column_stack([steps.slope[steps.cost > 0], steps.cost[steps.cost > 0]]).tobytes())
            self.left = left_over(budget, unavoidable)
            # Positive floats sort as their bits do, so four histograms of 16 bits each pin the price exactly.
            prefix = 0
            for shift in (48, 32, 16, 0):
                spill.seek(0)
                spend = np.zeros(1 << 16)
                while block := spill.read(1 << 22):
                    slope, cost = np.frombuffer(block).reshape(-1, 2).T
                    bits = np.ascontiguousarray(slope).view(np.int64) >> shift
                    near = bits >> 16 == prefix
                    spend += np.bincount(bits[near] & 0xFFFF, cost[near], 1 << 16)
                from_top = np.append(spend[::-1].cumsum()[::-1], 0)
                digit = max(int((from_top > self.left).sum()) - 1, 0)
                self.left -= from_top[digit + 1]
                prefix = prefix << 16 | digit
        self.price = float(np.array(prefix, np.int64).view(np.float64))

    def assign(self, steps: Steps) -> np.ndarray:
        """Each row's arm. Steps that are exactly at the price are taken in row order while the budget lasts."""
        tied = (steps.slope == self.price) & (steps.cost > 0)
        spent = np.where(tied, steps.cost, 0).cumsum().reshape(tied.shape)
        taken = ((steps.slope > self.price) | (tied & (spent <= self.left))).sum(1)
        self.left -= steps.cost[tied].sum()
        return np.column_stack([steps.start, steps.arm])[np.arange(len(taken)), taken]


def choose(
    utilities: np.ndarray, costs: np.ndarray | None, budget: float | None, open: np.ndarray | None = None
) -> np.ndarray:
    """The best open arm for each row of a cohort that is all in memory."""
    if costs is None or budget is None:
        return top_two(utilities, open, costs)[0]
    steps = hull(utilities, costs, open)
    return Allocator([steps], budget).assign(steps)


def top_two(
    utilities: np.ndarray, open: np.ndarray | None = None, costs: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The best open arm, the runner-up, and the gap between them.

    Of equals, the cheaper arm wins, and then the earlier. An arm that is the only one open is its own runner-up.
    """
    if costs is not None:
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
    (best, second) = np.argsort(-utilities, 0, kind="stable")[:2]
    return best, second, utilities[best, rows] - utilities[second, rows]
