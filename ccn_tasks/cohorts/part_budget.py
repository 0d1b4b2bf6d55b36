"""One budget for a cohort whose steps lie with many workers.

The workers send what their steps cost by slope, rounded down. The shadow price of those sums is the rounded price of
the steps, so each round looks closer at one slope alone, until nothing is rounded.
"""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from functools import partial
from itertools import pairwise

import numpy as np

from ccn_tasks.cohorts.part_output import Staging
from ccn_tasks.cohorts.spreading import Workers
from ccn_tasks.decision.allocation import Allocator, Steps

_SHIFTS = (45, 30, 15, 0)  # the bits of a slope that each round drops, which bounds the sums that a part sends


def allocators(
    steps: Callable[[int], Iterable[Steps]], parts: int, budget: float, workers: Workers, staging: Staging
) -> list[Allocator]:
    """For each part, the cohort's allocator as it would stand once the parts before had been assigned."""

    def first_sums(at: int) -> Steps:
        unavoidable = 0.0
        payable = []
        for batch in steps(at):
            unavoidable += batch.least.sum()
            payable.append(np.stack([batch.slope[batch.cost > 0], batch.cost[batch.cost > 0]]).astype(float))
        staging.save(f"steps-{at}", kept := np.hstack(payable))
        return _sums(kept, _SHIFTS[0], unavoidable)

    def closer_sums(price: float, coarse: int, fine: int, at: int) -> Steps:
        kept = staging.load(f"steps-{at}")
        return _sums(kept[:, _rounded(kept[0], coarse) == price], fine)

    def noted(sums: Iterable[Steps]) -> Iterator[Steps]:
        for each in sums:
            last_round.append(each)
            yield each

    last_round: list[Steps] = []
    allocator = Allocator(workers.each(first_sums, parts), budget)
    for coarse, fine in pairwise(_SHIFTS):
        if not (floor := allocator.price):  # the budget covers every step
            break
        sums = workers.each(partial(closer_sums, floor, coarse, fine), parts)
        allocator = Allocator(sums if fine else noted(sums), max(allocator.left, 0))
        if not allocator.price:  # added in another order, these steps come to no more than is left after all
            allocator.price = float(np.nextafter(floor, 0))
            allocator.left = 0.0
            break
    found = [copy(allocator) for _ in range(parts)]
    spent = 0.0
    for own, sums_of_part in zip(found, last_round, strict=False):
        own.left -= spent
        spent += sums_of_part.cost[sums_of_part.slope == allocator.price].sum()
    return found


def _rounded(slopes: np.ndarray, shift: int) -> np.ndarray:
    """Positive floats sort as their bits do."""
    return (np.ascontiguousarray(slopes).view(np.int64) >> shift << shift).view(np.float64)


def _sums(steps: np.ndarray, shift: int, unavoidable: float = 0.0) -> Steps:
    """From slopes and costs, one step for each rounded slope."""
    slopes, which = np.unique(_rounded(steps[0], shift), return_inverse=True)
    no_arms = np.empty(0, int)
    return Steps(no_arms, np.array([unavoidable]), no_arms, slopes, np.bincount(which, steps[1], len(slopes)))
