"""Training the published architecture. The sizes, rates and schedules follow a public port of the authors' code."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ccn_tasks.arrays import NUMPY
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.nn.optimiser import Weights
from ccn_tasks.model.nn.paper import GRID, Paper, Perceptron
from ccn_tasks.model.nn.tensors import TORCH, tensor
from ccn_tasks.model.run import Run
from ccn_tasks.outcome.support import Support
from ccn_tasks.settings import Settings

BATCH = 128
PHI = 25
CRITIC_STEPS = 5
CLIP = 0.01
STEPS = 20_000
RATE = 1e-4
ALPHA = 5e-4
BETA = 1e-5
FEW_ROWS = 2000
FADED = 1e-4  # of the first learning rate. A smaller step is lost to rounding, so the network is left as it is


class Schedule(NamedTuple):
    """The initialisation and learning rates. The authors' code has one set for IHDP's 672 rows, and one for EDU."""

    g_sd: float | None  # of g's first weights. None is torch's default
    critic_rate: float
    critic_decay: float  # the factor on the learning rate after each step
    phi_decay: float  # the same for the phis and e


FOR_FEW_ROWS = Schedule(1e-3, 1e-3, 0.998, 0.998)
FOR_MANY_ROWS = Schedule(None, 5e-4, 0.999, 1.0)


def train_paper(rows: Rows, settings: Settings, run: Run) -> Paper:
    """Train and return the paper's networks. Each step updates any learned f, then g and the phis, then the critic."""
    training = _Training(rows, settings, run)
    for step in range(settings.steps or STEPS):
        training.step(step)
        run.progress(1)
    return training.weights.at_rest()


class _Training:
    def __init__(self, rows: Rows, settings: Settings, run: Run) -> None:
        self.device = run.device
        self.rng = np.random.default_rng(settings.seed)
        self.schedule = FOR_FEW_ROWS if len(rows) < FEW_ROWS else FOR_MANY_ROWS
        self.weights = Weights(_untrained(rows, settings, self.schedule, self.rng), run.device)
        self.network = network = self.weights.layer
        self.alpha = (ALPHA if settings.alpha is None else settings.alpha) * (settings.method == "FCCN")
        self.beta = BETA if settings.beta is None else settings.beta
        self.learns_z = settings.z == "learned"
        self.z_range = network.grid[[0, -1]].tolist()

        self.x = tensor(rows.x.T, run.device)
        self.y = tensor(network.support.latent(NUMPY, rows.y), run.device)
        self.arm = tensor(rows.arm, run.device)
        self.weight = tensor(rows.weight / rows.weight.mean(), run.device)
        by_arm = tensor(rows.indicators / rows.shares[:, None], run.device) * self.weight
        self.contrast = by_arm[1:] - by_arm[:1]

        self.g = torch.optim.Adam(_parameters(*network.g), RATE, fused=True)
        self.f = torch.optim.Adam(_parameters(*network.f), RATE, fused=True)
        self.critic = torch.optim.RMSprop(_parameters(network.critic), foreach=True)
        self.phis: list[torch.optim.Optimizer] = []
        if network.e:
            self.phis.append(torch.optim.RMSprop(_parameters(network.phi_w, network.phi_a), foreach=True))
            self.phis.append(torch.optim.Adam(_parameters(network.e), fused=True))

    def step(self, step: int) -> None:
        phi_rate = self.schedule.phi_decay**step
        phis = self.phis if phi_rate > FADED else []
        for optimiser in phis:
            optimiser.param_groups[0]["lr"] = RATE * phi_rate
        batch = self._batch()
        with torch.set_grad_enabled(bool(phis)):
            s, logits = self.network.represent(TORCH, self.x[:, batch])
        loss = self._g_loss(s, batch)
        if phis and logits is not None:
            assign_loss = (F.cross_entropy(logits.T, self.arm[batch], reduction="none") * self.weight[batch]).mean()
            loss = loss + self.alpha * self._wass_loss(s[:PHI], batch) + self.beta * assign_loss
        _descend([self.g, *phis], loss)

        critic_rate = self.schedule.critic_decay**step
        if self.alpha and critic_rate > FADED:
            self.critic.param_groups[0]["lr"] = self.schedule.critic_rate * critic_rate
            self._train_critic()

    def _batch(self) -> Tensor:
        return tensor(self.rng.choice(len(self.y), min(BATCH, len(self.y)), replace=False), self.device)

    def _g_loss(self, s: Tensor, batch: Tensor) -> Tensor:
        """Return the batch's mean g-loss, with each row under its own arm. If z is learned, also update f."""
        network = self.network
        low, high = self.z_range
        q = tensor(self.rng.random(len(batch)), self.device)
        g_loss = f_loss = s.new_zeros(())
        for arm in range(network.arms):
            own = (self.arm[batch] == arm).nonzero()[:, 0]
            z = low + (high - low) * q[own]
            if self.learns_z:
                fixed = s[:, own].detach()
                z = z + network.ask(TORCH, network.f, arm, fixed, q[own])[0] * (high - low)
                f_loss = f_loss + (q[own] - network.ask(TORCH, network.g, arm, fixed, z)[0].sigmoid()).square().sum()
            logit = network.ask(TORCH, network.g, arm, s[:, own], z.detach())[0]
            below = (self.y[batch[own]] < z).float()
            g_loss = g_loss + F.binary_cross_entropy_with_logits(logit, below, self.weight[batch[own]], reduction="sum")
        if self.learns_z:
            _descend([self.f], f_loss / len(batch))
        return g_loss / len(batch)

    def _wass_loss(self, phi_w: Tensor, batch: Tensor) -> Tensor:
        return (self.network.critic(TORCH, phi_w) * self.contrast[:, batch]).mean(1).sum()

    def _train_critic(self) -> None:
        batches = torch.cat([self._batch() for _ in range(CRITIC_STEPS)])
        with torch.no_grad():
            phi_w = self.network.represent(TORCH, self.x[:, batches])[0][:PHI]
        for own_phi_w, batch in zip(phi_w.chunk(CRITIC_STEPS, 1), batches.chunk(CRITIC_STEPS), strict=True):
            _descend([self.critic], -self._wass_loss(own_phi_w, batch))
            for parameter in _parameters(self.network.critic):
                parameter.data.clamp_(-CLIP, CLIP)


def _support(y: np.ndarray) -> Support:
    """Return a discrete support on an even grid from min(y) - scale to max(y) + scale.

    The scale is 1, as in the authors' code, unless the outcome's spread is far from the benchmarks'. Such an outcome is
    rescaled to their spread.
    """
    scale = float(y.std() / np.clip(y.std(), 1, 50))
    centre = float(y.mean()) if abs(y.mean()) > 5 * y.std() else 0.0
    grid = np.linspace(y.min() - scale, y.max() + scale, GRID)
    return Support(centre, scale, atoms=tuple(grid.tolist()), body=False)


def _untrained(rows: Rows, settings: Settings, schedule: Schedule, rng: np.random.Generator) -> Paper:
    features = rows.x.shape[1]
    arms = rows.arms
    per_arm = settings.learner == "T"
    adjusted = settings.method == "FCCN"
    sizes = [(2 * PHI + arms - 1 if adjusted else features) + arms * (not per_arm) + 1, 100, 80, 1]
    count = arms if per_arm else 1
    g = tuple(Perceptron.random(sizes, rng, schedule.g_sd) for _ in range(count))
    f = tuple(Perceptron.random(sizes, rng) for _ in range(count))
    critic = Perceptron.random([PHI, 50, arms - 1], rng)

    low, high = rows.x.min(0), rows.x.max(0)
    is_binary = ((rows.x == low) | (rows.x == high)).all(0) & (high > low)
    origin = np.where(is_binary, low, 0.0)[:, None]
    unit = np.where(is_binary, high - low, 1.0)[:, None]
    plain = Paper(_support(rows.y), arms, None, None, None, critic, g, f, origin, unit)
    if not adjusted:
        return plain
    phi_w, phi_a = (Perceptron.random([features, 100, PHI], rng) for _ in range(2))
    return replace(plain, phi_w=phi_w, phi_a=phi_a, e=Perceptron.random([PHI, arms - 1], rng))


def _parameters(*networks: Perceptron | None) -> list[Tensor]:
    return [each for net in networks if net for layer in net.layers for each in (layer.weight, layer.bias)]


def _descend(optimisers: list[torch.optim.Optimizer], loss: Tensor) -> None:
    """Take one gradient step on the loss, which updates these optimisers' parameters and no others."""
    parameters = [parameter for optimiser in optimisers for parameter in optimiser.param_groups[0]["params"]]
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        parameter.grad = gradient.contiguous()
    for optimiser in optimisers:
        optimiser.step()
