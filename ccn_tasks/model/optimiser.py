"""The optimiser of the default architecture."""

import math

import torch
from torch import Tensor

from ccn_tasks.model.network import CHANNELS, Network

_SPEED = {"level": 3.0, "table": 2.0, "e_bias": 3.0, "critic": -1.0, "critic_bias": -1.0}  # the critic climbs


class Adam:
    """Adam on one flat vector that backs every parameter: a few operations a step, whatever the layers."""

    def __init__(self, network: Network) -> None:
        named = dict(network.named_parameters())
        sizes = [parameter.numel() for parameter in named.values()]
        self.weights = torch.cat([parameter.data.flatten() for parameter in named.values()])
        self.grad, self.mean, self.square, self.speed = torch.zeros(4, len(self.weights), device=self.weights.device)
        self.index, self.count = {}, 0
        pieces = (
            v.split(sizes)
            for v in (self.weights, self.grad, self.speed, torch.arange(len(self.weights), device=self.weights.device))
        )
        for (name, parameter), weights, grad, speed, index in zip(named.items(), *pieces, strict=True):
            parameter.data, parameter.grad = weights.view(parameter.shape), grad.view(parameter.shape)
            speed.fill_(_SPEED.get(name, 1.0))
            self.index[name] = index.view(parameter.shape)
        # Adam moves every weight alike, so the sum over many inputs needs a smaller step.
        self.speed[self.index["first"]] = min(1.0, (30 / network.layout.features) ** 0.5)
        # An exponential is unstable if it reads terms, which can be very large, or if it drives the spread.
        growing = slice(network.layout.width - network.layout.growth, network.layout.width)
        self.speed[self.index["from_terms"][:, growing]] = 0
        self.speed[self.index["head"].unflatten(1, (-1, CHANNELS))[:, :, 1:, growing]] = 0

    def gradient(self, loss: Tensor) -> Tensor:
        self.grad.zero_()
        loss.backward()
        return self.grad.nan_to_num_(0.0).clamp_(-100, 100)

    def step(self, gradient: Tensor, rate: float) -> None:
        self.count += 1
        self.mean.lerp_(gradient, 0.1)
        self.square.lerp_(gradient * gradient + 1e-16, 0.03)
        correction = math.sqrt(1 - 0.97**self.count) / (1 - 0.9**self.count)
        self.weights.addcdiv_(self.mean * self.speed, self.square.sqrt(), value=-rate * correction)
