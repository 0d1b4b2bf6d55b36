"""The training loop of the default architecture. Member i never sees fold i."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ccn_tasks.model import losses
from ccn_tasks.model.network import COMPONENTS, Mixture, Network
from ccn_tasks.model.priors import Prior, Recipe
from ccn_tasks.model.rows import Rows

BATCH, JUDGED = 768, 16
SWEEP = 0.55  # of a dense recipe's steps try ever weaker weight decay. The rest settle at the best.
SHAPE_WAITS = 0.3  # of the steps, or else the shape would take on what is only a change of spread
Progress = Callable[[int], object]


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


def default_steps(rows: int) -> int:
    return int(np.clip(450 * (rows / 700) ** 0.4, 450, 6000))


def batches(network: Network, rows: Rows) -> list[Batch]:
    device, count, made = network.first.device, math.ceil(len(rows) / BATCH), []
    edges = np.linspace(0, len(rows), count + 1).astype(int)
    for start, stop in zip(edges[:-1], edges[1:], strict=True):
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


def factual(network: Network, batch: Batch) -> Mixture:
    features = network.represent(batch.x, network.embed(batch.x) if batch.terms is None else batch.terms)
    return network.mixture(network.channels(features, batch.design), batch.design)


def train(
    network: Network,
    rows: Rows,
    recipe: Recipe,
    *,
    steps: int,
    alpha: float,
    beta: float,
    generator: torch.Generator,
    progress: Progress,
) -> None:
    """Minimise g-loss + alpha * Wass-loss + beta * Assign-loss + prior, for all members at once."""
    support, device = network.support, network.first.device
    data = batches(network, rows)
    optimiser = _Adam(network)
    prior = Prior(network, recipe, optimiser.index, round(len(rows) * (1 - 1 / rows.folds)))
    noise = probe_noise(rows.folds, generator, device)
    windows = torch.randint(7 * BATCH, (steps,), generator=generator).tolist()
    shares = torch.tensor(np.bincount(rows.arm, rows.weight) / len(rows), dtype=torch.float32, device=device)
    best = _Best(network, data[:JUDGED], noise) if recipe.dense else None
    sweep, decay = round(SWEEP * steps) if best else 0, 0.0

    for step, window in enumerate(windows):
        batch, done = data[step % len(data)], step / steps
        features = network.represent(batch.x, network.embed(batch.x) if batch.terms is None else batch.terms)
        mixture = network.mixture(network.channels(features, batch.design), batch.design)
        z, counts = losses.probes(mixture, noise[..., window : window + len(batch.y)]) if support.body else (None, None)
        loss = (losses.g_loss(support, mixture, batch.y, z, counts) * batch.seen).sum()
        if features.logits is not None:
            arms = batch.design[1:] * batch.seen[:, None]
            if beta:
                loss = loss + beta * losses.assign_loss(features.logits, arms)
            if alpha:
                contrast = (arms / shares[:, None] - batch.seen[:, None]).mT
                loss = loss + alpha * losses.wass_loss(features.phi_w, network.critic, network.critic_bias, contrast)
        if best and step == sweep:
            decay = best.restore(optimiser.weights)
        elif step < sweep:
            decay = len(rows) ** 0.5 * recipe.top * (recipe.bottom / recipe.top) ** (step / sweep)
        if step % 10 == 0:
            prior.rescale(_noise_level(mixture, len(support.atoms)), decay)
            progress(min(10, steps - step))
        gradient = optimiser.gradient(loss)
        prior.add_gradient(gradient, optimiser.weights, min(1.0, done / recipe.warm))
        if done < SHAPE_WAITS:
            gradient.index_fill_(0, prior.shaping, 0.0)
        cooling = 0.5 + 0.5 * math.cos(math.pi * max(step - sweep, 0) / max(steps - sweep, 1))
        optimiser.step(gradient, recipe.rate * min(1.0, (step + 1) / 15) * cooling)
        if alpha and features.logits is not None:
            network.critic.data /= network.critic.data.norm(dim=2, keepdim=True).clamp_(min=1)
        if best and step < sweep:
            best.watch(optimiser.weights, decay, judge=(sweep - 1 - step) % max(sweep // 10, 1) == 0)
    _cap_growth(network, data)


def _noise_level(mixture: Mixture, atoms: int) -> float:
    """The spread that, divided by the root of the row count, is the standard error of a location coefficient."""
    chance = mixture.chance.detach()
    if not mixture.scale.shape[1]:
        return float((2 * (1 - chance.square().sum(1)).mean() + 1e-3) ** -0.5)
    body = chance[:, atoms:]
    return float(((body * mixture.scale.detach().log()).sum() / body.sum()).exp() / body.sum(1).mean().sqrt())


@torch.no_grad()
def _cap_growth(network: Network, data: list[Batch]) -> None:
    """Stop the exponential units a little beyond the training rows, so that nothing blows up far from them."""
    layout, most = network.layout, None
    units = slice(layout.width - layout.growth, layout.width)
    for batch in data[:64]:
        raw = network.first[:, units] @ batch.x
        if layout.terms:
            raw = raw + network.from_terms[:, units] @ network.embed(batch.x)
        most = raw.amax(2, True) if most is None else torch.maximum(most, raw.amax(2, True))
    network.ceiling = torch.minimum(network.ceiling, most + 1.5)


class _Adam:
    """Adam on one flat vector that backs every parameter: a few operations a step, whatever the layers."""

    SPEED = {"level": 3.0, "table": 2.0, "e_bias": 3.0, "critic": -1.0, "critic_bias": -1.0}  # the critic climbs

    def __init__(self, network: Network) -> None:
        named = dict(network.named_parameters())
        sizes = [parameter.numel() for parameter in named.values()]
        self.weights = torch.cat([parameter.data.flatten() for parameter in named.values()])
        self.grad, self.mean, self.square, self.speed = torch.zeros(4, len(self.weights), device=self.weights.device)
        self.index, self.count = {}, 0
        pieces = (v.split(sizes) for v in (self.weights, self.grad, self.speed, torch.arange(len(self.weights))))
        for (name, parameter), weights, grad, speed, index in zip(named.items(), *pieces, strict=True):
            parameter.data, parameter.grad = weights.view(parameter.shape), grad.view(parameter.shape)
            speed.fill_(self.SPEED.get(name, 1.0))
            self.index[name] = index.view(parameter.shape)
        # Adam moves every weight alike, so the sum over many inputs needs a smaller step.
        self.speed[self.index["first"].to(self.speed.device)] = min(1.0, (30 / network.layout.features) ** 0.5)

    def gradient(self, loss: Tensor) -> Tensor:
        self.grad.zero_()
        loss.backward()
        return self.grad.nan_to_num_(0.0, 0.0, 0.0)

    def step(self, gradient: Tensor, rate: float) -> None:
        self.count += 1
        self.mean.lerp_(gradient, 0.1)
        self.square.lerp_(gradient * gradient + 1e-16, 0.03)
        correction = math.sqrt(1 - 0.97**self.count) / (1 - 0.9**self.count)
        self.weights.addcdiv_(self.mean * self.speed, self.square.sqrt(), value=-rate * correction)


class _Best:
    """As weight decay eases, keeps the running average of the weights that held-out rows like best."""

    def __init__(self, network: Network, data: list[Batch], noise: Tensor) -> None:
        self.network, self.data, self.noise = network, data, noise
        self.average: Tensor | None = None
        self.kept: list[Mixture] = []

    @torch.no_grad()
    def watch(self, weights: Tensor, decay: float, judge: bool) -> None:
        self.average = weights.clone() if self.average is None else self.average.lerp_(weights, 0.06)
        if not judge:
            return
        live = weights.clone()
        weights.copy_(self.average)
        found = [factual(self.network, batch) for batch in self.data]
        weights.copy_(live)
        if not self.kept or self.loss(found, found + self.kept) < self.loss(self.kept, found + self.kept):
            self.weights, self.decay, self.kept = self.average.clone(), decay, found

    def restore(self, weights: Tensor) -> float:
        weights.copy_(self.weights)
        return self.decay

    def loss(self, mixtures: list[Mixture], probing: list[Mixture]) -> float:
        """The held-out g-loss. Two candidates compare fairly only at the same z, so both supply probes."""
        support, total = self.network.support, 0.0
        for mixture, batch, source in zip(mixtures * 2, self.data * 2, probing, strict=True):
            z, counts = losses.probes(source, self.noise[..., : len(batch.y)]) if support.body else (None, None)
            total += float((losses.g_loss(support, mixture, batch.y, z, counts) * batch.held).sum())
        return total
