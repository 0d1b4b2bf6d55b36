"""Training g: g-loss + alpha * Wass-loss + prior, around means that never saw the rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ccn_tasks.arrays import NUMPY
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.link import Link
from ccn_tasks.model.nn import losses
from ccn_tasks.model.nn.g import CENTRE, FIRST_PART, SPREAD, G, Given, starting_point, summaries
from ccn_tasks.model.nn.layers import Dense
from ccn_tasks.model.nn.mixtures import COMPONENTS, Family
from ccn_tasks.model.nn.optimiser import Optimiser
from ccn_tasks.model.nn.tensors import TORCH, tensor
from ccn_tasks.model.normal_mixture import NormalMixture
from ccn_tasks.model.run import Run
from ccn_tasks.model.truncation import unseen_spans, without_truncation

UNITS = 4  # of phi_W
CRITIC_UNITS = 4
RATE = 0.04
BATCH = 1024
EM_ROWS = 12_000
# phi_W pays COST * log(1 + norm / SIZE) nats for each feature that it reads, with SIZE in standard errors.
PRUNING_COST = 8.0
PRUNING_SIZE = 2.5
PRUNING_STARTS = (0.25, 0.5)  # of the steps. From the first, it would zero a unit before that could learn


def train_g(
    rows: Rows,
    given: Given,
    link: Link,
    family: Family,
    run: Run,
    *,
    alpha: float,
    own_shapes: bool,
    horizon: float | None,
) -> G:
    """`rows.y` is in the outcome's own units, and a weight of one is one row's evidence.

    `given` has each row's mean under the arm that it had. With `own_shapes`, each arm may have its own mixture.
    """
    rng = np.random.default_rng(run.seed)
    start = _untrained(rows, given, link, family, own_shapes, rng)
    if family.binary:  # the mean says it all
        return replace(start, critic=None)

    device = run.device
    x, design = (tensor(each, device) for each in (rows.x, rows.design))
    weight = tensor(rows.weight / rows.weight.mean(), device)
    told = [tensor(each, device) for each in given]
    y = losses.latent(family.support, torch.tensor(rows.y)).to(device)
    censored, unseen = (
        None if times is None else losses.latent(family.support, torch.tensor(times)).to(device)
        for times in (rows.censored, unseen_spans(rows))
    )
    contrast = tensor((rows.indicators.T / rows.shares - 1) * rows.weight[:, None] / rows.weight.mean(), device)
    evidence = float(rows.weight.sum())
    speed, precision = _speed_and_precision(start, family, own_shapes)
    optimiser = Optimiser(start, speed, device)
    first = tensor(start.vector(), device)
    decay = tensor(precision / evidence, device)

    steps = run.steps or int(np.clip(130 * (len(rows) / 1000) ** 0.35, 100, 1500))
    costs = iter(PRUNING_COST * np.interp(np.arange(steps) / steps, PRUNING_STARTS, [0, 1]))

    def loss(g: G) -> Tensor:
        few = len(rows) < 8 * BATCH  # so that rows drawn twice would be a waste
        batch = tensor(rng.permutation(len(rows))[:BATCH] if few else rng.integers(len(rows), size=BATCH), device)
        phi_w = g.represent(TORCH, x[batch].T)
        law = g.law(TORCH, family, Given(*(each[..., batch] for each in told)), phi_w, design[:, batch])
        probes = losses.draw_probes(law, rng, horizon)
        labels = probes.labels(y[batch], None if censored is None else censored[batch], law)
        by_row = losses.g_loss(law, probes, labels, None if unseen is None else unseen[:, batch])
        total = (by_row * weight[batch]).mean()
        if alpha:
            assert g.critic
            total = total + alpha * losses.wass_loss(phi_w, g.critic, contrast[batch] / len(batch))
        norms = (g.phi_w.weight.square().sum(0) + 1e-12).sqrt()
        return total + float(next(costs)) / evidence * (norms * evidence**0.5 / PRUNING_SIZE).log1p().sum()

    trained = optimiser.minimise(loss, steps, run, pull=lambda values: decay * (values - first))
    return replace(trained, critic=None)


def _untrained(rows: Rows, given: Given, link: Link, family: Family, own_shapes: bool, rng: np.random.Generator) -> G:
    """Each unit of phi_W starts out reading nothing, but joined to something that it might move."""
    read = summaries(NUMPY, link, given)[0]
    scaling = np.stack([read.mean(1), 1 / np.maximum(read.std(1), 0.3)])[..., None]
    atoms = family.atoms
    outputs = FIRST_PART + atoms + 3 * family.components
    level = np.zeros((outputs, 1 + rows.arms))
    readout = np.zeros((outputs, UNITS))
    shares = np.array([np.average(rows.y == atom, weights=rows.weight) for atom in family.support.atoms])
    readout[SPREAD, 0] = 1.0
    readout[FIRST_PART : FIRST_PART + atoms, 1] = np.linspace(2, -2, atoms)
    readout[CENTRE, 2] = 1.0
    if family.support.body:
        mixture = _residual_mixture(without_truncation(rows), given, link, family)
        for arm in range(rows.arms) if own_shapes and rows.censored is None else ():
            own = _residual_mixture(rows, given, link, family, rows.arm == arm, mixture)
            level[FIRST_PART + atoms :, 1 + arm] = own.parts - mixture.parts
        odds = np.append(shares, mixture.chance[:, 0] * max(1 - shares.sum(), 1e-3))
        centre = np.median(mixture.centre) if link.kind == "latent" else mixture.mean  # not drawn to the cured
        offsets = mixture.centre[:, 0] - centre
        level[FIRST_PART:, 0] = np.concatenate([np.log(odds + 1e-6), offsets, np.log(mixture.scale[:, 0])])
        level[CENTRE, 0] = centre * np.exp(np.mean(starting_point(NUMPY, link, family, given)[1]))
        readout[FIRST_PART + atoms : FIRST_PART + atoms + COMPONENTS, 3] = np.linspace(-2, 2, COMPONENTS)
    else:
        level[SPREAD, 0] = 0.7
        level[FIRST_PART:, 0] = 0.7 * np.log(shares + 1e-6)
    if family.support.body:
        level[FIRST_PART : FIRST_PART + atoms, 1:] = _log_odds_ratios(rows, family.support.atoms, shares)
    slopes = np.zeros((outputs, len(read) + 2))
    if link.kind == "latent":  # a later mean starts out with better odds of a cure
        slopes[FIRST_PART + atoms + COMPONENTS - 1, 0] = 0.7
    critic = Dense.random(rng, CRITIC_UNITS, UNITS, UNITS**-0.5)
    return G(link, scaling, Dense.zeros(UNITS, rows.x.shape[1]), level, slopes, readout, critic)


def _log_odds_ratios(rows: Rows, atoms: Sequence[float], shares: np.ndarray) -> np.ndarray:
    """(atoms, arms): of each atom against the body, in an arm and over all. Two rows' worth pulls them to zero."""
    body_share = 1 - shares.sum()
    in_body = np.bincount(rows.arm, rows.weight * ~np.isin(rows.y, atoms)) + 2 * body_share
    on_atom = np.reshape([np.bincount(rows.arm, rows.weight * (rows.y == atom)) for atom in atoms], (-1, rows.arms))
    odds = (on_atom + 2 * shares[:, None] + 1e-6) / (in_body + 1e-6)
    return np.log(odds * max(body_share, 1e-3) / (shares[:, None] + 1e-6))


def _residual_mixture(
    rows: Rows,
    given: Given,
    link: Link,
    family: Family,
    among: np.ndarray | bool = True,
    pooled: NormalMixture | None = None,
) -> NormalMixture:
    """A warm start by EM. The g-loss probes near the components, so it is slow to find a second mode or a far tail.

    A mixture for the rows `among` one arm is shrunk towards the `pooled` one.
    """
    centre, spread = (each[0, 0] for each in starting_point(NUMPY, link, family, given))
    seen = None if rows.censored is None else np.isnan(rows.censored)
    y = rows.y if rows.censored is None else np.where(np.isnan(rows.censored), rows.y, rows.censored)
    placed = (y > 0) | (not family.support.log)
    in_body = placed & ~np.isin(y, family.support.atoms)
    body = np.flatnonzero((in_body if in_body.sum() > 2 else placed) & among & (rows.weight > 0))[:EM_ROWS]
    if pooled and len(body) <= COMPONENTS:
        return pooled
    residual = ((family.support.latent(NUMPY, y[body]) - centre[body]) / np.exp(spread[body])).clip(-1e3, 1e3)
    seen = None if seen is None else seen[body]
    weight = rows.weight[body] / rows.weight[body].mean()
    steps = 40 if seen is None else 150  # EM is slow where much is censored
    mixture = NormalMixture.spread_over(residual, seen).refitted(
        residual, weight, steps=steps, prior_rows=3.0, seen=seen
    )
    return mixture.shrunk(residual, weight, pooled) if seen is None else mixture


def _speed_and_precision(start: G, family: Family, own_shapes: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each weight, its learning rate, and the precision of a normal prior that is centred on its start."""
    at = start.positions()
    assert at.critic
    speed = np.full(len(start.vector()), RATE)
    precision = np.zeros_like(speed)
    atoms = slice(FIRST_PART, FIRST_PART + family.atoms)
    mixture = slice(FIRST_PART + family.atoms, None)
    precision[at.level[:, 0]] = 1.0
    precision[at.level[mixture, 0]] = 10.0
    precision[at.level[SPREAD, 1:]] = 30.0
    precision[at.level[atoms, 1:]] = 1.0
    precision[at.level[mixture, 1:]] = 20.0
    precision[at.slopes[:FIRST_PART]] = 10.0
    precision[at.slopes[atoms]] = 1.0
    precision[at.slopes[mixture]] = 20.0
    precision[at.readout] = precision[at.phi_w.bias] = 5.0
    if not own_shapes:
        speed[at.level[mixture, 1:]] = 0
    # Adam moves every weight alike, so a sum over many features needs a smaller step.
    speed[at.phi_w.weight] *= min(1.0, (10 / at.phi_w.weight.shape[1]) ** 0.5)
    if start.link.kind == "latent":
        _for_censored_times(at, mixture.start, speed, precision)
    speed[at.critic.weight] = speed[at.critic.bias] = -RATE
    return speed, precision


def _for_censored_times(at: G, first_logit: int, speed: np.ndarray, precision: np.ndarray) -> None:
    """They say little, so only the arm and the mean move their distribution, and mostly through the odds of a cure."""
    cure = first_logit + COMPONENTS - 1
    offsets = slice(cure + 1, cure + 1 + COMPONENTS)
    for weights in (
        at.slopes[:, 2:],
        at.slopes[FIRST_PART:, 1],
        at.slopes[offsets.start :],
        at.phi_w.weight,
        at.readout,
    ):
        speed[weights] = 0
    for weights in (at.slopes[cure, [0, -2, -1]], at.level[cure]):  # the mean, its two bends, and each arm
        speed[weights] = RATE
        precision[weights] = 1.0
    for weights in (at.slopes[CENTRE], at.level[CENTRE], at.level[offsets]):
        speed[weights] /= 4  # the events fill little of the latent scale
    precision[at.slopes[CENTRE, 0]] = precision[at.level[:, 0]] = 1.0
