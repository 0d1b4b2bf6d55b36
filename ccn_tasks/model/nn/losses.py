"""The g-loss, which trains a CDF, and the Wasserstein (Wass) loss, as in Zhou, Carson and Carlson (2022).

g-loss = sum over probes z of weight * BCE(1[y <= z], g(z, x))
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ccn_tasks.model.nn.layers import Dense
from ccn_tasks.model.nn.tensors import TORCH, each_part, tensor
from ccn_tasks.outcome.law import Law
from ccn_tasks.outcome.support import FAR_BELOW, Support

# A probe in the body carries about a third of the likelihood's information on location. This factor puts the
# g-loss in nats, the prior's units.
NATS = 3.0
EVEN = 0.2  # the part of the probes' weight that the components share evenly, so that a rare one still learns
SURE = 1e-6  # g is clipped to lie at least this far from 0 and 1
ROUNDING = (0.2113, 0.7887)  # Gauss's points on (0, 1)


class Probes(NamedTuple):
    """The latent-scale points z at which the g-loss evaluates the CDF, with weights, as (members, probes, rows)."""

    z: Tensor
    weight: Tensor
    body: tuple[Tensor, ...]  # g averages the body's CDF over these, which differ from z on a lattice

    def labels(self, y: Tensor) -> Tensor:
        """Whether the outcome, given on the latent scale, is at or below each probe."""
        return (y <= self.z).to(self.weight.dtype)


@torch.no_grad()
def draw_probes(law: Law, rng: np.random.Generator, farthest: float = math.inf, even: float = EVEN) -> Probes:
    """Draw points for the g-loss: one near each component of the law, and one at each point mass.

    They take the place of the paper's network f.

    Points past the `farthest`, on the latent scale, are moved back to it. The components share the `even` part of
    the weight equally, and the rest by their masses.
    """
    support = law.support
    if not support.body:
        edges = law.mass.new_tensor(support.latent_atoms[:-1])
        return Probes(edges[None, :, None], edges.new_tensor(len(edges) ** -0.5), ())
    _, components, rows = law.weight.shape
    # Stratified draws from a logistic that is somewhat wider than a component.
    uniform = (rng.random(rows) + np.arange(components)[:, None] / components) % 1
    z = torch.addcmul(law.location, law.scale, 0.8 * torch.logit(tensor(uniform, law.weight.device), 1e-3))
    share = law.weight / (law.weight.sum(1, keepdim=True) + 1e-12)
    weight = NATS * ((1 - even) * share + even / components)
    z = z.clamp(max=farthest)
    if support.limits != (None, None):
        z = z.clamp(*support.limits)
    if support.atoms:
        # For an atom at the upper bound, probe just below it, which separates it from the body.
        edges = z.new_tensor(support.latent_atoms)[:, None]
        top = math.inf if support.limits[1] is None else support.limits[1] - 1e-6
        below = 0.5 / support.in_steps.scale if support.step else 1e-4
        z = torch.cat([z, (edges - (edges >= top) * below).expand(len(z), -1, rows)], 1)
        weight = F.pad(weight, (0, 0, 0, len(edges)), value=len(edges) ** -0.5)
    return probes_at(support, z, weight)


def probes_at(support: Support, z: Tensor, weight: Tensor) -> Probes:
    """Return `Probes` at the points z. If outcomes are multiples of a step, each z moves to midway between two."""
    if not support.step:
        return Probes(z, weight, (z,))
    # Rounded at random, Y <= k exactly when the body is below k + U steps.
    value = support.in_steps.centre + support.in_steps.scale * z.double()
    k = ((value.clamp(max=30).exp() if support.log else value) + 1e-2).floor()
    middle, *points = (latent(support.in_steps, k + u) for u in (0.5, *ROUNDING))
    return Probes(middle, weight, tuple(points))


def cdf_at(law: Law, probes: Probes) -> Tensor:
    """Return g(z, x), the law's CDF at each of the probe points z."""
    if not law.support.body:
        return law.mass.cumsum(1)[:, :-1]
    body = each_part(law, lambda part: part[:, :, None])
    first, *others = (body.latent_below(z) for z in probes.body)
    below = (first + others[0]) / 2 if others else first
    if law.mass is None:
        return below
    edges = below.new_tensor(law.support.latent_atoms)[:, None, None]
    return below + (body.mass * (edges <= probes.z[:, None])).sum(1)


def g_loss(g: Tensor, probes: Probes, labels: Tensor) -> Tensor:
    """Return each member's and row's binary cross-entropy between the CDF `g` and `labels`, summed over the probes."""
    g = g.clamp(SURE, 1 - SURE)
    # torch's own binary_cross_entropy is not vectorised.
    return -(torch.lerp((1 - g).log(), g.log(), labels) * probes.weight).sum(1)


def latent(support: Support, y: Tensor) -> Tensor:
    """Transform outcomes to the latent scale. On a log scale, zero becomes `FAR_BELOW`, far under every other value."""
    return support.latent(TORCH, y).clamp(min=FAR_BELOW).masked_fill((y <= 0) & support.log, FAR_BELOW).float()


def wass_loss(phi_w: Tensor, critic: Dense, contrast: Tensor) -> Tensor:
    """Return the Wasserstein penalty on how much the representation phi_W differs between the arms.

    It is the sum over arms of E[D(phi_W) | arm] - E[D(phi_W)], for the best D = sum_j c_j |u_j . phi_W + b_j|.

    D is 1-Lipschitz, as each u_j is scaled into the unit ball and |c|_1 <= 1. The best c is in closed form, and
    the optimiser moves u and b uphill. `contrast` uses the arms' overall shares, so a batch may lack an arm.
    """
    gaps = critic(TORCH, phi_w).abs() @ contrast / critic.weight.norm(dim=1, keepdim=True).clamp(min=1)
    return gaps.norm(dim=0).sum() / math.sqrt(len(critic.weight))
