"""The three losses of the default architecture, each as a sum over members of a weighted mean over rows."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from ccn_tasks.model.network import Mixture
from ccn_tasks.outcome.support import FAR_BELOW, Support

# A probe in the body carries about a third of the likelihood's information on location. This factor puts the
# g-loss in nats, the prior's units.
NATS = 3.0
_ROOT_HALF = math.sqrt(0.5)


def probes(mixture: Mixture, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The part of f: one z from around each component, and how much each counts."""
    chance = mixture.chance.detach()[:, -mixture.location.shape[1] :]
    share = chance / (chance.sum(1, keepdim=True) + 1e-12)
    return torch.addcmul(mixture.location.detach(), mixture.scale.detach(), noise), (
        NATS * 0.8 * share + NATS * 0.2 / share.shape[1]
    )


def g_loss(support: Support, mixture: Mixture, y: Tensor, z: Tensor | None, counts: Tensor | None) -> Tensor:
    """BCE(1[y <= z], g(z, x)) for each member and row, summed over z at every atom and at the probes.

    `y` and `z` are on the latent scale.
    """
    g, below, weight = g_values(support, mixture, y, z, counts)
    return (F.binary_cross_entropy(g, below, reduction="none") * weight).sum(1)


def g_values(
    support: Support, mixture: Mixture, y: Tensor, z: Tensor | None, counts: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """g at each z, whether y is at or below that z, and each z's weight."""
    atoms, chance = len(support.atoms), mixture.chance
    if z is None or counts is None:
        g = chance.cumsum(1)[:, :-1]
        edges = y.new_tensor(support.latent_atoms[:-1])[:, None]
        return _inside(g), (y <= edges).to(g).expand_as(g), g.new_tensor((atoms - 1) ** -0.5)
    if support.limits != (None, None):
        z = z.clamp(*support.limits)
    if atoms:
        edges = y.new_tensor(support.latent_atoms)[:, None]
        # An atom at the top is told from the body just below it.
        top = math.inf if support.limits[1] is None else support.limits[1] - 1e-6
        at = edges - (edges >= top) * (0.5 / support.in_steps.scale if support.step else 1e-4)
        z = torch.cat([z, at.expand(len(z), -1, z.shape[2])], 1)
        counts = F.pad(counts, (0, 0, 0, atoms), value=1.0)
    if support.step:
        # Rounded at random, Y <= k exactly when the body is below k + U steps. Two Gauss points average over U.
        value = support.in_steps.centre + support.in_steps.scale * z
        k = ((value.clamp(max=30).exp() if support.log else value) + 1e-2).floor()
        first, second, z = (_latent(support.in_steps, k + u) for u in (0.2113, 0.7887, 0.5))
        g = (_body(support, mixture, first) + _body(support, mixture, second)) / 2
    else:
        g = _body(support, mixture, z)
    if atoms:
        g = g + (chance[:, :atoms, None] * (edges[:, None] <= z[:, None])).sum(1)
    return _inside(g), (y <= z).to(g), counts


def latent(support: Support, y: Tensor) -> Tensor:
    """The outcome on the latent scale, with zero far below everything else under a log."""
    return _latent(support, y).clamp(min=FAR_BELOW).float()


def wass_loss(phi_w: Tensor, critic: Tensor, bias: Tensor, contrast: Tensor) -> Tensor:
    """The sum over arms of E[D(phi_W) | arm] - E[D(phi_W)], for the best D = sum_j c_j |u_j . phi_W + b_j|.

    D is 1-Lipschitz, as each u_j is kept within the unit ball and |c|_1 <= 1. The best c is in closed form, and
    the optimiser moves u and b uphill. `contrast` uses the arms' overall shares, so a batch may lack an arm.
    """
    gaps = torch.baddbmm(bias, critic, phi_w).abs() @ contrast
    return gaps.norm(dim=1).sum() / math.sqrt(critic.shape[1])


def assign_loss(log_propensity: Tensor, weighted_arms: Tensor) -> Tensor:
    """The cross-entropy of the arm given e(phi_A)."""
    return -(log_propensity * weighted_arms).sum()


def _latent(support: Support, y: Tensor) -> Tensor:
    return ((y.clamp(min=0).log() if support.log else y) - support.centre) / support.scale


def _body(support: Support, mixture: Mixture, z: Tensor) -> Tensor:
    low, high = support.limits
    weight, location = mixture.chance[:, len(support.atoms) :], mixture.location
    slope = _ROOT_HALF / mixture.scale
    if low is None and high is None:
        return _NormalMixture.apply(weight, location, slope, z) + (0.5 * weight.sum(1, True) if support.atoms else 0.5)
    floor = -1.0 if low is None else ((low - location) * slope).clamp(-6, 6).erf()
    top = 1.0 if high is None else ((high - location) * slope).clamp(-6, 6).erf()
    weight = 2 * weight / (top - floor)
    return _NormalMixture.apply(weight, location, slope, z.clamp(low, high)) - 0.5 * (weight * floor).sum(1, True)


class _NormalMixture(torch.autograd.Function):
    """Half the sum over components of weight * erf((z - location) * slope), with its gradient written out.

    This is the largest tensor of a step, and autograd would pass over it twice as often.
    """

    @staticmethod
    def forward(ctx, weight: Tensor, location: Tensor, slope: Tensor, z: Tensor) -> Tensor:  # type: ignore[no-untyped-def]
        u = (z[:, None] - location[:, :, None]).mul_(slope[:, :, None]).clamp_(-6, 6)
        curve = u.erf()
        ctx.save_for_backward(weight, slope, u, curve)
        return (curve * weight[:, :, None]).sum(1).mul_(0.5)

    @staticmethod
    def backward(ctx, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:  # type: ignore[no-untyped-def]
        weight, slope, u, curve = ctx.saved_tensors
        grad = grad[:, None]
        bell = (u * u).neg_().exp_().mul_(grad)
        height = weight * (1 / math.sqrt(math.pi))
        by_location = bell.sum(2).mul_(height).mul_(slope).neg_()
        return (curve * grad).sum(2).mul_(0.5), by_location, bell.mul_(u).sum(2).mul_(height).div_(slope), None


def _inside(g: Tensor) -> Tensor:
    return g.clamp(1e-6, 1 - 1e-6)
