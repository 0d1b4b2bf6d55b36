"""A few smooth effects that add or multiply. Covariates and units are pruned."""

from dataclasses import dataclass, replace

import numpy as np

from ccn_tasks.model.layers import Dense
from ccn_tasks.model.network import LOCATION, Network
from ccn_tasks.model.priors import Prior, Pruning
from ccn_tasks.model.recipes.blank import Task, blank_network, blank_prior, by_input
from ccn_tasks.model.training import Start

UNIT = Pruning(cost=10.0, size=5.0)
INDEX = Pruning(cost=1.5, size=5.0)
LINEAR_PATH = Pruning(cost=9.0, size=1.0)
COVARIATE = Pruning(cost=1.5, size=0.7)
SLOPE = Pruning(cost=1.0, size=1.0)
UNIT_DECAY = 6.0
INDEX_SD = 0.6


@dataclass(frozen=True)
class Sparse:
    name: str = "sparse"
    bent: int = 5
    indices: int = 1
    rate: float = 0.035

    def start(self, task: Task) -> Start | None:
        if task.stacked:
            return None
        network = blank_network(task, bent=self.bent, indices=self.indices)
        if self.indices and task.pilots.located:
            network = _along_ridge(network, task)
        return Start(network, pruning_prior(task, network), self.rate)


def pruning_prior(task: Task, network: Network) -> Prior:
    prior = blank_prior(task, network)
    assert prior.at.phi_w
    features, bent = task.pilots.rows.x.shape[1], prior.at.phi_w.bent
    incoming, outgoing = prior.at.phi_w.units.weight, by_input(prior.at.g.readout[:, :, LOCATION])
    slopes = prior.at.g.slopes[:, :, LOCATION, :features]
    prior.prune(UNIT, incoming[:, :bent], outgoing[:, :bent])
    prior.prune(INDEX, incoming[:, bent:], *np.split(outgoing[:, bent:], 2, 1))
    prior.prune(LINEAR_PATH, slopes)
    prior.prune(COVARIATE, by_input(incoming[..., :features]), by_input(slopes))
    prior.prune(SLOPE, slopes.reshape(len(slopes), -1, 1))
    prior.decay[incoming] = UNIT_DECAY
    return prior


def _along_ridge(network: Network, task: Task) -> Network:
    """Point the index along a ridge regression, and fit each head to it and its exponential.

    Pruning is a race, and a unit that starts useful survives it.
    """
    assert network.phi_w
    rows, units, g = task.pilots.rows, network.phi_w.units, network.g
    weight, bias, readout, level = (array.copy() for array in (units.weight, units.bias, g.readout, g.level))
    heads = 1 + rows.arms * task.per_arm
    for member in range(rows.folds):
        seen = rows.fold != member
        x, y, design = (
            rows.x[seen].astype(np.float64),
            task.pilots.target[seen],
            rows.design[:, seen].astype(np.float64),
        )
        y = np.clip(y, *np.quantile(y, [0.005, 0.995]))
        centred = y - (design[1:] @ y / np.maximum(design[1:].sum(1), 1)) @ design[1:]
        slopes = np.linalg.solve(x.T @ x + (5 + x.shape[1]) * np.eye(x.shape[1]), x.T @ centred)
        weight[member, -1] = slopes * INDEX_SD / ((x @ slopes).std() + 1e-9)
        bias[member, -1] = 0
        index = np.clip(x @ weight[member, -1], -3, 3)
        basis = np.vstack([design[:heads] * np.expm1(index), design[:heads] * index, design[1:]])
        fit = np.linalg.solve(basis @ basis.T + np.eye(len(basis)), basis @ y)
        readout[member, :heads, LOCATION, -2:] = fit[: 2 * heads].reshape(2, heads).T
        level[member, LOCATION, 1:] = fit[2 * heads :]
    phi_w = replace(network.phi_w, units=Dense(weight, bias))
    return replace(network, phi_w=phi_w, g=replace(g, readout=readout, level=level))
