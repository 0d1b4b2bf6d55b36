"""Restarting the mixture from the residuals, when they are far from normal.

The g-loss probes near the components, so it refines a second mode or a rare far tail but is slow to find one.
"""

import torch
from torch import Tensor

from ccn_tasks.model.batches import Batch, every_channel, every_row
from ccn_tasks.model.network import Network, log_scale_range

PRICE, LEAST_ROWS, ITERATIONS = 12.0, 100, 40  # nats that a new shape must gain


@torch.no_grad()
def restart_shapes(network: Network, data: list[Batch]) -> bool:
    """Fit the pooled residuals by EM, then each arm's, and keep what pays. Returns whether anything changed."""
    support, k, atoms = network.support, network.components, len(network.support.atoms)
    if not k or support.step or support.limits != (None, None):
        return False
    centre, spread = every_channel(network, data)[:, :2].unbind(1)
    spread = spread.clamp(*log_scale_range(support))
    y, design, seen = (torch.cat([getattr(batch, name) for batch in data], -1) for name in ("y", "design", "seen"))
    in_body = ~torch.isin(y, y.new_tensor(support.latent_atoms))
    residual = torch.where(in_body, (y - centre) / spread.exp(), 0.0).clamp(-1e3, 1e3)
    seen, changed = seen * in_body * (seen > 0).sum() / seen.sum(), False

    for column, rows in enumerate(design > 0):
        r, weight = residual[:, rows], seen[:, rows]
        if (weight > 0).sum(1).min() < LEAST_ROWS or looks_normal(r, weight):
            continue
        arms = slice(1, 1 + network.layout.arms) if column == 0 else slice(column, column + 1)
        table = network.table[:, atoms:]
        chance, location, scale = (part[..., rows] for part in every_row(network, data))
        body, unit = chance[:, atoms:] + 1e-12, spread[:, None, rows].exp()
        before = _log_joint(r, (body / body.sum(1, True)).log(), r[:, None] + (location - y[rows]) / unit, scale / unit)
        logits = (table[:, :k] @ network.designs)[..., arms.start - 1 : arms.stop - 1]
        found = _em(r, weight)
        if ((_log_joint(r, *found).logsumexp(1) - before.logsumexp(1)) * weight).sum(1).mean() < PRICE:
            continue
        wanted = torch.cat(
            [found[0] + logits.logsumexp(1, keepdim=True).mean(2, keepdim=True), found[1], found[2].log()], 1
        )
        if column == 0:
            table[..., :1], table[..., arms] = wanted, 0.0
            table[:, :k, arms.stop + 2] = found[1][..., 0].sign()  # the shape channel trades low for high
        else:
            table[..., arms] = wanted - table[..., :1]
        # The table centres the offsets, so their mean goes to the location.
        typical = (spread[:, rows].exp() * weight).sum(1) / weight.sum(1)
        network.level[:, 0, column] += (found[0].exp() * found[1]).sum((1, 2)) * typical
        residual[:, rows] -= (found[0].exp() * found[1]).sum(1)
        changed = True
    return changed


def looks_normal(r: Tensor, weight: Tensor) -> bool:
    """Jarque and Bera's test, which spares the usual case the cost of EM."""
    share = weight / weight.sum(1, keepdim=True)
    away = r - (share * r).sum(1, keepdim=True)
    second, third, fourth = ((share * away**power).sum(1) for power in (2, 3, 4))
    return bool((weight.sum(1) * (third**2 / second**3 / 6 + (fourth / second**2 - 3) ** 2 / 24)).median() < 20)


def _log_joint(r: Tensor, log_weight: Tensor, location: Tensor, scale: Tensor) -> Tensor:
    return log_weight - scale.log() - 0.5 * ((r[:, None] - location) / scale).square().clamp(max=60)


def _em(r: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Log weights, locations and scales of four normals, each (members, 4, 1): two for the core and two for tails."""
    marks = torch.where(weight > 0, r, torch.nan).nanquantile(r.new_tensor([0.01, 0.25, 0.75, 0.99]), 1).T[..., None]
    core = (marks[:, 2:3] - marks[:, 1:2]).clamp(min=1e-2)
    outer = r.new_tensor([1.0, 0, 0, 1])[:, None]
    location, scale = marks, core / 4 + outer * (marks - marks[:, 1:3].mean(1, keepdim=True)).abs() / 2
    log_weight = (0.45 - 0.4 * outer).log().expand_as(location)
    for _ in range(ITERATIONS):
        claim = (_log_joint(r, log_weight, location, scale) - 1e-3 * ((r[:, None] - location) / scale).abs()).softmax(1)
        claim = claim * weight[:, None]
        count = claim.sum(2, keepdim=True) + 1e-3
        location = (claim * r[:, None]).sum(2, keepdim=True) / count
        # One imaginary row keeps a component from closing in on a few outliers.
        squares = (claim * (r[:, None] - location).square()).sum(2, keepdim=True) + (core**2 + location**2) / 4
        log_weight, scale = (count / count.sum(1, keepdim=True)).log(), (squares / (count + 1)).sqrt()
    return log_weight, location, scale
