"""Training rows as tensors. Member i never sees fold i."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ccn_tasks.model.losses import latent
from ccn_tasks.model.mixtures import Family
from ccn_tasks.model.network import Given, Network
from ccn_tasks.model.tensors import TORCH, each_part, joined, tensor
from ccn_tasks.outcome.law import Law
from ccn_tasks.outcome.support import Support
from ccn_tasks.regression.rows import Rows

BATCH, BLOCK = 768, 4096


class Batch(NamedTuple):
    x: Tensor
    given: Given
    y: Tensor  # on the latent scale
    censored: Tensor | None
    seen: Tensor  # (members, rows): weights that sum to about one over each member's training rows
    contrast: Tensor  # (members, rows, arms): weights for an arm's mean less the mean of all


def batches(family: Family, rows: Rows, device: torch.device | str) -> list[Batch]:
    edges = np.linspace(0, len(rows), math.ceil(len(rows) / BATCH) + 1).astype(int)
    weight, shares, made = rows.weight.mean() * (1 - 1 / rows.folds), rows.shares, []
    for start, stop in pairwise(edges):
        part = rows[start:stop]
        seen = (part.fold != np.arange(rows.folds)[:, None]) * part.weight / (len(part) * weight)
        contrast = seen[..., None] * (part.indicators.T / shares - 1)
        x, seen, contrast = (tensor(array, device) for array in (part.x.T, seen, contrast))
        y, censored = outcomes(family, part).to(device), limits(family.support, part, device)
        made.append(Batch(x, given(part, device), y, censored, seen, contrast))
    return made


def given(rows: Rows, device: torch.device | str = "cpu") -> Given:
    return Given(tensor(rows.design, device), None if rows.base is None else tensor(rows.base.T, device))


def outcomes(family: Family, rows: Rows) -> Tensor:
    return latent(family.support, torch.tensor(rows.y))


def limits(support: Support, rows: Rows, device: torch.device | str = "cpu") -> Tensor | None:
    """`Rows.censored` on the latent scale."""
    return None if rows.censored is None else latent(support, torch.tensor(rows.censored)).to(device)


@torch.no_grad()
def every_head(network: Network, rows: Rows) -> Tensor:
    """(members, 1 + arms, channels, rows)."""
    blocks = np.array_split(rows.x, 1 + len(rows) // BLOCK)
    return torch.cat([network.heads(TORCH, network.inputs(TORCH, tensor(x.T))) for x in blocks], 3)


@torch.no_grad()
def factual(network: Network, family: Family, rows: Rows) -> Law:
    """Each member's law for each row, under the arm that it had."""
    return network.g.law(TORCH, family, every_head(network, rows), given(rows))


def own(every: Law, rows: Rows) -> Law:
    """Each row's law under the member that never saw it, as a single member."""
    return each_part(every, lambda part: part[rows.fold, :, np.arange(len(rows))].T[None].contiguous())


def pooled(laws: list[Law], shares: np.ndarray) -> Law:
    return joined(laws, 0).pooled(shares)
