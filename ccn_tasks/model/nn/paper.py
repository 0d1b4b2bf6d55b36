"""The original architecture: a free-form g with a clipped critic, read off a grid."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ccn_tasks.arrays import NUMPY, A, Array, InferenceOps, Ops
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.nn.layers import Dense, Layer
from ccn_tasks.model.nn.optimiser import Weights
from ccn_tasks.model.nn.tensors import TORCH, tensor
from ccn_tasks.model.run import Run
from ccn_tasks.outcome.law import Law
from ccn_tasks.outcome.support import Support
from ccn_tasks.settings import Settings

GRID = 3000
BATCH = 128
PHI = 25
CRITIC_STEPS = 5
CLIP = 0.01
FEW_ROWS = 2000  # the original has one schedule for IHDP's 672 rows, and another for EDU's thousands
STEPS = 20_000
ALPHA = 5e-4
BETA = 1e-5


@dataclass(frozen=True)
class Perceptron(Layer):
    """Dense layers with ELU between them."""

    layers: tuple[Dense, ...]

    @classmethod
    def random(cls, sizes: list[int], rng: np.random.Generator, sd: float | None = None) -> "Perceptron":
        """As torch starts a linear layer, or with normal weights of this sd."""
        layers = []
        for inputs, outputs in pairwise(sizes):
            weight, bias = (rng.uniform(-1, 1, (outputs, size)) / math.sqrt(inputs) for size in (inputs, 1))
            layers.append(Dense(rng.normal(0, sd, weight.shape) if sd else weight, bias))
        return cls(tuple(layers))

    def __call__(self, xp: Ops[A], x: A, last: Any = None) -> A:
        """`last` is one more input, which may have axes of its own before the features."""
        first, *rest = self.layers
        if last is None:
            x = first(xp, x)
        else:
            x = xp.affine(first.weight[:, :-1], x, first.bias) + last * first.weight[:, -1:]
        for layer in rest:
            x = layer(xp, xp.elu(x))
        return x


@dataclass(frozen=True)
class Paper(Layer):
    """For CCN there are no phis. The S-learner has one g and one f, which read the arm."""

    support: Support
    arms: int
    phi_w: Perceptron | None
    phi_a: Perceptron | None
    e: Perceptron | None
    critic: Perceptron
    g: tuple[Perceptron, ...]
    f: tuple[Perceptron, ...]

    @property
    def grid(self) -> np.ndarray:
        return self.support.latent(NUMPY, np.array(self.support.atoms))

    def represent(self, xp: Ops[A], x: A) -> tuple[A, A | None]:
        """S, and the logits of the propensity."""
        if not (self.phi_w and self.phi_a and self.e):
            return x, None
        phi_a = self.phi_a(xp, x)
        logits = xp.concatenate([0.0 * x[:1], self.e(xp, phi_a)])
        return xp.concatenate([self.phi_w(xp, x), phi_a, xp.softmax(logits[None])[0][1:]]), logits

    def ask(self, xp: Ops[A], networks: tuple[Perceptron, ...], arm: int, s: A, value: A) -> A:
        """The output of an arm's g or f at `value`, which is z or q."""
        if len(networks) > 1:
            return networks[arm](xp, s, value)
        return networks[0](xp, xp.concatenate([s, 0.0 * s[:1] + xp.constant(np.eye(self.arms)[:, [arm]], s)]), value)

    def laws(self, xp: InferenceOps, x: Array) -> list[Law]:
        """The mass at each point of the grid. Sorting makes a CDF of a g that is not monotone."""
        s = self.represent(xp, x)[0]
        zero = 0.0 * x[:1]
        laws = []
        for arm in range(self.arms):
            g = xp.sigmoid(self.ask(xp, self.g, arm, s, self.grid[:, None, None])).reshape((GRID, -1))
            cdf = xp.sort(g)[: GRID - 1]
            mass = xp.concatenate([cdf, zero + 1.0]) - xp.concatenate([zero, cdf])
            laws.append(Law(xp, self.support, None, None, None, mass[None]))
        return laws


def paper_support(y: np.ndarray) -> Support:
    """The grid, from min y - 1 to max y + 1.

    The original takes the outcome as it is. One whose spread is far from the benchmarks' is rescaled to theirs.
    """
    scale = float(y.std() / np.clip(y.std(), 1, 50))
    centre = float(y.mean()) if abs(y.mean()) > 5 * y.std() else 0.0
    grid = np.linspace(y.min() - scale, y.max() + scale, GRID)
    return Support(centre, scale, atoms=tuple(grid.tolist()), body=False)


def train_paper(rows: Rows, settings: Settings, run: Run) -> Paper:
    """Train as the paper does: the critic, then f if it is learned, then g and the phis, in turn."""
    device = run.device
    rng = np.random.default_rng(settings.seed)
    weights = Weights(_untrained(rows, settings, rng), device)
    network = weights.layer
    alpha = (ALPHA if settings.alpha is None else settings.alpha) * (settings.method == "FCCN")
    beta = BETA if settings.beta is None else settings.beta
    x, y, arm = (tensor(values, device) for values in (rows.x.T, network.support.latent(NUMPY, rows.y), rows.arm))
    weight = tensor(rows.weight / rows.weight.mean(), device)
    indicator = tensor(rows.indicators / rows.shares[:, None], device) * weight
    contrast = indicator[1:] - indicator[:1]
    low, high = network.grid[[0, -1]].tolist()

    def wass_loss(phi_w: Tensor, batch: Tensor) -> Tensor:
        return (network.critic(TORCH, phi_w) * contrast[:, batch]).mean(1).sum()

    critic = torch.optim.RMSprop(_parameters(network.critic), 1e-3)
    inverse = torch.optim.Adam(_parameters(*network.f), 1e-4)
    main: list[torch.optim.Optimizer] = [torch.optim.Adam(_parameters(*network.g), 1e-4)]
    if network.phi_w:
        main.append(torch.optim.RMSprop(_parameters(network.phi_w, network.phi_a, network.e), 1e-4))
    # On few rows g starts near zero and the phis soon stop, which is all that holds off overfitting.
    fading = [critic, *main[1:]] if len(rows) < FEW_ROWS else [critic]
    for _ in range(settings.steps or STEPS):
        *critic_batches, batch = tensor(rng.integers(len(rows), size=(1 + CRITIC_STEPS * (alpha > 0), BATCH)), device)
        for own in critic_batches:
            with torch.no_grad():
                phi_w = network.phi_w(TORCH, x[:, own])  # type: ignore[misc]
            _descend([critic], -wass_loss(phi_w, own), limit=CLIP)

        s, logits = network.represent(TORCH, x[:, batch])
        q = tensor(rng.random(BATCH), device)
        loss = f_loss = s.new_zeros(())
        for a in range(rows.arms):
            own = (arm[batch] == a).nonzero()[:, 0]
            z = low + (high - low) * q[own]
            still = s[:, own].detach()
            if settings.z == "learned":
                z = z + network.ask(TORCH, network.f, a, still, q[own])[0] * (high - low)
                f_loss = f_loss + (q[own] - network.ask(TORCH, network.g, a, still, z)[0].sigmoid()).square().sum()
            g = network.ask(TORCH, network.g, a, s[:, own], z.detach())[0]
            below = (y[batch[own]] < z).float()
            total = F.binary_cross_entropy_with_logits(g, below, weight[batch[own]], reduction="sum")
            loss = loss + total / max(len(own), 1)
        if logits is not None:
            loss = loss + beta * (F.cross_entropy(logits.T, arm[batch], reduction="none") * weight[batch]).mean()
            loss = loss + alpha * wass_loss(s[:PHI], batch)
        if settings.z == "learned":
            _descend([inverse], f_loss / BATCH)
        _descend(main, loss)
        for optimiser in fading:
            optimiser.param_groups[0]["lr"] *= 0.998 if len(rows) < FEW_ROWS else 0.999
        run.progress(1)
    return weights.at_rest()


def _untrained(rows: Rows, settings: Settings, rng: np.random.Generator) -> Paper:
    features = rows.x.shape[1]
    arms = rows.arms
    per_arm = settings.learner == "T"
    adjusted = settings.method == "FCCN"
    sizes = [(2 * PHI + arms - 1 if adjusted else features) + arms * (not per_arm) + 1, 100, 80, 1]
    count = arms if per_arm else 1
    g = tuple(Perceptron.random(sizes, rng, 1e-3 if len(rows) < FEW_ROWS else None) for _ in range(count))
    f = tuple(Perceptron.random(sizes, rng) for _ in range(count))
    plain = Paper(paper_support(rows.y), arms, None, None, None, Perceptron.random([PHI, 50, arms - 1], rng), g, f)
    if not adjusted:
        return plain
    phi_w, phi_a = (Perceptron.random([features, 100, PHI], rng) for _ in range(2))
    return replace(plain, phi_w=phi_w, phi_a=phi_a, e=Perceptron.random([PHI, arms - 1], rng))


def _parameters(*networks: Perceptron | None) -> list[Tensor]:
    return [each for net in networks if net for layer in net.layers for each in (layer.weight, layer.bias)]


def _descend(optimisers: list, loss: Tensor, limit: float | None = None) -> None:
    """One step that updates these optimisers' parameters, and no others. With a `limit`, they are then clipped."""
    parameters = [parameter for optimiser in optimisers for parameter in optimiser.param_groups[0]["params"]]
    for optimiser in optimisers:
        optimiser.zero_grad()
    loss.backward(inputs=parameters)
    for optimiser in optimisers:
        optimiser.step()
    for parameter in parameters if limit else ():
        parameter.data.clamp_(-limit, limit)  # type: ignore[operator]
