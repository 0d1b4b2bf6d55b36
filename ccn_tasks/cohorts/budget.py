"""One budget for all the parts of a cohort. Each part spills its steps, and sends only histograms of their cost."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from ccn_tasks.cohorts.parts import Opened
from ccn_tasks.cohorts.spilling import Spill
from ccn_tasks.decision.allocation import Allocator, Histogram, Steps, find_price, left_over

BLOCK = 1 << 22  # bytes of steps that are read back at a time


def allocators(opened: Opened, steps: Callable[[int], Iterable[Steps]], budget: float) -> list[Allocator]:
    """An allocator for each part, at the whole cohort's shadow price. `steps` gives a part's steps, batch by batch."""
    cohort, executor, spill = opened
    first_round = list(executor.map(partial(_spill_steps, spill, steps), range(len(cohort))))
    left = left_over(budget, sum(unavoidable for unavoidable, _ in first_round))

    def refine(prefix: int, shift: int) -> Iterator[Histogram]:
        return executor.map(partial(_read_back, spill, prefix, shift), range(len(cohort)))

    return find_price([histogram for _, histogram in first_round], refine, left)


def _spill_steps(spill: Spill, steps: Callable[[int], Iterable[Steps]], at: int) -> tuple[float, Histogram]:
    """What a part's cheapest arms cost, and its first histogram."""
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
