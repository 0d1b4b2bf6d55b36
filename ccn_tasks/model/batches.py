"""Training rows as tensors. Member i never sees fold i."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ccn_tasks.model import losses
from ccn_tasks.model.network import COMPONENTS, Mixture, Network
from ccn_tasks.regression.rows import Rows

BATCH = 768


class Batch(NamedTuple):
    x: Tensor
    design: Tensor
    y: Tensor
    seen: Tensor  # (members, rows): weights that sum to about one over each member's training rows
    held: Tensor  # the same for its held-out rows
    terms: Tensor | None


def inputs(x: np.ndarray, device: torch.device | str = "cpu") -> Tensor:
    """Encoded rows as the network takes them: (features + 1, rows)."""
    return torch.from_numpy(np.vstack([x.T, np.ones(len(x), np.float32)])).contiguous().to(device)


def batches(network: Network, rows: Rows) -> list[Batch]:
    device, count, made = network.first.device, math.ceil(len(rows) / BATCH), []
    for start, stop in pairwise(np.linspace(0, len(rows), count + 1).astype(int)):
        part = rows[start:stop]
        held = part.fold == np.arange(rows.folds)[:, None]
        seen, out = (
            torch.tensor(mask * part.weight / (len(part) * share), dtype=torch.float32, device=device)
            for mask, share in ((~held, 1 - 1 / rows.folds), (held, 1 / rows.folds))
        )
        x, y = inputs(part.x, device), losses.latent(network.support, torch.tensor(part.y)).to(device)
        terms = network.embed(x) if count <= 64 else None  # else computed afresh, to bound memory
        made.append(Batch(x, torch.from_numpy(part.design).to(device), y, seen, out, terms))
    return made


def probe_noise(members: int, generator: torch.Generator, device: torch.device, rows: int = 8 * BATCH) -> Tensor:
    """Stratified draws from a logistic somewhat wider than a component. A step reads a window of them."""
    offset = torch.rand(members, 1, rows, generator=generator)
    return (0.8 * torch.logit((offset + torch.arange(COMPONENTS)[:, None] / COMPONENTS) % 1, 1e-3)).to(device)


def channels(network: Network, batch: Batch) -> Tensor:
    return network.channels(network.represent(batch.x, batch.terms), batch.design)


def every_channel(network: Network, data: list[Batch]) -> Tensor:
    """`channels` for all the batches, joined."""
    return torch.cat([channels(network, batch) for batch in data], 2)


def factual(network: Network, batch: Batch) -> Mixture:
    """Each row's mixture under the arm that it had."""
    return network.mixture(channels(network, batch), batch.design)


def every_row(network: Network, data: list[Batch]) -> Mixture:
    """`factual` for all the batches, joined."""
    return Mixture(*(torch.cat(parts, 2) for parts in zip(*(factual(network, batch) for batch in data), strict=True)))
