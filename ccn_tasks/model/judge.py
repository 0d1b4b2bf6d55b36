"""Comparing laws on rows that they never saw."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ccn_tasks.model import losses
from ccn_tasks.model.batches import limits
from ccn_tasks.model.tensors import each_part
from ccn_tasks.outcome.law import Law
from ccn_tasks.regression.rows import Rows

PROBED_ROWS, MOST_DRAWS = 8000, 6  # with fewer rows, each gets several sets of probes
WIDER = 1.2  # than in training, so that a law which is too narrow is found out


@dataclass(frozen=True)
class Judge:
    """Takes the g-loss of single laws, one for each row, all at the same probes."""

    rows: Rows
    probes: losses.Probes
    labels: Tensor

    @classmethod
    def of(cls, laws: Sequence[Law], rows: Rows, seed: int) -> "Judge":
        """The probes come from these laws, and so do the labels past a censored time."""
        support = laws[0].support
        draws = int(np.clip(PROBED_ROWS // len(rows), 1, MOST_DRAWS)) if support.body else 1
        noise = WIDER * losses.probe_noise(np.random.default_rng(seed), draws, len(rows))
        probes = losses.draw_probes(laws, noise)
        y = losses.latent(support, torch.tensor(rows.y))
        return cls(rows, probes, probes.labels(y, limits(support, rows), laws))

    def g(self, law: Law) -> Tensor:
        return losses.g(each_part(law, Tensor.detach), self.probes)

    def by_arm(self, g: Tensor) -> np.ndarray:
        """Each arm's total loss, in about nats."""
        by_row = losses.cross_entropy(g, self.probes, self.labels).mean(0).numpy()
        return np.bincount(self.rows.arm, by_row * self.rows.weight, self.rows.arms)

    def loss(self, law: Law) -> float:
        return float(self.by_arm(self.g(law)).sum())
