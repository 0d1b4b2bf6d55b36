"""Training a sparse network: g-loss + alpha * Wass-loss + prior, for all members at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ccn_tasks.model import losses
from ccn_tasks.model.batches import BATCH, Batch, batches
from ccn_tasks.model.mixtures import Family
from ccn_tasks.model.network import Network
from ccn_tasks.model.optimiser import Optimiser
from ccn_tasks.model.priors import Penalty, Prior
from ccn_tasks.model.shapes import reshaped
from ccn_tasks.model.tensors import TORCH, tensor
from ccn_tasks.outcome.law import Law
from ccn_tasks.regression.rows import Rows

WARMING, REVIEWED = 15, 10  # steps: of a rising rate, and between looks at the noise
KEPT_BATCHES = 64  # with more, the terms are computed afresh at each step, to bound memory
SHAPED_ROWS = 12_000
# As shares of the steps:
PRUNING_FULL = 0.05  # eased in any later, the network memorises its rows and never recovers
SHAPE_WAITS = 0.3  # or else the shape would take on what is only a change of spread
RESHAPING = (SHAPE_WAITS, 0.6)
RIDGE_LEARNS = (0.05, 0.35)
HEADROOM = 1.5  # an exponential unit stops this far beyond the training rows, so that nothing blows up

Progress = Callable[[int], object]


@dataclass(frozen=True)
class Start:
    network: Network
    prior: Prior
    rate: float
    effort: float = 1.0  # the share of the default steps, which is less from a start that is already fitted


@dataclass(frozen=True)
class Run:
    """What all of a fit's training shares. With no `steps`, each network has its own default."""

    family: Family
    steps: int | None
    alpha: float
    seed: int
    device: torch.device
    progress: Progress
    horizon: float | None = None


def default_steps(rows: Rows) -> int:
    return int(np.clip(450 * (len(rows) / 700) ** 0.35, 450, 6000))


def train(start: Start, rows: Rows, run: Run) -> Network:
    family, prior, steps = run.family, start.prior, run.steps or round(start.effort * default_steps(rows))
    rng = np.random.default_rng(run.seed)
    reshaping = [round(share * steps) for share in RESHAPING]
    data = batches(family, rows, run.device)
    kept = [start.network.inputs(TORCH, batch.x) for batch in data] if len(data) <= KEPT_BATCHES else None
    noise = losses.probe_noise(rng, rows.folds, 8 * BATCH, run.device)
    optimiser = Optimiser(start.network, prior.speed * ~prior.waits, run.device)
    penalty = Penalty(prior, rows.shares * rows.weight.sum() * (1 - 1 / rows.folds), run.device)

    for step, window in enumerate(rng.integers(7 * BATCH, size=steps)):
        network, batch, done = optimiser.layer, data[step % len(data)], step / steps
        inputs = kept[step % len(data)] if kept else network.inputs(TORCH, batch.x)
        loss, law = _loss(network, inputs, batch, noise[..., window : window + len(batch.y)], run)
        if step % REVIEWED == 0:
            level = noise_level(law, batch.seen)
            if prior.learns_ridge and RIDGE_LEARNS[0] <= done < RIDGE_LEARNS[1]:
                penalty.learn_ridge(optimiser.values, level)
            penalty.rescale(level)
            run.progress(min(REVIEWED, steps - step))
        penalty.add_gradient(optimiser.differentiate(loss), optimiser.values, min(1.0, done / PRUNING_FULL))
        optimiser.step(start.rate * min(1.0, (step + 1) / WARMING) * (0.5 + 0.5 * math.cos(math.pi * done)))

        if step == round(SHAPE_WAITS * steps):
            optimiser.speed = tensor(prior.speed, run.device)
        if step in reshaping and (better := reshaped(optimiser.at_rest(), family, rows[:SHAPED_ROWS])):
            assert prior.at.g.table
            optimiser.place(better.vector())
            body = prior.at.g.table.level[:, family.atoms :]
            penalty.centre[body] = optimiser.values[body]
    return _finished(optimiser.at_rest(), rows)


def _loss(network: Network, inputs: Tensor, batch: Batch, noise: Tensor, run: Run) -> tuple[Tensor, Law]:
    phi_w = network.phi_w(TORCH, inputs) if network.phi_w else None
    law = network.g.law(TORCH, run.family, network.g.heads(TORCH, inputs, phi_w), batch.given)
    probes = losses.draw_probes([law], noise, run.horizon)
    loss = (losses.g_loss(law, probes, probes.labels(batch.y, batch.censored, [law])) * batch.seen).sum()
    if network.critic is not None and phi_w is not None:
        loss = loss + run.alpha * losses.wass_loss(phi_w, network.critic, batch.contrast)
    return loss, law


@torch.no_grad()
def noise_level(law: Law, weight: Tensor) -> float:
    """The spread that, divided by the root of the row count, is the standard error of a location's coefficient."""
    weight = (weight / (weight.sum() + 1e-12))[:, None]
    if not law.support.body:
        return float((2 * (weight * law.mass * (1 - law.mass)).sum() + 1e-3) ** -0.5)
    body = (weight * law.weight).sum() + 1e-6
    return float(((weight * law.weight * law.scale.log()).sum() / body).exp() / body.sqrt())


def _finished(network: Network, rows: Rows) -> Network:
    """Less what only training needs, and with a ceiling on each exponential."""
    phi_w = network.phi_w
    if phi_w is not None and (indices := phi_w.ceiling.shape[1]):
        inputs = network.inputs(TORCH, tensor(rows.x[: KEPT_BATCHES * BATCH].T))
        highest = phi_w.units(TORCH, inputs)[:, -indices:].amax(2, True).numpy()
        phi_w = replace(phi_w, ceiling=np.minimum(phi_w.ceiling, highest + HEADROOM))
    return replace(network, phi_w=phi_w, g=network.g.by_arm(), critic=None)
