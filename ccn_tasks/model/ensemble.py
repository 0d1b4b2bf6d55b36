"""Training the default ensemble: one batched network for each recipe that held-out rows call for."""

from dataclasses import replace

import numpy as np
import torch

from ccn_tasks.model import starts, terms
from ccn_tasks.model.batches import batches, factual
from ccn_tasks.model.judging import combine
from ccn_tasks.model.network import Layout, Network
from ccn_tasks.model.priors import DENSE, SHARP, SPARSE, Recipe
from ccn_tasks.model.rows import Rows
from ccn_tasks.model.settings import Settings
from ccn_tasks.model.support import Support
from ccn_tasks.model.training import Progress, default_steps, train

ALPHA, BETA = 5e-4, 1.0
JUDGED_ROWS = 25_000
FEW_ROWS = 2000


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
    target = _target(judged, support)

    def trained(recipe: Recipe, expansions: list[terms.Expansion] | None = None) -> Network:
        factors = terms.pack([found.products for found in expansions or []])
        sizes = (recipe.name, rows.folds, rows.x.shape[1], rows.arms, recipe.width, recipe.growth, recipe.deep)
        kind = (settings.method == "FCCN", settings.learner == "T")
        network = Network(Layout(*sizes, *kind, factors.shape[3], factors.shape[1]), support, generator)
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
        )
        if _diverged(network.cpu(), judged, target) and recipe.rate > 0.005:
            return trained(replace(recipe, rate=recipe.rate / 3), expansions)
        return network

    networks = [trained(SPARSE)]
    parts = [(judged[judged.fold != fold], target[judged.fold != fold]) for fold in range(rows.folds)]
    expansions = [terms.search(p.x, p.design, y, p.weight, robust=not support.atoms) for p, y in parts]
    # On a small table, a recipe is trained only if its least-squares cousin comes near the first network.
    screened = len(rows) < FEW_ROWS and not support.atoms
    bar = 1.03 * _error(judged, target, _held_out_location(networks[0], judged)) if screened else np.inf
    by_terms = np.choose(judged.fold, [found.predict(judged.x, judged.design) for found in expansions])
    if any(found.products for found in expansions) and _error(judged, target, by_terms) < bar:
        networks.append(trained(SHARP, expansions))
    if not screened or _ridge_error(judged, target) < bar:
        networks.append(trained(DENSE))
    return combine(networks, judged, generator)


def _target(rows: Rows, support: Support) -> np.ndarray:
    """What the search for terms tries to explain."""
    if not support.atoms:
        return support.latent(np, np.maximum(rows.y, support.step / 2) if support.log and support.step else rows.y)
    _, position, counts = np.unique(rows.y, return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - counts / 2)[position]
    return (ranks - ranks.mean()) / (ranks.std() + 1e-9)


def _error(rows: Rows, target: np.ndarray, guess: np.ndarray) -> float:
    return float(np.average(np.abs(target - guess), weights=rows.weight)) ** 2


@torch.no_grad()
def _held_out_location(network: Network, rows: Rows) -> np.ndarray:
    mixtures = [factual(network, batch) for batch in batches(network, rows)]
    means = torch.cat([(mixture.chance * mixture.location).sum(1) for mixture in mixtures], 1)
    return np.choose(rows.fold, means.numpy())


@torch.no_grad()
def _diverged(network: Network, rows: Rows, target: np.ndarray) -> bool:
    """Whether some member puts a twentieth of its rows far outside the range of the outcome."""
    if not network.support.body:
        return False
    mixture = factual(network, batches(network, rows[:500])[0])
    chance = mixture.chance[:, len(network.support.atoms) :]
    far = ~(mixture.location.abs() + mixture.scale < 10 + 2 * np.abs(target).max())
    return bool((chance * far).sum(1).mean(1).nan_to_num(1.0).max() > 0.05)


def _ridge_error(rows: Rows, target: np.ndarray) -> float:
    """The least held-out error of a ridge regression whose slopes differ somewhat by arm."""
    x, design = rows.x.astype(np.float64), rows.design.astype(np.float64)
    scales = np.array([1.0] + [0.5] * rows.arms)[:, None]
    if len(design) * x.shape[1] < len(x):
        features = ((design * scales)[:, None] * x.T).reshape(-1, len(x)).T
    else:
        values, vectors = np.linalg.eigh((x @ x.T) * ((design * scales).T @ (design * scales)))
        features = vectors * np.sqrt(np.maximum(values, 0))
    features = np.hstack([features, 30 * design.T])
    gram, guesses = features.T @ features, np.empty((4, len(x)))
    for fold in range(rows.folds):
        held = rows.fold == fold
        own, reach = gram - features[held].T @ features[held], features[~held].T @ target[~held]
        for at, ridge in enumerate((3, 30, 200, 1500)):
            guesses[at, held] = features[held] @ np.linalg.solve(own + ridge * np.eye(len(own)), reach)
    return min(_error(rows, target, guess) for guess in guesses)
