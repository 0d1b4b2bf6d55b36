"""The choices that held-out rows make after training: how much effects vary, each recipe's weight, and the spread."""

from copy import deepcopy
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ccn_tasks.model import losses
from ccn_tasks.model.batches import batches, channels, factual, probe_noise
from ccn_tasks.model.network import Mixture, Network
from ccn_tasks.model.rows import Rows

VARIATION_PRICE = 1.0  # nats that effects which vary with x must gain over a constant effect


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
        parts = zip(*(factual(network, batch) for batch in batches(network, self.rows)), strict=True)
        return Mixture(*(torch.cat(pieces, 2) for pieces in parts))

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


@torch.no_grad()
def combine(networks: list[Network], rows: Rows, generator: torch.Generator) -> tuple[list[Network], np.ndarray]:
    """The networks that earn a place, and their weights."""
    judge = Judge(networks, rows, generator)
    levels = (1.0, 0.5, 0.0) if networks[0].layout.per_arm else (1.0,)
    grid = [np.array(t) / 10 for t in product((0, *range(2, 9), 10), repeat=len(networks)) if sum(t) == 10]
    best = np.inf
    for level in levels:
        versions = [_flattened(network, level, rows) for network in networks]
        mixtures = [judge.every(network) for network in versions]
        gs = [judge.g(judge.own(mixture)) for mixture in mixtures]
        # A slight pull towards even weights, since held-out rows are few and noisy.
        costs = [
            judge.loss(gs, weights).sum() + 2 * weights @ weights + VARIATION_PRICE * (level > 0) for weights in grid
        ]
        if min(costs) > best + 20:
            break
        if not min(costs) >= best:
            best, chosen, every, shares = min(costs), versions, mixtures, grid[int(np.argmin(costs))]
    kept = np.flatnonzero(shares)
    chosen, every, shares = [chosen[at] for at in kept], [every[at] for at in kept], shares[kept]

    if judge.support.body:
        logs, own = (
            np.r_[-0.3, -0.2, np.linspace(-0.1, 0.2, 7), 0.3, 0.4, 0.55, 0.75],
            [judge.own(mixture) for mixture in every],
        )
        curves = [judge.loss([judge.g(_stretched(mixture, float(f))) for mixture in own], shares) for f in np.exp(logs)]
        by_arm = np.array(curves).T + 5 * logs**2
        # Each arm borrows about 300 rows' worth of evidence from the others.
        factors = np.exp(logs[(by_arm + by_arm.sum(0) * min(1.0, 300 / len(rows))).argmin(1)])
        for network, mixture in zip(chosen, every, strict=True):
            network.stretch(torch.tensor(factors * _averaging_gain(mixture), dtype=torch.float32))
    return chosen, shares


def _flattened(network: Network, level: float, rows: Rows) -> Network:
    """A copy whose effects vary `level` times as much, and whose channels keep their average in each arm."""
    if level == 1:
        return network

    def averages(version: Network) -> Tensor:
        total = torch.zeros_like(version.level[..., 1:])
        for batch in batches(version, rows):
            total += channels(version, batch) @ batch.design[1:].T
        return total / counts

    counts, flatter = torch.tensor(np.bincount(rows.arm), dtype=torch.float32), deepcopy(network)
    flatter.flatten_effects(level, counts / counts.sum())
    flatter.level[..., 1:] += averages(network) - averages(flatter)
    return flatter


def _centre(mixture: Mixture) -> tuple[Tensor, Tensor]:
    chance = mixture.chance[:, -mixture.location.shape[1] :] + 1e-12
    chance = chance / chance.sum(1, keepdim=True)
    return (chance * mixture.location).sum(1, keepdim=True), chance


def _stretched(mixture: Mixture, factor: float) -> Mixture:
    centre, _ = _centre(mixture)
    return Mixture(mixture.chance, centre + factor * (mixture.location - centre), factor * mixture.scale)


def _averaging_gain(mixture: Mixture) -> float:
    """Held-out rows judge one member. The ensemble errs less by the members' variance, and is wider by it too."""
    centre, chance = _centre(mixture)
    within = (chance * (mixture.scale**2 + (mixture.location - centre) ** 2)).sum(1).mean(0)
    return float((1 - 2 * (centre[:, 0].var(0, correction=0) / within).clamp(max=0.3).mean()).clamp(min=0.7).sqrt())
