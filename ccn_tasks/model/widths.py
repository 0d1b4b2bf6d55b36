"""Settling the noise by held-out rows: whether it is just normal, and each arm's width."""

import numpy as np
import torch
from torch import Tensor

from ccn_tasks.model.batches import batches, every_channel
from ccn_tasks.model.judge import Judge
from ccn_tasks.model.network import CHANNELS, Mixture, Network
from ccn_tasks.model.shapes import looks_normal
from ccn_tasks.regression.rows import Rows

LOG_FACTORS = np.array([-0.3, -0.2, -0.1, -0.05, 0, 0.03, 0.06, 0.1, 0.15, 0.22, 0.3, 0.42, 0.55, 0.75, 1.0])
ROUGH_FACTORS = (1.0, 1.05, 1.1, 1.17, 1.25, 1.4)
SHAPE_PRICE = 4.0  # nats that a mixture must gain over one normal
STILL = 0.01  # a channel that varies less gets no slope, so that export can leave it out
BORROWED_ROWS = 300  # the worth of the evidence that each arm takes from the others


def at_best_width(judge: Judge, own: Mixture) -> tuple[Tensor, Tensor, Tensor]:
    """`Judge.g`, once widened to suit the held-out rows. Or a worse recipe would earn weight just by being wider."""
    if not judge.support.body:
        return judge.g(own)
    arm = torch.tensor(judge.rows.arm).repeat(judge.repeats)
    typical = _typical_variance(own, arm)[arm]
    gs = (judge.g(_changed(own, factor, typical)) for factor in ROUGH_FACTORS)
    return min(gs, key=lambda g: judge.loss([g], np.ones(1)).sum())


def simplest(judge: Judge, networks: list[Network], shares: np.ndarray) -> list[Network]:
    """The networks with one normal in place of each mixture, if held-out rows cannot tell the difference.

    That drops a shape that was only noise, and most of the work of scoring.
    """
    if judge.support.atoms:
        return networks
    every = [judge.every(network) for network in networks]
    centre, variance = (part[0, : len(judge.rows)] for part in moments(judge.own(every[shares.argmax()])))
    residual = (judge.y[: len(judge.rows)] - centre) / variance.sqrt()
    groups = torch.tensor(judge.rows.design)
    if not all(looks_normal(residual[None], own[None]) for own in groups if own.sum() > 20):
        return networks
    singles = [network.with_one_normal() for network in networks]
    for single, mixture in zip(singles, every, strict=True):
        centre, variance = (part[:, None] for part in moments(mixture))
        single.shift(*_regress(single, judge.rows, centre - judge.every(single).location))
        single.widen(*_regress(single, judge.rows, 0.5 * variance.log()))
    mixed, plain = (
        judge.loss([judge.g(judge.own(mixture)) for mixture in mixtures], shares).sum()
        for mixtures in (every, map(judge.every, singles))
    )
    return singles if plain < mixed + SHAPE_PRICE else networks


def calibrate(judge: Judge, networks: list[Network], shares: np.ndarray) -> None:
    """Narrow an arm's body in proportion, or widen it by adding a variance.

    What training rows hide is the model's own error, and that is no larger where the noise is larger.
    """
    rows, every = judge.rows, [judge.every(network) for network in networks]
    own = [judge.own(mixture) for mixture in every]
    arm = torch.tensor(rows.arm).repeat(judge.repeats)
    typical = [_typical_variance(mixture, arm) for mixture in own]
    curves = [
        judge.loss([judge.g(_changed(m, factor, v[arm])) for m, v in zip(own, typical, strict=True)], shares)
        for factor in np.exp(LOG_FACTORS).tolist()
    ]
    costs = np.array(curves).T + 5 * LOG_FACTORS**2
    best = (costs + costs.sum(0) * min(1.0, BORROWED_ROWS / len(rows))).argmin(1)
    factors, arm = torch.tensor(LOG_FACTORS[best], dtype=torch.float32).exp(), arm[: len(rows)]

    for network, mixture, variance in zip(networks, every, typical, strict=True):
        # Held-out rows judge one member. The ensemble errs less by the members' variance, and is wider by it too.
        centre, within = moments(mixture)
        within = within.mean(0)
        relative = 2 * (centre.var(0, correction=0) / within).clamp(max=0.3)
        spared = _by_arm(relative * within, arm) + 1e-12
        added = (factors**2 - 1).clamp(min=0) * variance - spared
        if (added > 0).any():
            network.widen(*_regress(network, rows, 0.5 * torch.log1p(added.clamp(min=0)[arm] / mixture.scale**2)))
        left = 1 + added.clamp(max=0) / spared * _by_arm(relative, arm)
        network.stretch(factors.clamp(max=1) * left.clamp(min=0.7).sqrt())


def moments(mixture: Mixture) -> tuple[Tensor, Tensor]:
    """The centre and the variance of the body, before any truncation, as (members, rows)."""
    centre, chance = _centre(mixture)
    return centre[:, 0], (chance * (mixture.scale**2 + (mixture.location - centre) ** 2)).sum(1)


def _by_arm(values: Tensor, arm: Tensor) -> Tensor:
    return (arm.bincount(values) / arm.bincount()).float()


def _typical_variance(own: Mixture, arm: Tensor) -> Tensor:
    """Of a component, for each arm."""
    return _by_arm((_centre(own)[1] * own.scale.log()).sum(1)[0], arm).mul(2).exp()


def _centre(mixture: Mixture) -> tuple[Tensor, Tensor]:
    """The body's centre, and each component's share of the body."""
    chance = mixture.chance[:, -mixture.location.shape[1] :] + 1e-12
    chance = chance / chance.sum(1, keepdim=True)
    return (chance * mixture.location).sum(1, keepdim=True), chance


def _changed(mixture: Mixture, factor: float, typical: Tensor) -> Mixture:
    """As wide as it was times `factor`, for a component of the typical variance."""
    if factor > 1:
        return mixture._replace(scale=(mixture.scale**2 + (factor**2 - 1) * typical).sqrt())
    centre, _ = _centre(mixture)
    return Mixture(mixture.chance, centre + factor * (mixture.location - centre), factor * mixture.scale)


def _regress(network: Network, rows: Rows, values: Tensor) -> tuple[Tensor, Tensor]:
    """Least squares for values of shape (members, outputs, rows): a level for each arm, and a slope in each channel."""
    arms = torch.tensor(rows.design[1:], dtype=torch.float64)
    means, values = arms.T / arms.sum(1), values.double()
    read = every_channel(network, batches(network, rows)).double()
    away = read - read @ means @ arms
    moving = away.std((0, 2)) > STILL
    slopes = torch.linalg.solve(
        away @ away.mT / len(rows) + 1e-4 * torch.eye(CHANNELS), away @ values.mT / len(rows)
    ).mT
    slopes *= moving
    return ((values - slopes @ read) @ means).float(), slopes.float()
