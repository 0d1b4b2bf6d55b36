"""The settings that every network in one fit shares."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Run:
    """A fit's training steps, seed, device and progress callback. With no `steps`, each network uses its default."""

    steps: int | None = None
    seed: int = 0
    device: str = "cpu"
    progress: Callable[[int], object] = lambda steps: None  # called after each training step
