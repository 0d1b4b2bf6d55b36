"""Calibration: what held-out rows say of each arm's noise and level. It wraps a model's laws, and edits no weight."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ccn_tasks.model.batches import outcomes, own
from ccn_tasks.model.judge import Judge
from ccn_tasks.model.mixtures import Family, body_moments, kept_near_bounds, ramp
from ccn_tasks.outcome.law import Law
from ccn_tasks.regression.noise import looks_normal
from ccn_tasks.regression.rows import Rows

LOG_FACTORS = np.array([-0.3, -0.2, -0.1, -0.05, 0, 0.03, 0.06, 0.1, 0.15, 0.22, 0.3, 0.42, 0.55, 0.75, 1.0])
FACTOR_DECAY = 5.0  # nats, on the square of a log factor
SHAPE_PRICE = 4.0  # nats that a mixture must gain over one normal
BORROWED_ROWS = 300  # the worth of the evidence that each arm takes from the others
MOST_SPARED, LEAST_LEFT = 0.6, 0.7  # shares of a variance


@dataclass(frozen=True)
class Calibration:
    """Each array has an entry for each arm, on the latent scale.

    >>> model.model_.architecture.calibration.shift
    """

    stretch: np.ndarray  # a factor on the body's distances from its centre
    added: np.ndarray  # a variance, for the model's own error, which is no larger where the noise is larger
    shift: np.ndarray
    normal: bool = False  # whether one normal stands for each member's mixture

    @classmethod
    def of_widths(cls, factors: np.ndarray, typical: np.ndarray, normal: bool = False) -> "Calibration":
        """Makes a component of the typical variance this many times as wide."""
        return cls(np.minimum(factors, 1), np.maximum(factors**2 - 1, 0) * typical, np.zeros(len(factors)), normal)

    def __call__(self, laws: list[Law]) -> list[Law]:
        return [self.of_arm(law, arm) for arm, law in enumerate(laws)]

    def of_arm(self, law: Law, arm: int | np.ndarray) -> Law:
        """`arm` is one for all the rows, or one for each."""
        xp, like = law.xp, law.location if law.support.body else law.mass
        stretch, added, shift = (xp.constant(each[arm], like) for each in (self.stretch, self.added, self.shift))
        if not law.support.body:
            odds = law.mass * xp.exp(xp.constant(ramp(law.support), like) * shift)
            return replace(law, mass=odds / xp.sum(odds, 1)[:, None])
        if self.normal and law.weight.shape[1] > 1:
            centre, variance = body_moments(law)
            law = replace(law, weight=0.0 * centre + 1.0, location=centre, scale=xp.sqrt(variance))
        location, scale = law.location, law.scale
        if (self.stretch[arm] != 1).any():
            scale = scale * stretch
            if law.weight.shape[1] > 1:
                location = location + (location - body_moments(law)[0]) * (stretch - 1.0)
        if self.added[arm].any():
            scale = xp.sqrt(scale * scale + added)
        return kept_near_bounds(replace(law, location=location + shift, scale=scale))


def typical_variance(law: Law, rows: Rows) -> np.ndarray:
    """Of a component, for each arm."""
    share = law.weight / (law.weight.sum(1, keepdim=True) + 1e-12)
    return np.exp(2 * _by_arm((share * law.scale.log()).sum(1).mean(0), rows))


def calibrate_noise(every: list[Law], weights: np.ndarray, family: Family, rows: Rows, seed: int) -> Calibration:
    """`every` holds each network's laws for all its members, under the arms that the rows had."""
    unchanged = Calibration.of_widths(np.ones(rows.arms), np.zeros(rows.arms))
    if not family.support.body:
        return unchanged
    held = [own(law, rows) for law in every]
    judge = Judge.of(held, rows, seed)

    def loss(calibration: Calibration) -> np.ndarray:
        return _loss(calibration, judge, held, weights)

    # One normal drops a shape that was only noise, and most of the work of scoring.
    normal = is_normal(judge, held, weights, family)
    every = [replace(unchanged, normal=normal).of_arm(law, rows.arm) for law in every]
    typical = weights @ np.array([typical_variance(law, rows) for law in every])

    curves = [
        loss(Calibration.of_widths(np.full(rows.arms, factor), typical, normal)) for factor in np.exp(LOG_FACTORS)
    ]
    costs = np.array(curves).T + FACTOR_DECAY * LOG_FACTORS**2
    best = (costs + costs.sum(0) * min(1.0, BORROWED_ROWS / len(rows))).argmin(1)
    found = Calibration.of_widths(np.exp(LOG_FACTORS[best]), typical, normal)
    if rows.censored is not None:  # the members' centres then differ mostly by what they put past the follow-up
        return found

    # Held-out rows judge one member. The ensemble errs less by the members' variance, and is wider by it too.
    share, spared = np.tensordot(weights, [_between_members(law, rows) for law in every], 1)
    left = 1 + np.minimum(found.added - spared, 0) / (spared + 1e-12) * share
    stretch = found.stretch * np.sqrt(np.maximum(left, LEAST_LEFT))
    return replace(found, stretch=stretch, added=np.maximum(found.added - spared, 0))


def is_normal(judge: Judge, held: list[Law], weights: np.ndarray, family: Family) -> bool:
    """Whether held-out residuals look normal, and the mixtures do little better on them than one normal each."""
    rows = judge.rows
    if family.atoms or rows.base is not None or rows.censored is not None:
        return False
    centre, variance = (part[0, 0] for part in body_moments(held[weights.argmax()]))
    residual = ((outcomes(family, rows) - centre) / variance.sqrt()).double().numpy()
    if not all(looks_normal(residual[among], rows.weight[among]) for among in rows.design > 0 if among.sum() > 20):
        return False
    unchanged = Calibration.of_widths(np.ones(rows.arms), np.zeros(rows.arms))
    single, mixed = (_loss(replace(unchanged, normal=each), judge, held, weights).sum() for each in (True, False))
    return bool(single < mixed + SHAPE_PRICE)


def _loss(calibration: Calibration, judge: Judge, held: list[Law], weights: np.ndarray) -> np.ndarray:
    gs = torch.stack([judge.g(calibration.of_arm(law, judge.rows.arm)) for law in held])
    return judge.by_arm(torch.tensordot(gs.new_tensor(weights), gs, 1))


def _between_members(law: Law, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """For each arm, twice the variance of the members' centres: as a share of the law's variance, and as it is."""
    centre, variance = (part[:, 0] for part in body_moments(law))
    within = variance.mean(0)
    share = (2 * centre.var(0, correction=0) / within).clamp(max=MOST_SPARED)
    return _by_arm(share, rows), _by_arm(share * within, rows)


def _by_arm(values: Tensor, rows: Rows) -> np.ndarray:
    return np.bincount(rows.arm, values.numpy()) / np.bincount(rows.arm)
