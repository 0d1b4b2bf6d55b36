"""Starting weights from least squares. Pruning is a race, and a unit that starts useful survives it."""

from collections.abc import Sequence

import numpy as np
import torch

from ccn_tasks.model.batches import inputs
from ccn_tasks.model.network import CHANNELS, Network
from ccn_tasks.model.optimiser import Adam
from ccn_tasks.model.priors import Prior
from ccn_tasks.regression import terms
from ccn_tasks.regression.evidence import Posterior
from ccn_tasks.regression.rows import Rows

STRIDE = 8.0  # a fitted weight's speed, over its standard error


@torch.no_grad()
def start_index(network: Network, rows: Rows, target: np.ndarray) -> None:
    """Point each member's last unit along a ridge regression, and fit each arm to that index and its exponential."""
    layout, unit = network.layout, network.layout.width - 1
    network.head.mul_(0.3)
    for member in range(layout.members):
        own = rows.fold != member
        x, y, design = rows.x[own].astype(np.float64), target[own], rows.design[:, own].astype(np.float64)
        y = np.clip(y, *np.quantile(y, [0.005, 0.995]))
        centred = y - (design[1:] @ y / np.maximum(design[1:].sum(1), 1)) @ design[1:]
        slopes = np.linalg.solve(x.T @ x + (5 + x.shape[1]) * np.eye(x.shape[1]), x.T @ centred)
        slopes *= 0.6 / ((x @ slopes).std() + 1e-9)
        index, heads = np.clip(x @ slopes, -3, 3), design[: layout.heads]
        basis = np.vstack([heads * np.expm1(index), heads * index, design[1:]])
        fit = torch.tensor(np.linalg.solve(basis @ basis.T + np.eye(len(basis)), basis @ y), dtype=torch.float32)
        network.first[member, unit] = torch.tensor(np.append(slopes, 0))
        grown, straight, network.level[member, 0, 1:] = fit.split([layout.heads, layout.heads, layout.arms])
        network.head[member, ::CHANNELS, unit], network.head[member, ::CHANNELS, unit + layout.growth] = grown, straight


@torch.no_grad()
def start_terms(network: Network, expansions: Sequence[terms.Expansion], factors: np.ndarray, rows: Rows) -> None:
    """Give each member its terms, and start its location at their least-squares fit."""
    layout = network.layout
    network.factors, network.moments[1] = torch.from_numpy(factors).contiguous(), 1.0
    raw = network.embed(inputs(rows.x[:5000]))
    assert raw is not None
    mean, spread = raw.mean(2), raw.std(2).clamp(min=0.1)
    network.moments = torch.stack([mean, 1 / spread])[..., None]
    network.first[:, : layout.width] *= 0.5
    network.head.mul_(0.3)
    for member, found in enumerate(expansions if not network.support.atoms else []):
        for term, coefficient in zip(found.terms, found.coefficients.tolist(), strict=True):
            if not term.factors:
                network.level[member, 0, term.row] += coefficient
            elif term.row < layout.heads:
                at = found.products.index(term.factors)
                network.from_terms[member, layout.hidden + term.row * CHANNELS, at] += coefficient * spread[member, at]
                network.level[member, 0, term.row] += coefficient * mean[member, at]


@torch.no_grad()
def start_smooth(network: Network, posteriors: Sequence[Posterior], prior: Prior, optimiser: Adam) -> None:
    """Give each member's location its fitted weights and their priors, and steps in scale with their uncertainty."""
    layout, index = network.layout, optimiser.index
    inner, linear = index["first"][:, : layout.width], index["first"][:, layout.hidden :: CHANNELS]
    head = index["head"][:, ::CHANNELS]
    for part in (inner, linear, head):
        optimiser.weights[part] = optimiser.speed[part] = 0
    for member, found in enumerate(posteriors):
        columns = [*found.columns, -1]
        outer = torch.cat([head[member, :, : layout.width], linear[member][:, columns]], 1)
        at = torch.cat([inner[member][:, columns].flatten(), outer.flatten()])
        optimiser.weights[at], prior.decay[at], optimiser.speed[at] = (
            optimiser.weights.new_tensor(values)
            for values in (found.mode, found.precision, np.minimum(STRIDE * found.spread, 1))
        )


@torch.no_grad()
def start_atoms(network: Network, rows: Rows) -> None:
    shares = np.array([np.average(rows.y == atom, weights=rows.weight) for atom in network.support.atoms])
    rest = max(1 - shares.sum(), 1e-3) / network.components if network.components else 1.0
    network.table[:, : len(shares), 0] = torch.tensor(np.log((shares + 1e-6) / rest))
