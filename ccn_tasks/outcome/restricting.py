"""Restricting a time to an event to a horizon. All later times become one point mass just past the horizon."""

import math
from dataclasses import replace

import numpy as np

from ccn_tasks.outcome.law import Law
from ccn_tasks.outcome.support import ON_LATTICE, Support, just_past

FARTHEST = 4.0  # standard deviations by which a component may lie past the horizon, so that some of it is left
ROUNDING_NODES = 4


def restricted_support(support: Support, horizon: float) -> Support:
    """The support of min(T, horizon).

    If times are multiples of a step, the continuous part stops at the last multiple within the horizon. The mass above
    that which would have been rounded down to it becomes a point mass.
    """
    last = horizon
    if support.step:
        last = float(support.on_lattice(math.floor(horizon / support.step * (1 + ON_LATTICE))))
    atoms = (*support.atoms[: _has_zero(support)], *([last] if support.step else []), just_past(horizon))
    return replace(support, high=last, atoms=atoms, horizon=horizon)


def restricted(law: Law, horizon: float | None) -> Law:
    """Return the law of min(T, horizon), from a law of T or of T up to a later horizon. None changes nothing."""
    if horizon is None or horizon == law.support.horizon:
        return law
    xp = law.xp
    support = restricted_support(law.support, horizon)
    assert support.high is not None
    top = support.limits[1]
    within = xp.ndtr((top - law.location) / law.scale)
    weight = law.weight * (within if law.ends[1] is None else within / xp.ndtr(law.ends[1]))
    masses = [law.mass[:, :1]] if _has_zero(support) else []
    if support.step:
        # `rounded_below` would lose its precision in a graph, on components that lie far past the horizon.
        points, shares = np.polynomial.legendre.leggauss(ROUNDING_NODES)
        cdfs = (law.probability_below(xp.constant([[support.high + support.step * u]])) for u in (points + 1) / 2)
        rounded = sum(cdf * float(share / 2) for cdf, share in zip(cdfs, shares, strict=True))
        masses.append(xp.maximum(xp.single(rounded) - xp.sum(weight, 1), 0.0)[:, None])
    masses.append(xp.maximum(1.0 - sum(masses, xp.sum(weight, 1)[:, None]), 0.0))
    location = xp.minimum(law.location, top + FARTHEST * law.scale)
    return replace(law, support=support, weight=weight, location=location, mass=xp.concatenate(masses, 1))


def _has_zero(support: Support) -> bool:
    return support.atoms[:1] == (0.0,)
