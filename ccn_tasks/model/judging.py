"""The choices that held-out rows make after training: how much effects vary, and each recipe's weight."""

from copy import deepcopy
from itertools import product

import numpy as np
import torch
from torch import Tensor

from ccn_tasks.model.batches import batches, channels
from ccn_tasks.model.judge import Judge
from ccn_tasks.model.network import Mixture, Network
from ccn_tasks.model.widths import at_best_width, calibrate, moments, simplest
from ccn_tasks.regression.rows import Rows

VARIATION_PRICE = 1.0  # nats that effects which vary with x must gain over a constant effect


@torch.no_grad()
def combine(networks: list[Network], rows: Rows, generator: torch.Generator) -> tuple[list[Network], np.ndarray]:
    """The networks that earn a place, and their weights."""
    judge = Judge(networks, rows, generator)
    levels = (1.0, 0.5, 0.0) if networks[0].layout.per_arm else (1.0,)
    grid = [np.array(t) / 10 for t in product(range(11), repeat=len(networks)) if sum(t) == 10]
    best = np.inf
    for level in levels:
        versions = [_flattened(network, level, rows) for network in networks]
        mixtures = [judge.every(network) for network in versions]
        gs = [at_best_width(judge, judge.own(mixture)) for mixture in mixtures]
        # A slight pull towards even weights, since held-out rows are few and noisy.
        pull = 2 * np.eye(len(networks)) - _averaged_away(mixtures, rows)
        costs = [judge.loss(gs, w).sum() + w @ pull @ w + VARIATION_PRICE * (level > 0) for w in grid]
        if min(costs) > best + 20:
            break
        if not min(costs) >= best:
            best, chosen, shares = min(costs), versions, grid[int(np.argmin(costs))]
    kept = np.flatnonzero(shares)
    chosen, shares = [chosen[at] for at in kept], shares[kept]

    if judge.support.body:
        chosen = simplest(judge, chosen, shares)
        calibrate(judge, chosen, shares)
    return chosen, shares


def _averaged_away(mixtures: list[Mixture], rows: Rows) -> np.ndarray | float:
    """The nats by which single members trail their ensemble, as a quadratic form in the recipes' weights.

    It rests on the members that saw each row, so that a recipe earns nothing by memorising.
    """
    if rows.folds < 3 or not mixtures[0].scale.shape[1]:
        return 0.0
    seen = torch.tensor(rows.fold != np.arange(rows.folds)[:, None])
    centres, variances = (torch.stack(parts) for parts in zip(*map(moments, mixtures), strict=True))
    away = (centres - (centres * seen).sum(1, keepdim=True) / (rows.folds - 1)) * seen
    in_body = mixtures[0].chance[:, -mixtures[0].scale.shape[1] :].sum(1).mean(0)
    away = (
        (away / variances.mean((0, 1)).sqrt()).clamp(-0.7, 0.7) * (in_body * torch.tensor(rows.weight)).sqrt()
    ).flatten(1)
    return 0.5 * (away @ away.T).numpy() / (rows.folds - 2) * (1 - 1 / rows.folds)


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
