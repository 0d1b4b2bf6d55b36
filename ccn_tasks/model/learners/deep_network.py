"""A residual network, for large tables."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.base import FoldLearner, Regression, under_each_arm
from ccn_tasks.model.nn.tensors import TORCH, tensor
from ccn_tasks.model.nn.trunk import Size, train_trunk
from ccn_tasks.model.run import Run

LEAST_ROWS = 2500
OWN_SCALE = 0.4  # on each arm's own output, which so learns more slowly than the shared one
HUBER = 2.0  # standard deviations of the target


@dataclass(frozen=True)
class DeepNetwork(FoldLearner):
    """A residual network, for interactions of many features. The arms share one output, and each adds its own."""

    run: Run = field(default_factory=Run)

    def within(self, run: Run) -> Self:
        return replace(self, run=run)

    def suits(self, rows: Rows) -> bool:
        return len(rows) >= LEAST_ROWS

    def fit(self, rows: Rows, relevance: np.ndarray) -> Regression:
        centre = rows.y.mean()
        unit = rows.y.std() + 1e-12
        designs = under_each_arm(rows.arms)
        designs[:, 1:] *= OWN_SCALE
        device = self.run.device
        design, target, weight = (
            tensor(v, device) for v in (designs[rows.arm].T, (rows.y - centre) / unit, rows.weight)
        )

        def loss(outputs: Tensor, batch: Tensor) -> Tensor:
            fitted = (outputs * design[:, batch]).sum(0)
            return (F.huber_loss(fitted, target[batch], reduction="none", delta=HUBER) * weight[batch]).mean()

        size = Size(
            width=64 if len(rows) < 100_000 else 96,
            depth=3,
            curved=24,
            pieces=24,
            steps=int(np.clip(20 * len(rows) ** 0.42, 400, 5000)),
            batch=256 if len(rows) < 100_000 else 1024,
            decay=0.008 * min(1.0, 2000 / len(rows)),
        )
        trunk = train_trunk(rows.x, relevance, designs.shape[1], loss, size, replace(self.run, seed=rows.seed))
        return Regression(lambda x: centre + unit * designs @ trunk.head(TORCH, trunk(TORCH, tensor(x.T))).numpy())
