"""The choices that held-out rows make among trained networks: which stay, their weights, and how much effects vary."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ccn_tasks.model.batches import every_head, factual, own
from ccn_tasks.model.calibration import Calibration, typical_variance
from ccn_tasks.model.judge import Judge
from ccn_tasks.model.mixtures import Family
from ccn_tasks.model.network import Network
from ccn_tasks.model.tensors import in_numpy
from ccn_tasks.outcome.law import Law
from ccn_tasks.regression.rows import Rows

VARIATIONS = (1.0, 0.5, 0.0)
VARIATION_PRICE = 1.0  # nats that effects which vary with x must gain over a constant effect
HOPELESS = 20.0  # nats behind, at which less variation still is not tried
EVENNESS = 2.0  # nats' worth of pull towards even weights, since held-out rows are few and noisy
ROUGH_FACTORS = (1.0, 1.05, 1.1, 1.17, 1.25, 1.4)
WILD = 1.25  # times a simpler model's squared error of the mean


class Stack(NamedTuple):
    networks: dict[str, Network]
    weights: np.ndarray


def sound(networks: dict[str, Network], family: Family, rows: Rows) -> dict[str, Network]:
    """Those whose means do no worse on held-out rows than a simpler one's, or than the arms' averages.

    The g-loss hardly sees a far, rare component, but a mean does. The simplest networks come first.
    """
    averages = np.bincount(rows.arm, rows.weight * rows.y) / np.bincount(rows.arm, rows.weight)
    counts = np.bincount(rows.arm)[rows.arm]
    bar = np.average(((rows.y - averages[rows.arm]) * counts / (counts - 1)) ** 2, weights=rows.weight)
    kept = {}
    for name, network in networks.items():
        means = in_numpy(own(factual(network, family, rows), rows)).mean()[0]
        if (error := np.average((rows.y - means) ** 2, weights=rows.weight)) <= WILD * bar + 1e-4 * rows.y.var():
            kept[name] = network
            bar = min(bar, error)
    return kept


def stack(networks: dict[str, Network], family: Family, rows: Rows, seed: int) -> Stack:
    judge = Judge.of([own(factual(network, family, rows), rows) for network in networks.values()], rows, seed)
    grid = [np.array(tenths) / 10 for tenths in product(range(11), repeat=len(networks)) if sum(tenths) == 10]
    best = np.inf
    for variation in VARIATIONS:
        versions = {name: flattened(network, variation, rows) for name, network in networks.items()}
        gs = [_at_best_width(judge, own(factual(network, family, rows), rows)) for network in versions.values()]
        cost, weights = _best_weights(judge, gs, grid)
        if (cost := cost + VARIATION_PRICE * (variation > 0)) < best:
            best = cost
            found = Stack(
                {name: versions[name] for name, w in zip(versions, weights, strict=True) if w}, weights[weights > 0]
            )
        elif cost > best + HOPELESS:
            break
    return found


def _best_weights(judge: Judge, gs: Sequence[Tensor], grid: list[np.ndarray]) -> tuple[float, np.ndarray]:
    """Walk downhill a tenth at a time, which finds the best since the loss is convex in the weights."""
    every, costs = torch.stack(list(gs)), dict[int, float]()
    here = int(np.argmin([weights @ weights for weights in grid]))
    while True:
        for at, weights in enumerate(grid):
            if at not in costs and np.abs(weights - grid[here]).sum() < 0.25:
                mixed = torch.tensordot(every.new_tensor(weights), every, 1)
                costs[at] = judge.by_arm(mixed).sum() + EVENNESS * weights @ weights
        if (lowest := min(costs, key=costs.__getitem__)) == here:
            return costs[here], grid[here]
        here = lowest


def _at_best_width(judge: Judge, law: Law) -> Tensor:
    """The law's g, once widened to suit the held-out rows. Or a worse network would earn weight just by being wider."""
    if not law.support.body:
        return judge.g(law)
    typical = typical_variance(law, judge.rows)
    wider = (Calibration.of_widths(np.full(len(typical), factor), typical) for factor in ROUGH_FACTORS)
    return min((judge.g(each.of_arm(law, judge.rows.arm)) for each in wider), key=lambda g: judge.by_arm(g).sum())


def flattened(network: Network, variation: float, rows: Rows) -> Network:
    """A copy whose arms differ `variation` times as much with x, and whose channels keep their average in each arm."""
    if variation == 1:
        return network
    loadings = np.eye(1 + rows.arms)
    loadings[1:, 1:] = variation * np.eye(rows.arms) + (1 - variation) * rows.shares
    flatter = replace(network, g=network.g.mixed(loadings.astype(np.float32)))
    lost = (every_head(network, rows) - every_head(flatter, rows)).numpy()
    among = np.vstack([np.ones(len(rows)), rows.indicators if rows.base is None else np.ones((rows.arms, len(rows)))])
    among = among * rows.weight
    average = np.einsum("mhcr,hr->mch", lost, (among / among.sum(1, keepdims=True)).astype(np.float32))
    return replace(flatter, g=replace(flatter.g, level=network.g.level + average))
