"""From a network's outputs to a law: g is the CDF of point masses and a mixture of truncated normals."""

import math
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from ccn_tasks.arrays import NUMPY, A, InferenceOps, Ops
from ccn_tasks.outcome.law import Law
from ccn_tasks.outcome.predictor import make_law
from ccn_tasks.outcome.support import Support

COMPONENTS = 4
NARROWEST = -7.0  # the log of a component's scale
OVERHANG = 2.0  # how many standard deviations a component's centre may lie beyond a bound
WIDEST_LOG = 2.5  # the sd of a component's log, where the outcome is on a log scale


@dataclass(frozen=True)
class Family:
    """The laws that a network may give: those on this support whose components are centred within reach.

    A network gives a `centre`, the log of a `spread`, and `parts`: the logits of the atoms and of the components, the
    components' offsets from the centre in spreads, and the logs of their widths.
    """

    support: Support
    lowest: float
    highest: float

    @classmethod
    def of(cls, support: Support, y: np.ndarray) -> "Family":
        """The reach is the outcomes' range again on each side, but on a log scale no more than a doubling."""
        body = y[y > 0] if support.log else y
        least, most = (float(support.latent(NUMPY, end)) for end in (body.min(), body.max()))
        margin = most - least + 1
        return cls(
            support, least - margin, most + (min(margin, math.log(2) / support.scale) if support.log else margin)
        )

    @property
    def atoms(self) -> int:
        return len(self.support.atoms)

    @property
    def components(self) -> int:
        return COMPONENTS * self.support.body

    def plain_parts(self, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """The parts for atoms as common as they are in y, and a body that is nearly normal."""
        shares = np.array([np.average(y == atom, weights=weight) for atom in self.support.atoms])
        k = self.components
        rest = max(1 - shares.sum(), 1e-3) / k if k else 1.0
        return np.concatenate([np.log((shares + 1e-6) / rest), np.zeros(k), np.linspace(-0.6, 0.6, k), [-0.1] * k])

    def law(self, xp: Ops[A], centre: A, spread: A, parts: A | None, *, pinned: bool = False) -> Law:
        """With no parts, one normal. If `pinned`, the components average to the centre, whatever their weights."""
        support = self.support
        if not support.body:
            return make_law(xp, support, xp.softmax(parts + xp.constant(ramp(support), centre) * centre), None, None)
        if parts is None:
            return self._within_reach(
                Law(cast(InferenceOps[A], xp), support, 0.0 * centre + 1.0, centre, self._scale(xp, spread), None)
            )
        logits, offsets, widths = xp.split(parts, [self.atoms + COMPONENTS, COMPONENTS, COMPONENTS], 1)
        unit = self._scale(xp, spread)
        if self._heaped.any():
            logits = logits + self._nearness(xp, centre, unit)
        chance = xp.softmax(logits)
        if pinned:
            share = xp.softmax(logits[:, self.atoms :]) if self.atoms else chance
            offsets = offsets - xp.sum(share * offsets, 1)[:, None]
        return self._within_reach(
            make_law(xp, support, chance, centre + unit * offsets, self._scale(xp, spread + widths))
        )

    def _within_reach(self, law: Law) -> Law:
        return kept_near_bounds(replace(law, location=law.xp.clip(law.location, self.lowest, self.highest)))

    def _scale(self, xp: Ops[A], log_scale: A) -> A:
        low, high = self.support.limits
        widest = WIDEST_LOG / self.support.scale if self.support.log else self.highest - self.lowest
        if low is not None and high is not None:
            widest = min(widest, 2 * (high - low))
        return xp.exp(xp.clip(log_scale, min(NARROWEST, math.log(widest)), math.log(widest)))

    @property
    def _heaped(self) -> np.ndarray:
        """Which logits are of values that people round to, as against a floor, a ceiling or zero."""
        own = (0.0, self.support.low, self.support.high)
        return np.array([atom not in own for atom in self.support.atoms] + [False] * COMPONENTS)[:, None]

    def _nearness(self, xp: Ops[A], centre: A, unit: A) -> A:
        """A heap draws on the body round it, so its odds follow a density there. Student's is slow to reach zero."""
        places = np.where(self._heaped, np.array(self.support.latent_atoms + [0.0] * COMPONENTS)[:, None], 0.0)
        away = (xp.constant(places, centre) - centre) / unit
        return xp.constant(-1.0 * self._heaped, centre) * (2.0 * xp.log(1.0 + away * away * (1 / 3)) + xp.log(unit))


def ramp(support: Support) -> np.ndarray:
    """How the centre tilts the logits of an outcome that has only atoms."""
    return np.linspace(-1, 1, len(support.atoms))[:, None]


def kept_near_bounds(law: Law) -> Law:
    """Truncation then leaves each component a fair part of its mass, so that dividing by that is safe."""
    xp, location = law.xp, law.location
    low, high = law.support.limits
    if low is not None:
        location = xp.maximum(location, low - OVERHANG * law.scale)
    if high is not None:
        location = xp.minimum(location, high + OVERHANG * law.scale)
    return replace(law, location=location)


def body_moments(law: Law[A]) -> tuple[A, A]:
    """The mean and the variance of Z before any truncation, each as (members, 1, rows)."""
    xp = law.xp
    share = law.weight + 1e-12
    share = share / xp.sum(share, 1)[:, None]
    mean = xp.sum(share * law.location, 1)[:, None]
    away = law.location - mean
    return mean, xp.sum(share * (law.scale * law.scale + away * away), 1)[:, None]
