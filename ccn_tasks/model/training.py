"""The training loop of the default architecture."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ccn_tasks.model import losses
from ccn_tasks.model.batches import BATCH, Batch, batches, probe_noise
from ccn_tasks.model.network import Mixture, Network
from ccn_tasks.model.optimiser import Adam
from ccn_tasks.model.priors import Prior, Recipe
from ccn_tasks.model.shapes import restart_shapes
from ccn_tasks.model.starts import start_smooth
from ccn_tasks.model.sweep import Sweep
from ccn_tasks.regression.evidence import Posterior
from ccn_tasks.regression.rows import Rows

JUDGED = 16  # batches
PRUNED = 1e-4  # Adam leaves a pruned weight jittering below this. At exactly zero, export can drop its unit.
# As shares of the steps:
PRUNING_FULL = 0.05  # eased in any later, the network memorises its rows and never recovers
SHAPE_WAITS = 0.3  # or else the shape would take on what is only a change of spread

Progress = Callable[[int], object]


def default_steps(rows: int) -> int:
    return int(np.clip(450 * (rows / 700) ** 0.4, 450, 6000))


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
    posteriors: Sequence[Posterior] = (),
) -> None:
    """Minimise g-loss + alpha * Wass-loss + beta * Assign-loss + prior, for all members at once."""
    support, device = network.support, network.first.device
    data = batches(network, rows)
    optimiser = Adam(network)
    noise = probe_noise(rows.folds, generator, device)
    windows = torch.randint(7 * BATCH, (steps,), generator=generator).tolist()
    shares = torch.tensor(np.bincount(rows.arm, rows.weight) / len(rows), dtype=torch.float32, device=device)
    prior = Prior(network, recipe, optimiser.index, shares * len(rows) * (1 - 1 / rows.folds))
    if posteriors:
        start_smooth(network, posteriors, prior, optimiser)
    sweep = Sweep(network, prior, optimiser, data[:JUDGED], noise, steps) if recipe.dense else None
    reshaping = (round(SHAPE_WAITS * steps), sweep.stop + 1 if sweep else round(0.6 * steps))

    for step, window in enumerate(windows):
        batch, done = data[step % len(data)], step / steps
        features = network.represent(batch.x, batch.terms)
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
        if step % 10 == 0:
            spread = noise_level(mixture, len(support.atoms))
            prior.rescale(spread, sweep.decay(step, spread) if sweep else 0.0)
            progress(min(10, steps - step))

        gradient = optimiser.gradient(loss)
        prior.add_gradient(gradient, optimiser.weights, min(1.0, done / PRUNING_FULL))
        if done < SHAPE_WAITS:
            gradient.index_fill_(0, prior.shaping, 0.0)
        hot = sweep.stop if sweep else 0
        cooling = 0.5 + 0.5 * math.cos(math.pi * max(step - hot, 0) / max(steps - hot, 1))
        optimiser.step(gradient, recipe.rate * min(1.0, (step + 1) / 15) * cooling)
        if alpha and features.logits is not None:
            network.critic.data /= network.critic.data.norm(dim=2, keepdim=True).clamp_(min=1)
        if sweep:
            sweep.after(step)
        if step in reshaping and restart_shapes(network, data[:JUDGED]):
            body = optimiser.index["table"][:, len(support.atoms) :]
            prior.centre[body] = optimiser.weights[body]
            if sweep:  # what came before cannot be averaged with what comes after
                sweep.average.copy_(optimiser.weights)
    _cap_growth(network, data)
    for layer in (network.head, network.deep):
        layer.data[layer.data.abs() < PRUNED] = 0


def noise_level(mixture: Mixture, atoms: int) -> float:
    """The spread that, divided by the root of the row count, is the standard error of a location coefficient."""
    chance = mixture.chance.detach()
    if not mixture.scale.shape[1]:
        return float((2 * (1 - chance.square().sum(1)).mean() + 1e-3) ** -0.5)
    body = chance[:, atoms:]
    return float(((body * mixture.scale.detach().log()).sum() / body.sum()).exp() / body.sum(1).mean().sqrt())


@torch.no_grad()
def _cap_growth(network: Network, data: list[Batch]) -> None:
    """Stop the exponential units a little beyond the training rows, so that nothing blows up far from them."""
    units = slice(network.layout.width - network.layout.growth, network.layout.width)
    most = [(network.first[:, units] @ batch.x).amax(2, True) for batch in data[:64]]
    network.ceiling = torch.minimum(network.ceiling, torch.stack(most).amax(0) + 1.5)
