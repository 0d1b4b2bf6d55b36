"""Training the default ensemble: one batched network for each recipe that held-out rows call for."""

from itertools import product

import numpy as np
import torch

from ccn_tasks.model import losses, terms
from ccn_tasks.model.network import CHANNELS, Layout, Mixture, Network
from ccn_tasks.model.priors import DENSE, SHARP, SPARSE, Recipe
from ccn_tasks.model.rows import Rows
from ccn_tasks.model.settings import Settings
from ccn_tasks.model.support import Support
from ccn_tasks.model.training import Batch, Progress, batches, default_steps, factual, inputs, probe_noise, train

ALPHA, BETA = 5e-4, 1.0
JUDGED_ROWS = 25_000
FEW_ROWS = 2000


def train_ensemble(
    rows: Rows, support: Support, settings: Settings, generator: torch.Generator, device: torch.device, progress: Progress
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
            _start_from(network, expansions, factors, judged)
        _start_atoms(network, rows)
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
        return network.cpu()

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
    return _combine(networks, judged, generator)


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


@torch.no_grad()
def _start_from(network: Network, expansions: list[terms.Expansion], factors: np.ndarray, rows: Rows) -> None:
    """Give each member its terms, and start its location at their least-squares fit."""
    layout = network.layout
    network.factors, network.moments[1] = torch.from_numpy(factors).contiguous(), 1.0
    raw = network.embed(inputs(rows.x[:5000]))
    assert raw is not None
    mean, spread = raw.mean(2), raw.std(2).clamp(min=0.1)
    network.moments = torch.stack([mean, 1 / spread])[..., None]
    network.first[:, : layout.width] *= 0.5
    network.head *= 0.3
    for member, found in enumerate(expansions if not network.support.atoms else []):
        for term, coefficient in zip(found.terms, found.coefficients.tolist(), strict=True):
            if not term.factors:
                network.level[member, 0, term.row] += coefficient
            elif term.row < layout.heads:
                at = found.products.index(term.factors)
                network.from_terms[member, layout.hidden + term.row * CHANNELS, at] += coefficient * spread[member, at]
                network.level[member, 0, term.row] += coefficient * mean[member, at]


@torch.no_grad()
def _start_atoms(network: Network, rows: Rows) -> None:
    shares = np.array([np.average(rows.y == atom, weights=rows.weight) for atom in network.support.atoms])
    rest = max(1 - shares.sum(), 1e-3) / network.components if network.components else 1.0
    network.table[:, : len(shares), 0] = torch.tensor(np.log((shares + 1e-6) / rest))


@torch.no_grad()
def _combine(networks: list[Network], rows: Rows, generator: torch.Generator) -> tuple[list[Network], np.ndarray]:
    """Choose the networks' weights, then each arm's spread, by the held-out g-loss."""
    support, repeats = networks[0].support, int(np.clip(8000 // len(rows), 1, 6))
    every, own = [], []
    for network in networks:
        data: list[Batch] = batches(network, rows)
        joined = Mixture(*(torch.cat(parts, 2) for parts in zip(*(factual(network, b) for b in data), strict=True)))
        every.append(joined)
        own.append(Mixture(*(part[rows.fold, :, np.arange(len(rows))].T[None].repeat(1, 1, repeats) for part in joined)))
    y, weight = torch.cat([batch.y for batch in data]).repeat(repeats), np.tile(rows.weight, repeats)
    z = counts = None
    if support.body:
        noise = probe_noise(len(networks), generator, torch.device("cpu"), len(y))
        drawn = [losses.probes(mixture, 1.2 * draws) for mixture, draws in zip(own, noise, strict=True)]
        z, counts = (torch.cat(parts, 1) for parts in zip(*drawn, strict=True))

    def row_losses(gs: list[tuple], shares: np.ndarray) -> np.ndarray:
        g = sum(float(share) * part[0] for share, part in zip(shares, gs, strict=True))
        return (torch.nn.functional.binary_cross_entropy(g, gs[0][1], reduction="none") * gs[0][2]).sum(1)[0].numpy()

    gs = [losses.g_values(support, mixture, y, z, counts) for mixture in own]
    grid = [np.array(tenths) / 10 for tenths in product((0, *range(2, 9), 10), repeat=len(gs)) if sum(tenths) == 10]
    # A slight pull towards even weights, since held-out rows are few and noisy.
    shares = min(grid, key=lambda shares: row_losses(gs, shares) @ weight / repeats + len(gs) * shares @ shares)
    if support.body:
        logs, arm = np.linspace(-0.15, 0.45, 13), np.tile(rows.arm, repeats)
        curves = []
        for log in logs:
            gs = [losses.g_values(support, _stretched(mixture, float(np.exp(log))), y, z, counts) for mixture in own]
            curves.append(np.bincount(arm, row_losses(gs, shares) * weight) / repeats / len(gs))
        by_arm = np.array(curves).T + 20 * logs**2
        # Each arm borrows about 300 rows' worth of evidence from the others.
        best = logs[(by_arm + by_arm.sum(0) * min(1.0, 300 / len(rows))).argmin(1)]
        for network, mixture in zip(networks, every, strict=True):
            network.stretch(torch.tensor(np.exp(best) * _averaging_gain(mixture), dtype=torch.float32))
    return [network for network, share in zip(networks, shares, strict=True) if share], shares[shares > 0]


def _centre(mixture: Mixture) -> tuple[torch.Tensor, torch.Tensor]:
    chance = mixture.chance[:, -mixture.location.shape[1] :] + 1e-12
    chance = chance / chance.sum(1, keepdim=True)
    return (chance * mixture.location).sum(1, keepdim=True), chance


def _stretched(mixture: Mixture, factor: float) -> Mixture:
    centre, _ = _centre(mixture)
    return Mixture(mixture.chance, centre + factor * (mixture.location - centre), factor * mixture.scale)


def _averaging_gain(mixture: Mixture) -> float:
    """Held-out rows judge one member. The ensemble errs less by the members' variance, and is wider by it too."""
    centre, chance = _centre(mixture)
    within = (chance * (mixture.scale**2 + (mixture.location - centre) ** 2)).sum(1).mean(0)
    return float((1 - 2 * (centre[:, 0].var(0, correction=0) / within).clamp(max=0.3).mean()).clamp(min=0.7).sqrt())
