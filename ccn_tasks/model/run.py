"""What all of a fit's training shares."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Run:
    """With no `steps`, each network has its own default."""

    steps: int | None = None
    seed: int = 0
    device: str = "cpu"
    progress: Callable[[int], object] = lambda steps: None  # is told of each step
