"""Sharing one budget among all the parts of a cohort.

A step is one person's move to a dearer arm. Each part writes its steps to disk and returns only histograms of their
cost, so memory stays bounded.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from ccn_tasks.cohorts.parts import Opened
from ccn_tasks.cohorts.spilling import Spill
from ccn_tasks.decision.allocation import Allocator, Histogram, Steps, find_price, left_over

BLOCK = 1 << 22  # bytes of steps that are read back at a time


def allocators(opened: Opened, steps: Callable[[int], Iterable[Steps]], budget: float) -> list[Allocator]:
    """Find the shadow price at which the whole cohort spends `budget`, and return an `Allocator` for each part.

    `steps(at)` yields the possible moves to dearer arms in part number `at`, batch by batch.
    """
    cohort, executor, spill = opened
    first_round = list(executor.map(partial(_spill_steps, spill, steps), range(len(cohort))))
    left = left_over(budget, sum(unavoidable for unavoidable, _ in first_round))

    def refine(prefix: int, shift: int) -> Iterator[Histogram]:
        return executor.map(partial(_read_back, spill, prefix, shift), range(len(cohort)))

    return find_price([histogram for _, histogram in first_round], refine, left)


def _spill_steps(spill: Spill, steps: Callable[[int], Iterable[Steps]], at: int) -> tuple[float, Histogram]:
    """Write part `at`'s steps to a spill file. Return the total cost of its cheapest arms, and the steps' histogram."""
    unavoidable = []

    def written() -> Iterator[np.ndarray]:
        with spill.writer(f"steps-{at}") as file:
            for batch in steps(at):
                unavoidable.append(batch.least.sum())
                payable = batch.payable()
                file.write(payable.tobytes())
                yield payable

    histogram = Histogram.of(written())
    return sum(unavoidable), histogram


def _read_back(spill: Spill, prefix: int, shift: int, at: int) -> Histogram:
    with spill.reader(f"steps-{at}") as file:
        blocks = iter(partial(file.read, BLOCK), b"")
        return Histogram.of((np.frombuffer(block).reshape(-1, 2) for block in blocks), prefix, shift)
