"""A single network that has every unit and term of an ensemble, and reads as few of them as it can."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ccn_tasks.model import terms
from ccn_tasks.model.network import CHANNELS, Layout, Network

RIDGE = 1e-6  # members' units are much alike, and must not cancel with huge weights


class Student:
    """The network's channels are linear in its inputs: the features, a constant, the terms and the units."""

    def __init__(self, networks: list[Network], shares: list[float]) -> None:
        order, first = max(network.layout.order for network in networks), networks[0]
        padded = [
            torch.cat([n.factors, torch.tensor(terms.ONE).view(5, 1, 1, 1).expand(-1, order, *n.factors.shape[2:])], 1)
            for n in networks
        ]
        every = torch.cat([part[:, :order].flatten(2) for part in padded], 2)
        factors, places = map(torch.from_numpy, np.unique(every.numpy(), axis=2, return_inverse=True))
        by_kind: list[list[Tensor]] = [[], [], []]
        for network, own in zip(networks, places.split([n.factors[0, 0].numel() for n in networks]), strict=True):
            layout, (plain, by_term) = network.layout, network.first_layer()
            onto = torch.eye(factors.shape[2])[own].view(layout.members, layout.terms, factors.shape[2])
            weights, grown = torch.cat([plain, by_term @ onto], 2), slice(layout.width - layout.growth, layout.width)
            by_kind[0].append(weights[:, : layout.bounded])
            by_kind[1] += [weights[:, layout.bounded : grown.start], weights[:, layout.width : layout.hidden]]
            by_kind[2].append(weights[:, grown])
        kinds = [torch.cat([part.flatten(0, 1) for part in kind]) for kind in by_kind]
        units, features = torch.cat(kinds), first.layout.features

        sizes = ("distilled", 1, features, first.layout.arms, len(units), len(kinds[2]), 0, False, True)
        layout = Layout(*sizes, factors.shape[2], order, len(kinds[0]), first.layout.components)
        self.network = network = Network(layout, first.support)
        network.first[0, : len(units)], network.from_terms[0, : len(units)] = units.split(
            [features + 1, layout.terms], 1
        )
        network.factors, network.moments[1] = factors[:, :, None].contiguous(), 1.0
        network.ceiling = torch.cat([n.ceiling.flatten(0, 1) for n in networks])[None]
        network.table[0] = sum(share * n.table.mean(0) for share, n in zip(shares, networks, strict=True))
        network.head.zero_()

    def inputs(self, x: Tensor) -> Tensor:
        """(inputs, rows), for x as `batches.inputs` gives it."""
        embedded = self.network.embed(x)
        units = self.network.represent(x, embedded).s[0, : self.network.layout.width]
        return torch.cat([x, units] if embedded is None else [x, embedded[0], units]).double()

    def read(self, chosen: list[int], weights: Tensor) -> None:
        """Make each arm's channels these sums, (arms, channels, chosen), of the chosen inputs."""
        network, layout = self.network, self.network.layout
        sizes = [layout.features + 1, layout.terms, layout.width]
        full = torch.zeros(layout.heads * CHANNELS, sum(sizes))
        full[CHANNELS:, chosen] = weights.flatten(0, 1).float()
        plain, by_term, by_unit = full.split(sizes, 1)
        network.first[0, layout.hidden :], network.from_terms[0, layout.hidden :] = plain, by_term
        network.head[0] = F.pad(by_unit, (0, layout.growth))


def choose(inputs: Tensor, targets: Tensor, free: int, allowed: float) -> tuple[list[int], Tensor]:
    """Forward selection after the first `free` inputs, until the targets' mean squares left sum to `allowed`.

    Returns the chosen inputs, and the matrix that makes them orthonormal.
    """
    size = inputs.square().mean(1).sqrt().clamp(min=1)  # a pruned unit stays as small as it is
    inputs = inputs / size[:, None]
    gram = inputs @ inputs.T / inputs.shape[1] + RIDGE * torch.eye(len(inputs))
    rest, reach = gram.clone(), inputs @ targets.T / inputs.shape[1]
    left, chosen = float(targets.square().mean(1).sum()), list[int]()
    while len(chosen) < free or (left > allowed and len(chosen) < len(inputs)):
        gains = reach.square().sum(1) / rest.diagonal().clamp(min=RIDGE)
        gains[chosen] = -1
        chosen.append(at := len(chosen) if len(chosen) < free else int(gains.argmax()))
        left -= float(gains[at])
        along = rest[at] / rest[at, at]
        reach, rest = torch.addr(reach, along, reach[at], alpha=-1), torch.addr(rest, along, rest[at], alpha=-1)
    return chosen, torch.linalg.inv(torch.linalg.cholesky(gram[chosen][:, chosen])) / size[chosen]
