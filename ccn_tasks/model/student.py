"""A single network that has every unit and term of an ensemble, and reads as few of them as it can."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ccn_tasks.model.network import CHANNELS, Network
from ccn_tasks.regression import terms

RIDGE = 1e-6  # members' units are much alike, and must not cancel with huge weights


class Student:
    """The network's channels are linear in its inputs: the features, a constant, the terms and the units."""

    def __init__(self, networks: list[Network], shares: list[float]) -> None:
        factors, places = _all_terms(networks)
        bounded, bent, grown = [], [], []
        for network, own in zip(networks, places, strict=True):
            layout, (plain, by_term) = network.layout, network.first_layer()
            onto = torch.eye(factors.shape[2])[own].view(layout.members, layout.terms, factors.shape[2])
            weights, edge = torch.cat([plain, by_term @ onto], 2), layout.width - layout.growth
            bounded += [*weights[:, : layout.bounded]]
            bent += [*weights[:, layout.bounded : edge], *weights[:, layout.width : layout.hidden]]
            grown += [*weights[:, edge : layout.width]]
        units = torch.cat(bounded + bent + grown)

        sizes = {"width": len(units), "bounded": sum(map(len, bounded)), "growth": sum(map(len, grown)), "deep": 0}
        sizes |= {"members": 1, "order": factors.shape[1], "terms": factors.shape[2]}
        layout = replace(networks[0].layout, recipe="distilled", adjusted=False, per_arm=True, **sizes)
        self.network = network = Network(layout, networks[0].support)
        network.first[0, : len(units)] = units[:, : layout.features + 1]
        network.from_terms[0, : len(units)] = units[:, layout.features + 1 :]
        network.factors, network.moments[1] = factors[:, :, None].contiguous(), 1.0
        network.ceiling = torch.cat([n.ceiling.flatten(0, 1) for n in networks])[None]
        network.table[0] = sum(share * n.table.mean(0) for share, n in zip(shares, networks, strict=True))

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


def _all_terms(networks: list[Network]) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The distinct terms' factors as (5, order, terms), and where each network's members have theirs among those."""
    order, counts = max(n.layout.order for n in networks), [n.layout.members * n.layout.terms for n in networks]
    every = torch.tensor(terms.ONE)[:, None, None].repeat(1, order, sum(counts))
    for network, own in zip(networks, every.split(counts, 2), strict=True):
        own[:, : network.layout.order] = network.factors.flatten(2)
    factors, places = map(torch.from_numpy, np.unique(every.numpy(), axis=2, return_inverse=True))
    return factors, places.split(counts)
