"""Training the CDF network g by g-loss + alpha * Wass-loss + prior, around held-out predictions of the means."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ccn_tasks.arrays import NUMPY
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.link import Link
from ccn_tasks.model.nn import losses
from ccn_tasks.model.nn.g import (
    CENTRE,
    FIRST_PART,
    FIRST_PROPENSITY,
    SPREAD,
    G,
    Given,
    standardised,
    starting_point,
    summaries,
)
from ccn_tasks.model.nn.layers import Dense
from ccn_tasks.model.nn.mixtures import COMPONENTS, Family
from ccn_tasks.model.nn.optimiser import Optimiser
from ccn_tasks.model.nn.tensors import TORCH, tensor
from ccn_tasks.model.normal_mixture import NormalMixture
from ccn_tasks.model.run import Run
from ccn_tasks.outcome.law import Law

UNITS = 4  # of phi_W
CRITIC_UNITS = 4
RATE = 0.04
BATCH = 1024
EM_ROWS = 12_000
# phi_W pays COST * log(1 + norm / SIZE) nats for each feature that it reads, with SIZE in standard errors.
PRUNING_COST = 14.0
PRUNING_SIZE = 2.5
PRUNING_STARTS = (0.25, 0.5)  # pruning ramps up between these shares of the steps, so that units can learn first


class WarmStart(NamedTuple):
    """The mixture of normals that the network g is initialised with, on the scale of standardised residuals."""

    mixture: NormalMixture
    centre: float
    by_arm: np.ndarray  # (parts, arms): what each arm adds to `NormalMixture.parts`


@dataclass(frozen=True)
class GTraining:
    """Trains the CDF network g on exactly observed outcomes. Subclasses override it for censored outcomes.

    `rows.y` is in the outcome's own units, and a weight of one is one row's evidence. `given` has each row's mean under
    the arm that it had. With `own_shapes`, each arm may have its own mixture.
    """

    rows: Rows
    given: Given
    link: Link
    family: Family
    own_shapes: bool
    horizon: float | None
    run: Run
    design_effect: float = 1.0  # of clustering, which leaves that much less evidence of how the arms' shapes differ

    def train(self, alpha: float) -> G:
        """Train the network g and return it. `alpha` is the weight of the Wasserstein loss."""
        rows = self.rows
        rng = np.random.default_rng(self.run.seed)
        start = self.untrained(rng)
        if self.family.binary:  # the mean determines the whole distribution
            return replace(start, critic=None, own_slopes=None)

        device = self.run.device
        x, design = (tensor(each, device) for each in (rows.x, rows.design))
        weight = tensor(rows.weight / rows.weight.mean(), device)
        told = [tensor(each, device) for each in self.given]
        contrast = tensor((rows.indicators.T / rows.shares - 1) * rows.weight[:, None] / rows.weight.mean(), device)
        evidence = float(rows.weight.sum())
        speed, precision = self.speed_and_precision(start)
        at = start.positions()
        for own in (at.level[SPREAD:, 1:], at.own_slopes):
            precision[own] *= self.design_effect
        optimiser = Optimiser(start, speed, device)
        first = tensor(start.vector(), device)
        decay = tensor(precision / evidence, device)

        steps = self.run.steps or int(np.clip(130 * (len(rows) / 1000) ** 0.35, 100, 1500))
        costs = iter(PRUNING_COST * np.interp(np.arange(steps) / steps, PRUNING_STARTS, [0, 1]))

        def loss(g: G) -> Tensor:
            few = len(rows) < 8 * BATCH  # then draw without replacement, since repeats would be common
            batch = tensor(rng.permutation(len(rows))[:BATCH] if few else rng.integers(len(rows), size=BATCH), device)
            phi_w = g.represent(TORCH, x.index_select(0, batch).T)
            given = Given(*(each.index_select(-1, batch) for each in told))
            law = g.law(TORCH, self.family, given, phi_w, design.index_select(1, batch))
            total = (self.g_loss(law, batch, rng) * weight[batch]).mean()
            if alpha:
                assert g.critic
                total = total + alpha * losses.wass_loss(phi_w, g.critic, contrast[batch] / len(batch))
            norms = (g.phi_w.weight.square().sum(0) + 1e-12).sqrt()
            return total + float(next(costs)) / evidence * (norms * evidence**0.5 / PRUNING_SIZE).log1p().sum()

        trained = optimiser.minimise(loss, steps, self.run, pull=lambda values: decay * (values - first))
        return replace(trained, critic=None)

    def g_loss(self, law: Law, batch: Tensor, rng: np.random.Generator) -> Tensor:
        """Return the g-loss of each row in the batch, at newly drawn probes. `batch` holds the rows' positions."""
        probes = losses.draw_probes(law, rng)
        return losses.g_loss(losses.cdf_at(law, probes), probes, probes.labels(self.latent_y[batch]))

    @cached_property
    def latent_y(self) -> Tensor:
        return self.latent(self.rows.y)

    @property
    def shape_inputs(self) -> slice:
        """The slice of g's inputs that holds the predictions of the stacks for the distribution's shape."""
        first = FIRST_PROPENSITY + self.given.e.shape[1]
        return slice(first, first + self.given.shape.shape[1])

    def latent(self, y: np.ndarray) -> Tensor:
        return losses.latent(self.family.support, torch.tensor(y)).to(self.run.device)

    def untrained(self, rng: np.random.Generator) -> G:
        """Return g before training. phi_W's input weights are zero, and each of its units feeds one kind of output."""
        rows = self.rows
        family = self.family
        read = summaries(NUMPY, self.link, self.given)[0]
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
            mixture, centre, level[FIRST_PART + atoms :, 1:] = self.warm_start()
            odds = np.append(shares, mixture.chance[:, 0] * max(1 - shares.sum(), 1e-3))
            offsets = mixture.centre[:, 0] - centre
            level[FIRST_PART:, 0] = np.concatenate([np.log(odds + 1e-6), offsets, np.log(mixture.scale[:, 0])])
            level[CENTRE, 0] = centre * np.exp(np.mean(starting_point(NUMPY, self.link, family, self.given)[1]))
            readout[FIRST_PART + atoms : FIRST_PART + atoms + COMPONENTS, 3] = np.linspace(-2, 2, COMPONENTS)
            level[FIRST_PART : FIRST_PART + atoms, 1:] = _log_odds_ratios(rows, family.support.atoms, shares)
        else:
            level[SPREAD, 0] = 0.7
            level[FIRST_PART:, 0] = 0.7 * np.log(shares + 1e-6)
        slopes = np.zeros((outputs, len(read) + 2))
        critic = Dense.random(rng, CRITIC_UNITS, UNITS, UNITS**-0.5)
        phi_w = Dense.zeros(UNITS, rows.x.shape[1])
        own_slopes = np.zeros((len(rows.slope_sets), *slopes.shape))
        return G(self.link, scaling, phi_w, level, slopes, readout, critic, own_slopes, rows.slope_sets)

    def warm_start(self) -> WarmStart:
        """Fit g's initial mixture to the residuals by EM, as the g-loss is slow to find a second mode or a far tail."""

        def fitted(among: np.ndarray | bool, pooled: NormalMixture | None) -> NormalMixture:
            _, residual, weight = self.residuals(self.rows, among)
            if pooled and len(residual) <= COMPONENTS:
                return pooled
            mixture = NormalMixture.spread_over(residual).refitted(residual, weight, steps=40, prior_rows=3.0)
            return mixture.shrunk(residual, weight, pooled)

        mixture = fitted(True, None)
        by_arm = np.zeros((3 * COMPONENTS, self.rows.arms))
        for arm in range(self.rows.arms) if self.own_shapes else ():
            by_arm[:, arm] = fitted(self.rows.arm == arm, mixture).parts - mixture.parts
        return WarmStart(mixture, mixture.mean, by_arm)

    def residuals(self, rows: Rows, among: np.ndarray | bool = True) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the positions, standardised residuals and weights of up to `EM_ROWS` rows that are not on an atom."""
        support = self.family.support
        placed = (rows.y > 0) | (not support.log)
        in_body = placed & ~np.isin(rows.y, support.atoms)
        body = np.flatnonzero((in_body if in_body.sum() > 2 else placed) & among & (rows.weight > 0))[:EM_ROWS]
        residual = standardised(self.link, self.family, self.given, rows.y)[body]
        return body, residual, rows.weight[body] * len(body) / max(rows.weight[body].sum(), 1e-300)

    def speed_and_precision(self, start: G) -> tuple[np.ndarray, np.ndarray]:
        """For each weight, its learning rate, and the precision of a normal prior that is centred on its start."""
        at = start.positions()
        assert at.critic
        speed = np.full(len(start.vector()), RATE)
        precision = np.zeros_like(speed)
        atoms = slice(FIRST_PART, FIRST_PART + self.family.atoms)
        mixture = slice(FIRST_PART + self.family.atoms, None)
        precision[at.level[:, 0]] = 1.0
        precision[at.level[mixture, 0]] = 10.0
        precision[at.level[SPREAD, 1:]] = 30.0
        precision[at.level[atoms, 1:]] = 1.0
        precision[at.level[mixture, 1:]] = 20.0
        precision[at.slopes[:FIRST_PART]] = 10.0
        precision[at.slopes[atoms]] = 1.0
        precision[at.slopes[mixture]] = 20.0
        precision[at.readout] = precision[at.phi_w.bias] = 5.0
        precision[at.slopes[:, self.shape_inputs]] = 60.0
        precision[at.own_slopes] = 40.0
        precision[at.own_slopes[:, atoms]] = precision[at.own_slopes[..., self.shape_inputs]] = 10.0
        speed[at.own_slopes[..., FIRST_PROPENSITY : self.shape_inputs.start]] = 0
        speed[at.own_slopes[..., self.shape_inputs.stop :]] = 0  # the bends
        if self.family.support.body:  # a heap's odds follow the body
            heaps = FIRST_PART + np.flatnonzero(self.family.heaped)
            speed[at.own_slopes[:, heaps]] = speed[at.slopes[heaps, self.shape_inputs]] = 0
        if not self.own_shapes:
            speed[at.level[mixture, 1:]] = speed[at.own_slopes[:, mixture]] = 0
        # Adam moves every weight alike, so a sum over many features needs a smaller step.
        speed[at.phi_w.weight] *= min(1.0, (10 / at.phi_w.weight.shape[1]) ** 0.5)
        speed[at.critic.weight] = speed[at.critic.bias] = -RATE
        return speed, precision


def _log_odds_ratios(rows: Rows, atoms: Sequence[float], shares: np.ndarray) -> np.ndarray:
    """Return each point mass's log-odds against the body in each arm, less the overall log-odds, as (atoms, arms).

    Two pseudo-rows in each arm shrink the results towards zero.
    """
    body_share = 1 - shares.sum()
    in_body = np.bincount(rows.arm, rows.weight * ~np.isin(rows.y, atoms)) + 2 * body_share
    on_atom = np.reshape([np.bincount(rows.arm, rows.weight * (rows.y == atom)) for atom in atoms], (-1, rows.arms))
    odds = (on_atom + 2 * shares[:, None] + 1e-6) / (in_body + 1e-6)
    return np.log(odds * max(body_share, 1e-3) / (shares[:, None] + 1e-6))
