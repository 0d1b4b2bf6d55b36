"""From a network's outputs to a law: g is the CDF of point masses and a mixture of truncated normals."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ccn_tasks.arrays import NUMPY, A, Ops
from ccn_tasks.outcome.law import Law
from ccn_tasks.outcome.predictor import make_law
from ccn_tasks.outcome.support import Support

COMPONENTS = 4
NARROWEST = -7.0  # the log of a component's scale
OVERHANG = 2.0  # how many standard deviations a component's centre may lie beyond a bound
CURED_SD = 0.1  # the sd in log time of those who never have the event, who are centred at twice the longest time
WIDEST_LOG = 2.5  # the sd of a component's log, where the outcome is on a log scale


@dataclass(frozen=True)
class Family:
    """The mixture distributions that a network may output: on this support, with centres from `lowest` to `highest`.

    A network gives a `centre`, the log of a `spread`, and `parts`: the logits of the atoms and of the components, the
    components' offsets from the centre in spreads, and the logs of their widths.
    """

    support: Support
    lowest: float
    highest: float

    @classmethod
    def of(cls, support: Support, y: np.ndarray) -> "Family":
        """Return the family for outcomes y. Centres may pass their range by its width, or on a log scale to 2 * max."""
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
    def binary(self) -> bool:
        return self.atoms == 2 and not self.support.body

    @property
    def components(self) -> int:
        return COMPONENTS * self.support.body

    def law(self, xp: Ops[A], centre: A, spread: A, parts: A, *, cured: bool = False) -> Law:
        """Build a `Law` from a network's outputs, each (members, count, rows). The components average to `centre`.

        With `cured` they do not, and the last lies beyond all the times, for those who never have the event.

        With only atoms, the centre and the spread are those of a normal that is read at each atom.
        """
        unit = self._scale(xp, spread)
        if not self.support.body:
            away = (xp.constant(self._places, centre) - centre) / unit
            logits = parts - 0.5 * xp.minimum(away * away, 24.0)
            return make_law(xp, self.support, xp.softmax(logits), None, None)
        logits, offsets, widths = xp.split(parts, [self.atoms + COMPONENTS, COMPONENTS, COMPONENTS], 1)
        if self.heaped.any():
            logits = logits + self._nearness(xp, centre, unit)
        chance = xp.softmax(logits)
        if not cured:
            share = xp.softmax(logits[:, self.atoms :]) if self.atoms else chance
            offsets = offsets - xp.sum(share * offsets, 1)[:, None]
        location = centre + unit * offsets
        widths = spread + widths
        if cured:
            last = xp.constant(np.eye(COMPONENTS)[:, -1:], centre)
            location = location * (1.0 - last) + last * self.highest
            widths = widths * (1.0 - last) + last * math.log(CURED_SD / self.support.scale)
        return self._within_reach(make_law(xp, self.support, chance, location, self._scale(xp, widths)))

    def shifting(self, xp: Ops[A], centre: A, spread: A, parts: A) -> Callable[[A | None], Law]:
        """Return a function from a shift on the latent scale to the shifted law. A discrete law is tilted instead.

        Beside a body, point masses keep their odds. If a heap's followed the shift, the mean could fall as the shift
        rose, and the search for a shift would make training diverge.
        """
        law = self.law(xp, centre, spread, parts)

        def shifted(shift: A | None) -> Law:
            if shift is None:
                return law
            if not self.support.body:
                odds = law.mass * xp.exp(xp.constant(self._places, shift) * shift)
                return replace(law, mass=odds / xp.sum(odds, 1)[:, None])
            moved = replace(law, location=law.location + shift)
            return moved if self.support.is_unbounded else self._within_reach(moved)

        return shifted

    @property
    def _places(self) -> np.ndarray:
        """The values of the point masses, rescaled to run from 0 to 1."""
        atoms = np.array(self.support.atoms)[:, None]
        return (atoms - atoms[0]) / np.ptp(atoms)

    def _within_reach(self, law: Law) -> Law:
        """Clip the components' centres to the family's range, and near to any bound, so that truncation leaves mass."""
        xp = law.xp
        location = xp.clip(law.location, self.lowest, self.highest)
        low, high = law.support.limits
        if low is not None:
            location = xp.maximum(location, low - OVERHANG * law.scale)
        if high is not None:
            location = xp.minimum(location, high + OVERHANG * law.scale)
        return replace(law, location=location)

    def _scale(self, xp: Ops[A], log_scale: A) -> A:
        low, high = self.support.limits
        widest = WIDEST_LOG / self.support.scale if self.support.log else self.highest - self.lowest
        if low is not None and high is not None:
            widest = min(widest, 2 * (high - low))
        return xp.exp(xp.clip(log_scale, min(NARROWEST, math.log(widest)), math.log(widest)))

    @property
    def heaped(self) -> np.ndarray:
        """A mask of the logits that belong to heaps: point masses that come from rounding, and not a bound or zero."""
        return np.array([atom not in self.own_atoms for atom in self.support.atoms] + [False] * COMPONENTS)[:, None]

    @property
    def own_atoms(self) -> list[float]:
        """The point masses at zero or at a bound. Unlike heaps from rounding, their odds ignore the nearby density."""
        return [atom for atom in self.support.atoms if atom in (0.0, self.support.low, self.support.high)]

    def _nearness(self, xp: Ops[A], centre: A, unit: A) -> A:
        """Return a term for each heap's logit: a log density at the heap, since values near it are rounded to it.

        The density is Student's t, which is slow to reach zero. Other logits get nothing.
        """
        places = np.where(self.heaped, np.array(self.support.latent_atoms + [0.0] * COMPONENTS)[:, None], 0.0)
        away = (xp.constant(places, centre) - centre) / unit
        return xp.constant(-1.0 * self.heaped, centre) * (2.0 * xp.log(1.0 + away * away * (1 / 3)) + xp.log(unit))
