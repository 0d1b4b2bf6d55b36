"""Priors over a sparse network's weights, and the speed at which each learns. Costs are in nats."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ccn_tasks.model.network import LOCATION, Network
from ccn_tasks.model.tensors import tensor


@dataclass(frozen=True)
class Pruning:
    """A group of weights costs `cost * log(1 + norm / size)`, which takes whole groups to zero.

    The size is in standard errors: the location's if `by_noise`, as the outcome's spread may be many times its noise.
    """

    cost: float
    size: float
    by_noise: bool = True


@dataclass
class Prior:
    """Vectors with an entry for each weight. `at` is the network, with each weight's position for its value."""

    at: Network
    speed: np.ndarray
    decay: np.ndarray  # the precision of a normal prior
    centre: np.ndarray
    relents: np.ndarray  # where positive, the pull fades far from the centre
    waits: np.ndarray  # whether the weight is held still early on
    groups: list[tuple[Pruning, np.ndarray]] = field(default_factory=list)
    learns_ridge: bool = False  # whether the evidence sets the decay of the location's slopes

    @classmethod
    def flat(cls, network: Network) -> "Prior":
        size = len(network.vector())
        return cls(
            network.positions(), np.ones(size), np.zeros(size), np.zeros(size), np.zeros(size), np.zeros(size, bool)
        )

    def prune(self, pruning: Pruning, *parts: np.ndarray) -> None:
        """Each part is (members, groups, positions)."""
        if (positions := np.concatenate(parts, 2)).size:
            self.groups.append((pruning, positions.reshape(-1, positions.shape[2])))


class Penalty:
    """A prior in training. `arm_rows` is the weight of each arm's rows that one member sees."""

    def __init__(self, prior: Prior, arm_rows: np.ndarray, device: torch.device | str) -> None:
        self.rows = float(arm_rows.sum())
        self.decay, self.centre, self.relents = (tensor(v, device) for v in (prior.decay, prior.centre, prior.relents))
        self.slopes = tensor(prior.at.g.slopes[:, :, LOCATION], device)
        self.head_rows = tensor(np.append(self.rows, arm_rows)[: self.slopes.shape[1], None], device)
        facts = [(p.cost, p.size * p.by_noise, p.size * (not p.by_noise), at.shape[1]) for p, at in prior.groups]
        *constants, sizes = np.repeat(facts, [len(at) for _, at in prior.groups], 0).T
        self.cost, self.relative, self.absolute = tensor(np.array(constants), device)
        self.element = tensor(np.concatenate([at.ravel() for _, at in prior.groups]), device)
        self.owner = tensor(np.repeat(np.arange(len(sizes)), sizes.astype(int)), device)

    def rescale(self, noise: float) -> None:
        self.size = (self.relative * noise + self.absolute) / self.rows**0.5
        self.quadratic = self.decay / self.rows

    def learn_ridge(self, weights: Tensor, noise: float) -> None:
        """MacKay's update of the decay on the shared slopes, and on each arm's own."""
        information, decay = self.head_rows / noise**2, self.decay[self.slopes]
        determined = (information / (information + decay)).sum(2, keepdim=True)
        wanted = determined / (weights[self.slopes].square().sum(2, keepdim=True) + 1e-12)
        self.decay[self.slopes] = (decay * torch.minimum(wanted, 30 * information)).sqrt()

    def add_gradient(self, gradient: Tensor, weights: Tensor, pruning: float) -> None:
        """`pruning` eases the groups' costs in, from 0 to 1."""
        chosen = weights.index_select(0, self.element)
        norm = torch.full_like(self.cost, 1e-12).index_add_(0, self.owner, chosen * chosen).sqrt_()
        pull = self.cost / (self.size + norm).mul_(norm)
        gradient.index_add_(0, self.element, chosen.mul_(pull.index_select(0, self.owner)), alpha=pruning / self.rows)
        away = weights - self.centre
        gradient.addcdiv_(self.quadratic * away, (away * away).mul_(self.relents).add_(1))
