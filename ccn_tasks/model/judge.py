"""Comparing laws on rows that they never saw."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ccn_tasks.model import losses
from ccn_tasks.model.tensors import each_part
from ccn_tasks.outcome.law import Law
from ccn_tasks.outcome.support import Support
from ccn_tasks.regression.rows import Rows

PROBED_ROWS, MOST_DRAWS = 8000, 6  # with fewer rows, each gets several sets of probes
WIDER = 1.2  # than in training, so that a law which is too narrow is found out
NEAR = 0.025  # an event counts as having come within this share of its time


@dataclass(frozen=True)
class Judge:
    """Takes the g-loss of single laws, one for each row, all at the same probes."""

    rows: Rows
    probes: losses.Probes
    labels: Tensor

    @classmethod
    def of(cls, laws: Sequence[Law], rows: Rows, seed: int) -> "Judge":
        """The probes come from these laws."""
        support = laws[0].support
        if rows.censored is not None:
            return _of_times(support, rows)
        draws = int(np.clip(PROBED_ROWS // len(rows), 1, MOST_DRAWS)) if support.body else 1
        noise = WIDER * losses.probe_noise(np.random.default_rng(seed), draws, len(rows))
        probes = losses.draw_probes(laws, noise)
        y = losses.latent(support, torch.tensor(rows.y))
        return cls(rows, probes, probes.labels(y))

    def g(self, law: Law) -> Tensor:
        return losses.g(each_part(law, Tensor.detach), self.probes)

    def by_arm(self, g: Tensor) -> np.ndarray:
        """Each arm's total loss, in about nats."""
        by_row = losses.cross_entropy(g, self.probes, self.labels).mean(0).numpy()
        return np.bincount(self.rows.arm, by_row * self.rows.weight, self.rows.arms)

    def loss(self, law: Law) -> float:
        return float(self.by_arm(self.g(law)).sum())


class TimeJudge(Judge):
    """Takes the log loss of censored times, from g at the two ends of the span in which each is known to lie.

    The g-loss would need labels past a censored time. Made by the laws under judgement, those favour their average.
    The `labels` here say whether each span has a start, and whether it has an end.
    """

    def by_arm(self, g: Tensor) -> np.ndarray:
        (before, upto), (starts, ends) = g[0], self.labels
        chance = torch.where(ends, upto, 1.0) - torch.where(starts, before, 0.0)
        by_row = -chance.clamp(min=losses.SURE).log().numpy()
        return np.bincount(self.rows.arm, by_row * self.rows.weight, self.rows.arms)


def _of_times(support: Support, rows: Rows) -> TimeJudge:
    assert rows.censored is not None
    seen = np.isnan(rows.censored)
    margin = np.maximum(NEAR * rows.y, (support.step or 0.0) / 2)
    ends = np.stack([np.where(seen, rows.y - margin, rows.censored), rows.y + margin]).clip(0)
    probes = losses.probes_at(support, losses.latent(support, torch.tensor(ends))[None], torch.ones(()))
    return TimeJudge(rows, probes, torch.tensor(np.stack([~seen | (rows.y > 0), seen])))
