"""The course of a dense recipe: a ridge regression, then hidden units for as long as held-out rows gain from them."""

import math

import torch
from torch import Tensor

from ccn_tasks.model import losses
from ccn_tasks.model.batches import Batch, factual
from ccn_tasks.model.network import CHANNELS, Mixture, Network
from ccn_tasks.model.optimiser import Adam
from ccn_tasks.model.priors import Prior

START, STOP, CHECKS = 0.2, 0.85, 12  # the first two as shares of the steps
STRONGEST, WEAKEST = 0.04, 0.003  # weight decay, as a share of what keeps a unit from growing on noise alone


class Sweep:
    """Eases the hidden units' weight decay from `start` to `stop`, and then returns to the best running average.

    From there on the hidden units are fixed, while the linear slopes, the spread and the shape settle.
    """

    def __init__(
        self, network: Network, prior: Prior, optimiser: Adam, data: list[Batch], noise: Tensor, steps: int
    ) -> None:
        self.network, self.prior, self.optimiser, self.data, self.noise = network, prior, optimiser, data, noise
        self.start, self.stop = int(START * steps), int(STOP * steps)
        self.speed, self.hidden = optimiser.speed.clone(), prior.swept > 0
        network.head.data[:, ::CHANNELS] = 0
        optimiser.speed[self.hidden] = 0
        self.average, self.best = optimiser.weights.clone(), optimiser.weights.clone()
        self.kept: list[Mixture] = []

    def decay(self, step: int, spread: float) -> float:
        if 30 <= step < self.start:
            self.prior.learn_ridge(self.optimiser.weights, spread)
        done = min(max(step - self.start, 0) / max(self.stop - self.start, 1), 1)
        threshold = math.sqrt(self.prior.rows * (5 + self.network.layout.features)) / spread
        return threshold * STRONGEST * (WEAKEST / STRONGEST) ** done

    @torch.no_grad()
    def after(self, step: int) -> None:
        weights = self.optimiser.weights
        self.average.lerp_(weights, max(0.06, 1 / (step + 1)))
        if step == self.start:
            self.optimiser.speed.copy_(self.speed)
        if self.start <= step <= self.stop and (step - self.start) % max((self.stop - self.start) // CHECKS, 1) == 0:
            live = weights.clone()
            weights.copy_(self.average)
            found = [factual(self.network, batch) for batch in self.data]
            weights.copy_(live)
            if not self.kept or self.loss(found, found + self.kept) < self.loss(self.kept, found + self.kept):
                self.best, self.kept = self.average.clone(), found
        if step == self.stop:
            weights.copy_(self.best)
            self.optimiser.speed[self.hidden] = 0

    def loss(self, mixtures: list[Mixture], probing: list[Mixture]) -> float:
        """The held-out g-loss. Two candidates compare fairly only at the same z, so both supply probes."""
        support, total = self.network.support, 0.0
        for mixture, batch, source in zip(mixtures * 2, self.data * 2, probing, strict=True):
            z, counts = losses.probes(source, self.noise[..., : len(batch.y)]) if support.body else (None, None)
            total += float((losses.g_loss(support, mixture, batch.y, z, counts) * batch.held).sum())
        return total
