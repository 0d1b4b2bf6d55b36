"""Training the default ensemble: one batched network for each recipe that held-out rows call for."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ccn_tasks.model import starts
from ccn_tasks.model.batches import batches, factual
from ccn_tasks.model.judging import combine
from ccn_tasks.model.network import Layout, Network
from ccn_tasks.model.pilots import Pilots, latent_target
from ccn_tasks.model.priors import DENSE, SHARP, SMOOTH, SPARSE, Recipe
from ccn_tasks.model.training import Progress, default_steps, train
from ccn_tasks.outcome.support import Support
from ccn_tasks.regression import evidence, terms
from ccn_tasks.regression.rows import Rows
from ccn_tasks.settings import Settings

ALPHA, BETA = 5e-4, 1.0
JUDGED_ROWS = 25_000
FEW_ROWS, NEAR = 2000, 1.03


def train_ensemble(
    rows: Rows,
    support: Support,
    settings: Settings,
    generator: torch.Generator,
    device: torch.device,
    progress: Progress,
) -> tuple[list[Network], np.ndarray]:
    """The networks and their weights, with the spread calibrated on held-out rows."""
    judged = rows.head(JUDGED_ROWS)
    target = latent_target(judged, support)

    def trained(
        recipe: Recipe, expansions: Sequence[terms.Expansion] = (), posteriors: Sequence[evidence.Posterior] = ()
    ) -> Network:
        factors = terms.pack([found.products for found in expansions])
        sizes = (recipe.name, rows.folds, rows.x.shape[1], rows.arms, recipe.width, recipe.growth, recipe.deep)
        kind = (settings.method == "FCCN", settings.learner == "T")
        layout = Layout(*sizes, *kind, factors.shape[3], factors.shape[1], bounded=recipe.width * recipe.smooth)
        network = Network(layout, support, generator)
        if expansions:
            starts.start_terms(network, expansions, factors, judged)
        elif recipe.growth and not support.atoms:
            starts.start_index(network, judged, target)
        starts.start_atoms(network, rows)
        train(
            network.to(device),
            rows,
            recipe,
            steps=settings.steps or round(recipe.steps * default_steps(len(rows))),
            alpha=ALPHA if settings.alpha is None else settings.alpha,
            beta=BETA if settings.beta is None else settings.beta,
            generator=generator,
            progress=progress,
            posteriors=posteriors,
        )
        if _diverged(network.cpu(), judged, target) and recipe.rate > 0.005:
            return trained(replace(recipe, rate=recipe.rate / 3), expansions, posteriors)
        return network

    networks = [trained(SPARSE)]
    pilots = Pilots(judged, target, networks[0])
    # On a small table, a recipe is trained only if its pilot comes near the first network.
    screened = len(rows) < FEW_ROWS and not support.atoms
    bar = NEAR * pilots.first_error() if screened else np.inf
    if any(found.products for found in pilots.expansions) and pilots.error_of(pilots.expansions) < bar:
        networks.append(trained(SHARP, expansions=pilots.expansions))
    suited = settings.learner == "T" and not support.atoms and len(rows) <= JUDGED_ROWS
    steps = min(evidence.STEPS, 1 + settings.steps // 10) if settings.steps else evidence.STEPS
    if suited and (posteriors := pilots.smooth_fits(seed=settings.seed, steps=steps, screened=screened)):
        networks.append(trained(SMOOTH, posteriors=posteriors))
        if rows.x.shape[1] <= evidence.most_columns(rows.arms):  # the dense recipe could add only its ridge
            bar = pilots.error_of(posteriors)
    if bar == np.inf or pilots.ridge_error() < bar:
        networks.append(trained(DENSE))
    return combine(networks, judged, generator)


@torch.no_grad()
def _diverged(network: Network, rows: Rows, target: np.ndarray) -> bool:
    """Whether some member puts a twentieth of its rows far outside the range of the outcome."""
    if not network.support.body:
        return False
    mixture = factual(network, batches(network, rows[:500])[0])
    chance = mixture.chance[:, len(network.support.atoms) :]
    far = ~(mixture.location.abs() + mixture.scale < 10 + 2 * np.abs(target).max())
    return bool((chance * far).sum(1).mean(1).nan_to_num(1.0).max() > 0.05)
