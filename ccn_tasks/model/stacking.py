"""The choices that held-out rows make among trained networks: which stay, their weights, and how much effects vary."""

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
from ccn_tasks.regression.propensity import THIN
from ccn_tasks.regression.rows import Rows

VARIATIONS = (1.0, 0.5, 0.0)
VARIATION_PRICE = 1.0  # nats that effects which vary with x must gain over a constant effect
DEPENDENCE_PRICE = 5.0  # nats that an arm must gain by varying with x, once its rows contradict a constant effect
CONTRADICTED = 8.0  # nats by which it must then do better alone than under that effect
OUT_OF_REACH = 0.1  # the share of people who had next to no chance of the arm, without which neither is asked
HOPELESS = 20.0  # nats behind, at which less variation still is not tried
EVENNESS = 2.0  # nats' worth of pull towards even weights, since held-out rows are few and noisy
ROUGH_FACTORS = (1.0, 1.05, 1.1, 1.17, 1.25, 1.4)
WILD = 1.25  # times a simpler model's squared error of the mean


class Stack(NamedTuple):
    networks: dict[str, Network]
    weights: np.ndarray
    level: np.ndarray  # whether each arm has been made the same for everyone


def sound(networks: dict[str, Network], family: Family, rows: Rows) -> dict[str, Network]:
    """Those whose means do no worse on held-out rows than a simpler one's, or than the arms' averages.

    The g-loss hardly sees a far, rare component, but a mean does. The simplest networks come first.
    """
    averages = np.bincount(rows.arm, rows.weight * rows.y) / np.bincount(rows.arm, rows.weight)
    counts = np.bincount(rows.arm)[rows.arm]
    bar = np.average(((rows.y - averages[rows.arm]) * counts / (counts - 1)) ** 2, weights=rows.weight)
    kept = {}
    for name, network in networks.items():
        error = mean_error(own(factual(network, family, rows), rows), rows)
        if error <= WILD * bar + 1e-4 * rows.y.var():
            kept[name] = network
            bar = min(bar, error)
    return kept


def reined_in(networks: dict[str, Network], family: Family, rows: Rows, largest: float) -> Family:
    """The family, or if no network's mean is sound under it, one whose lognormal tail ends at the largest outcome."""
    if not family.support.log or family.support.high is None or sound(networks, family, rows):
        return family
    return replace(family, support=replace(family.support, high=largest))


def best_of_unsound(networks: dict[str, Network], family: Family, rows: Rows, seed: int) -> dict[str, Network]:
    """The last network has no covariates. It is taken unless the one with the best mean does far better."""
    held = {name: own(factual(network, family, rows), rows) for name, network in networks.items()}
    *others, flat = held
    best = min(others, key=lambda name: mean_error(held[name], rows))
    judge = Judge.of([held[best], held[flat]], rows, seed)
    chosen = best if judge.loss(held[best]) < judge.loss(held[flat]) - HOPELESS else flat
    return {chosen: networks[chosen]}


def mean_error(law: Law, rows: Rows) -> float:
    """The squared error of a single member's means."""
    if rows.censored is not None:  # such a mean is neither seen nor told, since the horizon cuts it off
        return 0.0
    return float(np.average((rows.y - in_numpy(law).mean()[0]) ** 2, weights=rows.weight))


def stack(networks: dict[str, Network], family: Family, rows: Rows, seed: int) -> Stack:
    judge = Judge.of([own(factual(network, family, rows), rows) for network in networks.values()], rows, seed)

    def judged(networks: dict[str, Network], loadings: np.ndarray) -> tuple[dict[str, Network], Tensor]:
        versions = {name: remixed(network, loadings, rows) for name, network in networks.items()}
        laws = (own(factual(network, family, rows), rows) for network in versions.values())
        return versions, torch.stack([_at_best_width(judge, law) for law in laws])

    best = np.inf
    for variation in VARIATIONS:
        versions, gs = judged(networks, _varying(variation, rows))
        cost, weights = _best_weights(judge, gs)
        if (cost := cost + VARIATION_PRICE * (variation > 0)) < best:
            best, chosen, shares, by_arm = cost, versions, weights, judge.by_arm(_mixed(gs, weights))
        elif cost > best + HOPELESS:
            break
    kept = {name: network for (name, network), share in zip(chosen.items(), shares, strict=True) if share}
    shares = shares[shares > 0]

    # An arm may also not vary with x at all. Where it has no rows, it would borrow what its own contradict.
    none = np.zeros(rows.arms, bool)
    rare = none if rows.e is None else np.average(rows.e < THIN * rows.shares, 0, rows.weight) > OUT_OF_REACH
    if rows.base is not None or not rare.any():
        return Stack(kept, shares, none)
    alone = judge.by_arm(_mixed(judged(kept, _without(~none))[1], shares))
    if (level := rare & (alone < by_arm + DEPENDENCE_PRICE)).any():
        level &= alone < judge.by_arm(_mixed(judged(kept, _varying(0.0, rows))[1], shares)) - CONTRADICTED
    return Stack({name: remixed(network, _without(level), rows) for name, network in kept.items()}, shares, level)


def _mixed(gs: Tensor, weights: np.ndarray) -> Tensor:
    return torch.tensordot(gs.new_tensor(weights), gs, 1)


def _varying(variation: float, rows: Rows) -> np.ndarray:
    """Loadings under which the arms differ this many times as much with x."""
    loadings = np.eye(1 + rows.arms)
    loadings[1:, 1:] = variation * np.eye(rows.arms) + (1 - variation) * rows.shares
    return loadings


def _without(arms: np.ndarray) -> np.ndarray:
    """Loadings under which these arms cancel the shared head, and have none of their own."""
    loadings = np.diag(np.append(1.0, ~arms))
    loadings[1:, 0] = -1.0 * arms
    return loadings


def _best_weights(judge: Judge, gs: Tensor) -> tuple[float, np.ndarray]:
    """Walk downhill a tenth at a time, which finds the best since the loss is convex in the weights."""
    grid = [np.array(tenths) / 10 for tenths in product(range(11), repeat=len(gs)) if sum(tenths) == 10]
    costs: dict[int, float] = {}
    here = int(np.argmin([weights @ weights for weights in grid]))
    while True:
        for at, weights in enumerate(grid):
            if at not in costs and np.abs(weights - grid[here]).sum() < 0.25:
                costs[at] = judge.by_arm(_mixed(gs, weights)).sum() + EVENNESS * weights @ weights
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


def remixed(network: Network, loadings: np.ndarray, rows: Rows) -> Network:
    """A copy whose heads are these sums of its own, and whose channels keep their average in each arm."""
    if np.array_equal(loadings, np.eye(len(loadings))):
        return network
    flatter = replace(network, g=network.g.mixed(loadings.astype(np.float32)))
    lost = (every_head(network, rows) - every_head(flatter, rows)).numpy()
    among = np.vstack([np.ones(len(rows)), rows.indicators if rows.base is None else np.ones((rows.arms, len(rows)))])
    among = among * rows.weight
    average = np.einsum("mhcr,hr->mch", lost, (among / among.sum(1, keepdims=True)).astype(np.float32))
    return replace(flatter, g=replace(flatter.g, level=network.g.level + average))
