"""Scoring candidate networks on held-out rows."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ccn_tasks.model import losses
from ccn_tasks.model.batches import batches, every_row, probe_noise
from ccn_tasks.model.network import Mixture, Network
from ccn_tasks.regression.rows import Rows


class Judge:
    """Scores candidates by the g-loss of each row under the member that never saw it, all at the same probes."""

    def __init__(self, networks: list[Network], rows: Rows, generator: torch.Generator) -> None:
        self.rows, self.support = rows, networks[0].support
        self.repeats = int(np.clip(8000 // len(rows), 1, 6))  # more probes, where rows are few
        self.y = losses.latent(self.support, torch.tensor(rows.y)).repeat(self.repeats)
        self.z = self.counts = None
        if self.support.body:
            noise = probe_noise(len(networks), generator, torch.device("cpu"), len(self.y))
            drawn = [losses.probes(self.own(self.every(net)), 1.2 * u) for net, u in zip(networks, noise, strict=True)]
            self.z, counts = (torch.cat(parts, 1) for parts in zip(*drawn, strict=True))
            self.counts = counts / len(networks)

    def every(self, network: Network) -> Mixture:
        return every_row(network, batches(network, self.rows))

    def own(self, every: Mixture) -> Mixture:
        rows = np.arange(len(self.rows))
        return Mixture(*(part[self.rows.fold, :, rows].T[None].repeat(1, 1, self.repeats) for part in every))

    def g(self, own: Mixture) -> tuple[Tensor, Tensor, Tensor]:
        return losses.g_values(self.support, own, self.y, self.z, self.counts)

    def loss(self, gs: list[tuple[Tensor, Tensor, Tensor]], shares: np.ndarray) -> np.ndarray:
        """Each arm's total loss, in about nats, for a weighted average of candidates."""
        g, (_, below, counts) = sum(float(share) * each[0] for share, each in zip(shares, gs, strict=True)), gs[0]
        by_row = (F.binary_cross_entropy(torch.as_tensor(g), below, reduction="none") * counts).sum(1)
        return np.bincount(self.rows.arm, by_row.view(self.repeats, -1).mean(0).numpy() * self.rows.weight)
