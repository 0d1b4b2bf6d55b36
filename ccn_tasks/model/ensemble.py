"""Training the recipes that the pilots call for, and settling their weights and calibration on held-out rows."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ccn_tasks.model.batches import every_head, factual, own, pooled
from ccn_tasks.model.calibration import Calibration, calibrate_noise, is_normal
from ccn_tasks.model.judge import Judge
from ccn_tasks.model.mixtures import Family, body_moments
from ccn_tasks.model.network import Given, Network
from ccn_tasks.model.recipes.blank import Recipe, Task
from ccn_tasks.model.recipes.flat import Flat
from ccn_tasks.model.recipes.lasting import Lasting
from ccn_tasks.model.recipes.linear import Linear
from ccn_tasks.model.recipes.sharp import Sharp
from ccn_tasks.model.recipes.smooth import Smooth
from ccn_tasks.model.recipes.sparse import Sparse
from ccn_tasks.model.stacking import Stack, best_of_unsound, reined_in, sound, stack
from ccn_tasks.model.targeting import target_levels
from ccn_tasks.model.tensors import TORCH, in_numpy, joined, tensor
from ccn_tasks.model.training import train
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.law import Law
from ccn_tasks.regression.balancing import balancing_weights
from ccn_tasks.regression.rows import Rows
from ccn_tasks.regression.threads import side_by_side

RECIPES: tuple[Recipe, ...] = (Sparse(), Linear(), Sharp(), Smooth(), Lasting())
TARGETED_ROWS = 100_000


@dataclass(frozen=True)
class Ensemble:
    stack: Stack
    rows: Rows
    held: Law  # for each of the pilots' rows, the networks' members that never saw it, pooled
    family: Family  # to predict with


def train_ensemble(task: Task, rows: Rows, family: Family) -> Ensemble:
    """`family` is the one to predict with, which may have bounds that training lacks."""
    pilots, run = task.pilots, task.run
    waiting = [recipe for recipe in RECIPES if not (task.stacked and isinstance(recipe, Linear))] + [Flat()]
    # The first network sets the bar that the other recipes' pilots must come near.
    while (start := (first := waiting.pop(0)).start(task)) is None:
        pass
    networks = {first.name: train(start, rows, run)}
    every = factual(networks[first.name], run.family, pilots.rows)
    task = replace(task, first=every)
    if task.family.support.body:
        held = [own(every, pilots.rows)]
        task = replace(task, normal=is_normal(Judge.of(held, pilots.rows, run.seed), held, np.ones(1), task.family))
    if pilots.located and not task.stacked:
        task = replace(task, bar=pilots.error(pilots.rows.own(body_moments(every)[0][:, 0].numpy())))
    starts = {recipe.name: start for recipe in waiting[:-1] if (start := recipe.start(task))}
    networks |= zip(starts, side_by_side([partial(train, start, rows, run) for start in starts.values()]), strict=True)

    family = reined_in(networks, family, pilots.rows, float(rows.y.max()))
    networks = sound(networks, family, pilots.rows) or best_of_unsound(
        networks | {Flat.name: train(Flat().start(task), rows, run)}, family, pilots.rows, run.seed
    )
    found = stack(networks, run.family, pilots.rows, run.seed)
    held = [own(factual(network, run.family, pilots.rows), pilots.rows) for network in found.networks.values()]
    return Ensemble(found, rows, pooled(held, found.weights), family)


def calibrate(ensemble: Ensemble, task: Task, e: np.ndarray) -> Calibration:
    """`e` is the propensities of the ensemble's rows."""
    networks, weights = list(ensemble.stack.networks.values()), ensemble.stack.weights
    judged, family = task.pilots.rows, ensemble.family
    every = [factual(network, task.family, judged) for network in networks]
    calibration = calibrate_noise(every, weights, task.family, judged, task.run.seed)

    rows = ensemble.rows.head(TARGETED_ROWS)
    balance = balancing_weights(replace(ensemble.rows, e=e).head(TARGETED_ROWS))
    held = in_numpy(joined([own(factual(network, family, rows), rows) for network in networks], 0))
    overlap = balance.sum(0) / rows.arms
    means = weights @ np.array([_arm_means(network, family, calibration, rows) @ overlap for network in networks])
    return target_levels(calibration, Distribution(held, weights), balance, means, rows)


def _arm_means(network: Network, family: Family, calibration: Calibration, rows: Rows) -> np.ndarray:
    """(arms, rows). A baseline keeps the shape that it has under each row's own arm."""
    heads, base = every_head(network, rows), None if rows.base is None else tensor(rows.base.T)
    laws = []
    for arm in range(rows.arms):
        design = replace(rows, arm=np.full(len(rows), arm)).design
        laws.append(own(network.g.law(TORCH, family, heads, Given(tensor(design), base)), rows))
    return np.concatenate([law.mean() for law in calibration([in_numpy(law) for law in laws])])
