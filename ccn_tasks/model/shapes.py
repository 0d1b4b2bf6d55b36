"""A new start for the mixture, from the residuals, when they are far from normal.

The g-loss probes near the components, so it refines a second mode or a rare far tail but is slow to find one.
"""

from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from ccn_tasks.model.batches import every_head, given, outcomes, own
from ccn_tasks.model.mixtures import COMPONENTS, NARROWEST, Family
from ccn_tasks.model.network import LOCATION, SHAPE, SPREAD, Network, Table
from ccn_tasks.model.tensors import TORCH, in_numpy
from ccn_tasks.regression.noise import Noise, looks_normal
from ccn_tasks.regression.rows import Rows

PRICE, LEAST_ROWS, STEPS = 16.0, 130, 40  # the first is the nats that a new shape must gain
FARTHEST = 1e3  # spreads


def reshaped(network: Network, family: Family, rows: Rows) -> Network | None:
    """Fit the pooled held-out residuals by EM, then each arm's, and keep what pays. None if nothing does."""
    support, g = family.support, network.g
    if g.table is None or rows.base is not None or not support.body or support.step or support.limits != (None, None):
        return None
    if rows.censored is not None:  # some residuals are only guesses
        return None
    rows = rows[~np.isin(rows.y, support.atoms)]
    heads = every_head(network, rows)
    channels = g.channels(TORCH, heads, given(rows)).numpy().astype(float)
    centre = rows.own(channels[:, LOCATION])
    unit = np.exp(rows.own(channels[:, SPREAD]).clip(NARROWEST, -NARROWEST))
    residual = np.clip((outcomes(family, rows).numpy() - centre) / unit, -FARTHEST, FARTHEST)
    law = in_numpy(own(g.law(TORCH, family, heads, given(rows)), rows))
    chance = (law.weight[0] + 1e-12) / (law.weight[0] + 1e-12).sum(0)
    before = Noise(chance, (law.location[0] - centre) / unit, law.scale[0] / unit).log_density(residual)

    level, slopes, locations = (array.copy() for array in (g.table.level, g.table.slopes, g.level))
    body, logits = level[:, family.atoms :], slice(family.atoms, family.atoms + COMPONENTS)
    changed = False
    for column, among in enumerate(rows.design > 0):
        own_residual, weight = residual[among], rows.weight[among]
        if among.sum() < LEAST_ROWS or looks_normal(own_residual, weight):
            continue
        found = _four_normals(own_residual, weight)
        after = found.log_density(own_residual)
        if weight @ (after - before[among]) < PRICE:
            continue
        # The components keep their odds against the atoms.
        odds = logsumexp(level[:, logits, :1] + level[:, logits, 1:], 1, keepdims=True)
        odds = odds[..., column - 1, None] if column else odds.mean(2, keepdims=True)
        wanted = np.vstack([np.log(found.chance), found.centre, np.log(found.scale)])
        wanted = wanted + odds * (np.arange(len(wanted)) < COMPONENTS)[:, None]
        if column:
            body[..., column, None] = wanted - body[..., :1]
        else:
            body[..., :1], body[..., 1:] = wanted, 0.0
            slopes[:, logits, SHAPE] = np.sign(found.centre[:, 0])  # the shape channel trades low for high
        # The table centres the offsets, so their mean goes to the location.
        locations[:, LOCATION, column] += found.mean * np.average(unit[among], weights=weight)
        residual[among] -= found.mean
        before[among] = after
        changed = True
    return replace(network, g=replace(g, level=locations, table=Table(level, slopes))) if changed else None


def _four_normals(residual: np.ndarray, weight: np.ndarray) -> Noise:
    """Two start in the core, and two in the tails."""
    marks = np.quantile(residual, [0.01, 0.25, 0.75, 0.99])[:, None]
    core = max(marks[2, 0] - marks[1, 0], 1e-2)
    outer = np.array([1.0, 0, 0, 1])[:, None]
    start = Noise(0.45 - 0.4 * outer, marks, core / 4 + outer * np.abs(marks - marks[1:3].mean()) / 2)
    return start.refitted(residual, weight, steps=STEPS, imagined=1.0, variance=(core**2 + marks**2) / 4)
