"""An ensemble's answers on some rows, and how far another network's answers are from them."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ccn_tasks.model import losses
from ccn_tasks.model.batches import inputs, probe_noise
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.model.network import CHANNELS, Mixture, Network
from ccn_tasks.model.training import noise_level
from ccn_tasks.outcome.predictor import make_law

# The operations of `data.arrays` that a law's mean needs, with gradients.
_TORCH = SimpleNamespace(
    constant=partial(torch.tensor, dtype=torch.float64),
    double=Tensor.double,
    exp=torch.exp,
    minimum=torch.clamp_max,
    ndtr=torch.special.ndtr,
    sum=torch.sum,
)


class Lesson:
    """Every row is taken under every arm. In a mixture, the last axis runs through the rows once for each arm."""

    def __init__(self, ensemble: Fitted, x: np.ndarray, generator: torch.Generator) -> None:
        self.support, self.arms, self.x = ensemble.support, len(ensemble.arms), inputs(x)
        self.design = ensemble.networks[0].designs[:-CHANNELS].repeat_interleave(len(x), 1)
        members = Mixture(*map(torch.cat, zip(*map(self.answers, ensemble.networks), strict=True)))
        share, pairs = torch.tensor(ensemble.members.share).float(), torch.arange(self.arms * len(x))
        self.noise = noise_level(members, len(self.support.atoms))
        self._unit, self._z, self._counts = ensemble.study["outcome_sd"], None, None
        if self.support.body:
            drawn = torch.multinomial(share, len(pairs), replacement=True, generator=generator)
            noise = 1.2 * probe_noise(1, generator, torch.device("cpu"), len(pairs))
            self._z, counts = losses.probes(Mixture(*(part[drawn, :, pairs].T[None] for part in members)), noise)
            self._counts = counts.expand_as(self._z) * counts.shape[1] / noise.shape[1]  # one normal has every probe
        self._g = torch.tensordot(share, self._probed(members)[0], 1)
        self._least = F.binary_cross_entropy(self._g, self._g, reduction="none")
        self._mean = share.double() / share.double().sum() @ self._means(members)
        self.disagreement = torch.tensordot(share.double(), self.errors(members), 1).clamp(min=1e-12)

    def answers(self, network: Network) -> Mixture:
        return Mixture(*(torch.cat(parts, 2) for parts in zip(*network(self.x), strict=True)))

    def errors(self, mixture: Mixture) -> Tensor:
        """(members, 3, rows): the excess g-loss in nats, then the squared errors of the means and of the effects."""
        g, _, weight = self._probed(mixture)
        excess = (F.binary_cross_entropy(g, self._g.expand_as(g), reduction="none") - self._least) * weight
        excess, away = (
            part.unflatten(1, (self.arms, -1)) for part in (excess.sum(1), self._means(mixture) - self._mean)
        )
        effects = away - away.mean(1, keepdim=True)
        return torch.stack([excess.mean(1), away.square().mean(1), effects.square().mean(1)], 1)

    def _probed(self, mixture: Mixture) -> tuple[Tensor, Tensor, Tensor]:
        return losses.g_values(self.support, mixture, self.design[0], self._z, self._counts)

    def _means(self, mixture: Mixture) -> Tensor:

        return make_law(_TORCH, self.support, *mixture).mean() / self._unit
