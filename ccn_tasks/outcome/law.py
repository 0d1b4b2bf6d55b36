"""The formulas of an outcome's distribution, written once for NumPy, torch and ONNX."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic

import numpy as np

from ccn_tasks.arrays import A, InferenceOps, Ops
from ccn_tasks.outcome.support import ON_LATTICE, Support

PARTS = ("weight", "location", "scale", "mass")
REACH = 7.5  # standard deviations beyond which a component's mass is taken as nil
NEGLIGIBLE = 1e-6  # the share of a row's mass on which a utility may fail to be finite
FARTHEST_STEP = 1e15  # double precision still tells this multiple of a step from the next
# The polynomial in t = 1 / (1 + x / 2) that gives log(erfc(x) / t) + x ** 2 to 1e-7, highest power first
# (Press et al., Numerical Recipes).
_ERFC = (
    0.17087277,
    -0.82215223,
    1.48851587,
    -1.13520398,
    0.27886807,
    -0.18628806,
    0.09678418,
    0.37409196,
    1.00002368,
    -1.26551223,
)
MOST_STEPS = 100  # of the search for a quantile, which usually takes three to six


@dataclass(frozen=True)
class Law(Generic[A]):
    """A mixture of point masses (*atoms*) and truncated normals (the *body*), for each ensemble member and row.

    The normals are of the latent Z, which `support` maps to the outcome. `weight`, `location` and `scale` have the
    shape (members, components, rows), and `mass` has the shape (members, atoms, rows). Each is None if the support
    has no such part. Results are (members, rows).

    With several outcomes this is the law of the first. It carries those of the `further` ones, and the `correlation`
    matrix of the Gaussian copula that joins them all.
    """

    xp: InferenceOps[A]
    support: Support
    weight: A | Any
    location: A | Any
    scale: A | Any
    mass: A | Any
    coarse: bool = False  # whether integrals over this law need only three digits of precision
    further: tuple["Law[A]", ...] = ()
    correlation: np.ndarray | Any = None
    _known_mean: A | None = field(default=None, init=False)  # `replace` resets it, so a changed law cannot keep it

    def with_means(self, mean: A, *further: A) -> "Law[A]":
        """Return a copy that is told each outcome's mean. A graph that needs only means then computes nothing else."""
        others = tuple(law.with_means(own) for law, own in zip(self.further, further, strict=True))
        told = replace(self, further=others)
        object.__setattr__(told, "_known_mean", mean)
        return told

    def margin(self, outcome: int) -> "Law[A]":
        """Return the marginal law of the outcome at this position, where 0 is the first."""
        law = (self, *self.further)[outcome]
        return law if law.coarse == self.coarse else replace(law, coarse=self.coarse)

    def with_parts(self, change: Callable[[A], A]) -> "Law[A]":
        """Return a copy with `change` applied to the weight, location, scale and mass arrays of every outcome."""
        parts: dict[str, Any] = {name: change(part) for name in PARTS if (part := getattr(self, name)) is not None}
        return replace(self, **parts, further=tuple(law.with_parts(change) for law in self.further))

    def member(self, at: int) -> "Law[A]":
        """Return the law of the ensemble member at this position."""
        return self.with_parts(lambda part: part[at : at + 1])

    def pooled(self, share: np.ndarray) -> "Law[A]":
        """Return the mixture of the ensemble's members as a one-member law. Member i has the weight `share[i]`."""
        xp = self.xp
        parts: dict[str, Any] = {"further": tuple(law.pooled(share) for law in self.further)}
        if self.mass is not None:
            parts["mass"] = xp.sum(self.mass * xp.constant(share[:, None, None], self.mass), 0)[None]
        if self.support.body:
            shape = (1, len(share) * self.weight.shape[1], -1)
            parts["weight"] = (self.weight * xp.constant(share[:, None, None], self.weight)).reshape(shape)
            parts["location"] = self.location.reshape(shape)
            parts["scale"] = self.scale.reshape(shape)
        return replace(self, **parts)

    def side_by_side(self) -> "Law[A]":
        """Return a one-member law whose rows are those of the first member, then those of the second, and so on."""
        return self.with_parts(lambda part: self.xp.concatenate(self.xp.split(part, [1] * part.shape[0], 0), 2))

    def mean(self) -> A:
        """E[Y]."""
        if self._known_mean is not None:
            return self._known_mean
        body = self.below(None)[1] if self.support.body else 0.0
        return self.support.origin + body + self.over_atoms(self.atoms - self.support.origin)

    def cdf(self, y: A) -> A:
        """Pr(Y <= y), where y is (1, rows) or (points, rows)."""
        xp = self.xp
        support = self.support
        total = self.over_atoms(xp.double(self.atoms <= y[:, None]))
        if support.body and support.step:
            multiple = xp.clip(y / support.step, -FARTHEST_STEP, FARTHEST_STEP)
            total = total + self.rounded_below(xp.floor(multiple + ON_LATTICE * xp.abs(multiple)))
        elif support.body:
            total = total + self.probability_below(y)
        return xp.clip(total, 0.0, 1.0)

    def moment(self, power: int, rate: float) -> A:
        """Return the continuous part's mean of Z ** power (1 or 2), or of exp(rate * Z) if `rate` is not zero.

        Z is the latent variable, before any rounding to a step.
        """
        xp = self.xp
        weight = xp.double(self.weight)
        location = xp.double(self.location)
        scale = xp.double(self.scale)
        low, high = (None if end is None else xp.double(end) for end in self.ends)
        truncated = low is not None or high is not None
        if rate:
            # Tilting moves a normal by rate * scale, perhaps far past a bound, where only logs keep their precision.
            shift = rate * scale
            size = rate * location + 0.5 * shift * shift
            near = high if rate > 0 else low
            far = low if rate > 0 else high
            sign = math.copysign(1.0, rate)
            each = xp.exp(size if near is None else size + _log_ndtr(xp, sign * (near - shift)))
            if far is not None:
                each = each - xp.exp(size + _log_ndtr(xp, sign * (far - shift)))
            each = each / xp.double(self._kept) if truncated else each
        else:
            offset: A | float = 0.0
            variance: A | float = 0.0
            for sign, end in ((1.0, self.ends[0]), (-1.0, self.ends[1])):
                if end is not None:
                    pull = sign * self._bell(end) / self._kept
                    offset = offset + xp.double(pull)
                    variance = variance + xp.double(pull * end)
            mean = location + scale * offset if truncated else location
            each = mean if power == 1 else mean * mean + scale * scale * (1.0 + variance - offset * offset)
        return xp.sum(weight * each, 1) / xp.maximum(xp.sum(weight, 1), 1e-300)

    def quantile(self, level: A | float) -> A:
        """The least y at which `cdf(y) >= level`, for a single member. `level` is a number or (1, rows)."""
        xp = self.xp
        support = self.support
        if not support.body:
            mass = xp.double(self.mass)
            earlier = xp.cumsum(mass, 1) - mass
            return xp.max(xp.where(earlier < level - 1e-12, self.atoms, support.atoms[0]), 1)
        rest = level
        on_atoms = []
        for at, atom in enumerate(support.atoms):
            upto = self.cdf(xp.constant([[atom]]))
            mass = xp.double(self.mass[:, at])
            on_atoms.append((upto - mass < level) & (upto >= level))
            rest = rest - mass * xp.double(upto < level)
        y = support.outcome(xp, self.latent_quantile(rest / xp.maximum(self.probability_below(None), 1e-30)))
        if support.step:
            floor = xp.floor(y / support.step)
            y = support.on_lattice(floor + xp.double(self.cdf(support.on_lattice(floor)) < level))
        y = y if support.low is None else xp.maximum(y, support.low)
        y = y if support.high is None else xp.minimum(y, support.high)
        for atom, on_atom in zip(support.atoms, on_atoms, strict=True):
            y = xp.where(on_atom, atom, y)
        return y

    def latent_quantile(self, share: A, slack: float = 0.0) -> A:
        """Return the latent Z below which this share of the continuous part lies, for a one-member law.

        `share` is (points, rows). The search is Newton's method on the CDF's log-odds, which are nearly linear. No step
        crosses more than half of the bracket round the answer, so it cannot cycle or be thrown off by a gap between
        modes. With a `slack`, it stops as soon as the log-odds are that near to the share's.
        """
        xp = self.xp
        tiny = self.xp.resolution
        total = xp.maximum(xp.sum(self.weight, 1), 1e-30)
        density = self._density / total[:, None]
        height = density / self.scale
        floor = xp.sum(density * self._floor, 1)
        share = xp.single(xp.clip(share, 2 * tiny, 1 - 2 * tiny))
        odds = share / (1.0 - share)

        def step(z: A, low: A, high: A, error: A) -> tuple[A, list[A]]:
            u = (z[:, None] - self.location) / self.scale
            below = xp.clip(xp.sum(density * xp.ndtr(u), 1) - floor, tiny, 1 - tiny)
            above = 1.0 - below
            short = xp.single(below < share)
            low = xp.maximum(low, z - 1e9 * (1.0 - short))
            high = xp.minimum(high, z + 1e9 * short)
            slope = xp.sum(height * self._bell(u), 1) + 1e-30
            miss = xp.log(odds * above / below)
            newton = miss * below * above / slope
            half = 0.5 * (high - low)
            # A row that has settled stays put, so that its answer does not depend on the rows beside it.
            moving = xp.single((error > tolerance) & (xp.abs(miss) > slack) if slack else error > tolerance)
            # Next to a bound the log-odds are steep, and a small step does not mean that the answer is near.
            error = xp.minimum(xp.maximum(xp.abs(newton), xp.abs(share - below) / slope), half) * moving
            return error > tolerance, [z + xp.clip(newton, -half, half) * moving, low, high, error]

        tolerance = 500 * tiny
        low = -xp.max(9.0 * self.scale - self.location, 1)
        high = xp.max(self.location + 9.0 * self.scale, 1)
        least, most = self.support.limits
        low = low if least is None else xp.maximum(low, least)
        high = high if most is None else xp.minimum(high, most)
        centre = xp.sum(self.weight * self.location, 1) / total
        away = self.location - centre[:, None]
        spread = xp.sqrt(xp.sum(self.weight * (away * away + self.scale * self.scale), 1) / total)
        normal = 4.91 * (xp.exp(0.14 * xp.log(share)) - xp.exp(0.14 * xp.log(1.0 - share)))  # Tukey's approximation
        margin = 0.5 * xp.minimum(spread, high - low)
        start = xp.clip(centre + spread * normal, low + share * margin, high - (1.0 - share) * margin)
        zeros = 0.0 * start
        return xp.iterate(step, [start, low + zeros, high + zeros, zeros + 1.0], MOST_STEPS)[0]

    @cached_property
    def atoms(self) -> A:
        """The values that have a point mass, as (1, atoms, 1)."""
        return self.xp.constant(np.array(self.support.atoms)[None, :, None])

    @cached_property
    def zeros(self) -> A:
        """An array of zeros of the shape (members, rows). Adding it broadcasts a value to that shape."""
        if self._known_mean is not None:
            return 0.0 * self._known_mean
        return 0.0 * self.xp.double((self.weight if self.support.body else self.mass)[:, 0])

    def over_atoms(self, values: A) -> A | Any:
        """Return the sum of `values`, one for each point mass, weighted by those masses. It is 0 if there are none."""
        return 0.0 if self.mass is None else self.xp.sum(self.xp.double(self.mass) * values, 1)

    def probability_below(self, y: A | None) -> A:
        """Return the continuous part's mass at or below y, before any rounding. None stands for infinity."""
        xp = self.xp
        if y is None:
            return xp.double(xp.sum(self.weight, 1))
        return xp.double(self.latent_below(self.support.latent(xp, y)))

    def latent_below(self, z: A) -> A:
        """Return the continuous part's mass at or below the latent value z. Both training and scoring use this CDF."""
        below = self.xp.ndtr(self._standard(z))
        return self.xp.sum(self._density * (below if self.ends[0] is None else below - self._floor), 1)

    def rounded_below(self, multiple: A) -> A:
        """Return the continuous part's mass at or below `multiple * step`, after random rounding to the step.

        This equals the average of the unrounded CDF over the next step.
        """
        step = self.support.step
        origin = self.support.origin
        stop = (multiple + 1.0) * step
        (p0, m0) = self.below(multiple * step)
        (p1, m1) = self.below(stop)
        return p0 + self.xp.clip(((stop - origin) * (p1 - p0) - (m1 - m0)) / step, 0.0, p1 - p0)

    def below(self, y: A | None) -> tuple[A, A]:
        """Return the continuous part's mass at or below y, and its partial mean E[(Y - origin) * 1(Y <= y)].

        None stands for infinity.
        """
        xp = self.xp
        support = self.support
        low, high = self.ends
        top: A | Any = high if y is None else self.standard(y)
        if support.log:
            spread = self.scale * support.scale
            size = xp.exp(self.location * support.scale + 0.5 * spread * spread)
            part = (1.0 if top is None else xp.ndtr(top - spread)) - (0.0 if low is None else xp.ndtr(low - spread))
            if support.horizon is not None:  # far past the horizon, `size` is huge and `part` is tiny
                part = xp.exp(xp.single(_log_ndtr(xp, top - spread)))
            probability = self.probability_below(y)
            return probability, xp.double(xp.sum(self._density * size * part, 1)) * math.exp(support.centre)
        kept = self.weight if y is None else self._density * (xp.ndtr(top) - self._floor)
        moment = kept * self.location
        if low is not None or top is not None:
            moment = moment + self._density * self.scale * (self._bell(low) - self._bell(top))
        return xp.double(xp.sum(kept, 1)), support.scale * xp.double(xp.sum(moment, 1))

    def standard(self, y: A) -> A:
        """Return how many standard deviations y lies above each normal component's centre, on the latent scale."""
        return self._standard(self.support.latent(self.xp, y))

    def _standard(self, z: A) -> A:
        low, high = self.support.limits
        z = self.xp.clip(z, -1e9 if low is None else low, 1e9 if high is None else high)
        return (self.xp.single(z)[:, None] - self.location) / self.scale

    @cached_property
    def ends(self) -> tuple[A | None, A | None]:
        """The support's lower and upper bounds, standardised by each normal component. A missing bound is None."""
        low, high = (None if z is None else (z - self.location) / self.scale for z in self.support.limits)
        return low, high

    def nodes(
        self, points: np.ndarray, weights: np.ndarray, start: A | None, stop: A | None, reach: float = REACH
    ) -> list[A]:
        """Return quadrature values and masses of the continuous part in [start, stop], as (members, nodes, rows).

        `points` and `weights` are a quadrature rule on (0, 1), applied to each component.
        """
        xp = self.xp
        far = reach + (self.scale * self.support.scale if self.support.log else 0.0 * self.scale)
        low, high = (end if y is None else self.standard(y) for end, y in zip(self.ends, (start, stop), strict=True))
        low = 0.0 * far - reach if low is None else xp.clip(low, -reach, far)
        high = far if high is None else xp.clip(high, -reach, far)
        width = (high - low)[:, :, None]
        u = low[:, :, None] + width * xp.constant(points[:, None], width)
        masses = self._density[:, :, None] * width * xp.constant(weights[:, None], width) * self._bell(u)
        values = self.support.outcome(xp, self.location[:, :, None] + self.scale[:, :, None] * u)
        shape = (self.weight.shape[0], self.weight.shape[1] * len(points), -1)
        return [values.reshape(shape), xp.double(masses.reshape(shape))]

    @cached_property
    def _floor(self) -> A | Any:
        return 0.0 if self.ends[0] is None else self.xp.ndtr(self.ends[0])

    @cached_property
    def _density(self) -> A:
        """The components' weights, divided by the share of each normal that truncation keeps."""
        if self.support.limits == (None, None):
            return self.weight
        return self.weight / self._kept

    @cached_property
    def _kept(self) -> A:
        """The share of each normal that lies between the bounds."""
        return (1.0 if self.ends[1] is None else self.xp.ndtr(self.ends[1])) - self._floor

    def _bell(self, u: A | None) -> A | float:
        if u is None:
            return 0.0
        return self.xp.exp(-0.5 * self.xp.minimum(u * u, 150.0)) * (1 / math.sqrt(2 * math.pi))


def _log_ndtr(xp: Ops[A], u: A) -> A:
    """The log of the standard normal CDF, precise far into the lower tail. ONNX has no such operator."""
    t = 1.0 / (1.0 + xp.abs(u) * math.sqrt(0.125))
    series: A | float = _ERFC[0]
    for coefficient in _ERFC[1:]:
        series = series * t + coefficient
    lower = xp.double(u < 0.0)
    exponent = series - 0.5 * u * u
    # Below zero the answer is log(t / 2) + exponent, and above it log(1 - t / 2 * exp(exponent)).
    beyond = 1.0 - 0.5 * t * xp.exp(exponent)
    return xp.double(xp.log(xp.single(beyond + lower * (0.5 * t - beyond)))) + lower * exponent
