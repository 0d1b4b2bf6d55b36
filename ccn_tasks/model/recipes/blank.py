"""What every recipe starts from: the task, and a network and prior with nothing yet said of the location."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from ccn_tasks.arrays import NUMPY
from ccn_tasks.model.layers import Dense
from ccn_tasks.model.mixtures import Family, ramp
from ccn_tasks.model.network import CHANNELS, LOCATION, MASS, SHAPE, SPREAD, G, Network, PhiW, Table
from ccn_tasks.model.priors import Prior, Pruning
from ccn_tasks.model.training import Run, Start
from ccn_tasks.outcome.law import Law
from ccn_tasks.regression.pilots import Pilots
from ccn_tasks.regression.terms import Factor, Terms

NEAR = 1.03  # a recipe is trained if its pilot's error is within this of the bar
SHARED_HEADS = 2  # of the S-learner, beside the one that every arm has in full
CRITIC_UNITS, CEILING = 4, 7.0
FORM = Pruning(cost=10.0, size=2.5, by_noise=False)  # few covariates move the spread, the shape or a point mass
OWN_FORM_DECAY = 30.0  # and fewer do so in one arm alone


@dataclass(frozen=True)
class Task:
    pilots: Pilots
    run: Run
    per_arm: bool  # the T-learner
    evidence: float  # the weight of the rows that one member sees
    noise: float = 1.0  # the typical spread that a baseline leaves
    first: Law | None = None  # the first network's members, on the pilots' rows, once it is trained
    normal: bool = True  # whether the first network leaves residuals that look so
    bar: float = np.inf  # the least error so far

    @property
    def family(self) -> Family:
        return self.run.family

    @property
    def effort(self) -> float:
        """The share of the default steps for a location that starts fitted. A shape is slower to learn."""
        return 0.45 if self.normal else 0.9

    @property
    def stacked(self) -> bool:
        return self.pilots.rows.base is not None


class Recipe(Protocol):
    @property
    def name(self) -> str: ...

    def start(self, task: Task) -> Start | None:
        """None if the recipe does not suit the task, or its pilot shows no promise."""


def blank_network(
    task: Task, *, bounded: int = 0, bent: int = 0, indices: int = 0, products: Sequence[tuple[Factor, ...]] = ()
) -> Network:
    rows, rng = task.pilots.rows, np.random.default_rng(task.run.seed)
    terms, members, features = Terms.of(products), rows.folds, rows.x.shape[1]
    scaling = None
    if len(terms):
        values = terms(NUMPY, rows.x[:5000].T)[features:]
        scaling = np.hstack([np.tile([[0.0], [1.0]], features), [values.mean(1), 1 / values.std(1).clip(0.1)]])[
            ..., None
        ]

    phi_w = critic = None
    outputs = bounded + bent + 2 * indices
    if outputs:
        sd = 0.3 / np.sqrt(features + 1)
        units = Dense.random(rng, (members, bounded + bent + indices, features), sd, sd)
        units = replace(units, weight=np.pad(units.weight, ((0, 0), (0, 0), (0, len(terms)))))
        phi_w = PhiW(units, bounded, bent, np.full((members, indices, 1), CEILING))
        critic = Dense.random(rng, (members, CRITIC_UNITS, outputs), outputs**-0.5, 0.3) if task.run.alpha else None

    table, loadings = _plain_table(task), None
    if not task.per_arm:
        loadings = np.zeros((members, 1 + rows.arms, 1 + SHARED_HEADS))
        loadings[:, 0, 0] = 1
        loadings[:, 1:, 1:] = rng.normal(0, 0.5, (members, rows.arms, SHARED_HEADS))
    shape = (members, 1 + (rows.arms if task.per_arm else SHARED_HEADS), CHANNELS if table else 2)
    readout = np.zeros((*shape, outputs))
    readout[:, :, LOCATION] = rng.normal(0, 0.01 * task.noise, (*shape[:2], outputs))
    level = np.zeros((members, shape[2], 1 + rows.arms))
    g = G(np.zeros((*shape, features + len(terms))), readout, level, loadings, table)
    return Network(terms, scaling, phi_w, g, critic)


def blank_prior(task: Task, network: Network) -> Prior:
    prior = Prior.flat(network)
    at, g = prior.at, prior.at.g
    # Adam moves every weight alike, so a sum over many inputs needs a smaller step.
    features = task.pilots.rows.x.shape[1]
    for weights in (g.slopes, *([at.phi_w.units.weight] if at.phi_w else [])):
        prior.speed[weights[..., :features]] = min(1.0, (30 / features) ** 0.5)
    prior.speed[g.level] = 3.0
    for weights in (g.slopes[:, :, LOCATION], g.readout[:, :, LOCATION], g.level[:, LOCATION]):
        prior.speed[weights] *= task.noise
    if at.critic:
        prior.speed[at.critic.weight] = prior.speed[at.critic.bias] = -1.0
    if at.phi_w and (indices := at.phi_w.ceiling.shape[1]):
        # An exponential is unstable if it reads terms, which can be very large, or if it drives the spread.
        prior.speed[at.phi_w.units.weight[:, -indices:, features:]] = 0
        prior.speed[g.readout[:, :, SPREAD:, -2 * indices : -indices]] = 0
    if g.loadings is not None:
        prior.speed[g.loadings[:, 0]] = prior.speed[g.loadings[..., 0]] = 0
        prior.decay[g.loadings] = 4.0

    for weights in (g.slopes, g.readout):
        prior.prune(FORM, by_input(weights[:, :, SPREAD:]))
        prior.decay[weights[:, 1:, SPREAD:]] = OWN_FORM_DECAY
        prior.waits[weights[:, :, SHAPE : MASS if task.family.atoms else None]] = True
    prior.decay[g.level[:, SPREAD, 1:]] = 5.0
    prior.decay[g.level[:, SHAPE:]] = 10.0
    if g.table and network.g.table:
        _on_table(prior, g.table, network.g.table, task)
    return prior


def by_input(weights: np.ndarray) -> np.ndarray:
    """From (members, ..., inputs) to (members, inputs, all that read that input)."""
    members, *between, inputs = weights.shape
    return weights.reshape(members, int(np.prod(between)), inputs).mT


def _plain_table(task: Task) -> Table | None:
    family, rows = task.family, task.pilots.rows
    atoms, k = family.atoms, 0 if task.stacked else family.components
    if not atoms + k:
        return None
    level, slopes = np.zeros((atoms + 3 * k, 1 + rows.arms)), np.zeros((atoms + 3 * k, CHANNELS))
    if not task.stacked:
        level[:, 0] = family.plain_parts(rows.y, rows.weight)
    if family.components:
        slopes[atoms : atoms + k, SHAPE] = np.linspace(-1, 1, k)
        slopes[:atoms, MASS] = np.linspace(1, -1, atoms)
    else:
        slopes[:, SHAPE] = ramp(family.support)[:, 0] ** 2
    return Table(*(np.tile(part, (rows.folds, 1, 1)) for part in (level, slopes)))


def _on_table(prior: Prior, at: Table, start: Table, task: Task) -> None:
    atoms, k = task.family.atoms, task.family.components
    prior.speed[at.level] = prior.speed[at.slopes] = 2.0
    prior.centre[at.level], prior.centre[at.slopes] = start.level, start.slopes
    prior.decay[at.level[:, :atoms, 1:]] = 0.1
    prior.decay[at.slopes[:, :atoms]] = 5.0
    prior.decay[at.level[:, atoms:, 0]] = 2.0
    prior.decay[at.level[:, atoms:, 1:]] = 5.0
    prior.relents[at.level] = 2.0  # a shape far from normal costs little more than one somewhat so
    prior.decay[at.slopes[:, atoms:, SHAPE:]] = 50.0
    prior.decay[at.slopes[:, atoms:, :SHAPE]] = 300.0
    # Offsets that followed the location or the spread would be a way round the prior on the location.
    prior.decay[at.slopes[:, atoms + k : atoms + 2 * k, :SHAPE]] = 30.0 * task.evidence
