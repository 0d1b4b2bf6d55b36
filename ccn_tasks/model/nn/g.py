"""The network g, which gives an outcome's whole distribution around a mean that it receives as an input."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Generic, NamedTuple, cast

import numpy as np

from ccn_tasks.arrays import NUMPY, A, Ops
from ccn_tasks.model.link import Link
from ccn_tasks.model.nn.layers import Dense, Layer, Weight
from ccn_tasks.model.nn.mixtures import Family
from ccn_tasks.outcome.law import Law
from ccn_tasks.outcome.predictor import make_law
from ccn_tasks.outcome.support import Support

CENTRE, SPREAD, FIRST_PART = range(3)  # positions among g's outputs
FIRST_PROPENSITY = 3  # among the `summaries`: after the mean, the effect and the noise, and before the shapes
FARTHEST_SHIFT = 8.0  # in one step towards the mean
FLATTEST = 0.05  # the least that the mean is taken to move for each unit of shift


class Given(NamedTuple, Generic[A]):
    """The predictions for each row that the CDF network g takes as inputs. Each is (members or 1, count, rows)."""

    mean: A  # under the arm, on the link's scale of means
    prognosis: A  # the mean over all arms
    noise: A  # its log, in the link's `noise_unit`
    e: A  # the logs of the propensities, which are linear in phi_A
    shape: A  # the predictions of the stacks for the distribution's shape, of which there may be none


@dataclass(frozen=True)
class G(Layer):
    """The CDF network g, which maps a row's predicted mean and noise, and features, to an outcome distribution.

    Its outputs are those that a `Family` takes: an intercept (`level`), plus slopes on what is `Given` and on the
    learned representation phi_W. The arms share an intercept and slopes on what is given, and each adds its own to
    both.
    """

    link: Link
    scaling: np.ndarray  # (2, summaries, 1): a centre and a factor for each of `summaries`
    phi_w: Dense  # a tanh layer
    level: Weight  # (outputs, 1 + arms): what the arms share, then what each adds
    slopes: Weight  # (outputs, summaries + bends)
    readout: Weight  # (outputs, units of phi_W)
    critic: Dense | None  # of the Wass-loss, while it trains
    own_slopes: Weight  # (sets, outputs, summaries + bends). A binary outcome has none
    slope_sets: np.ndarray  # (sets, arms): as `Rows.slope_sets`

    def represent(self, xp: Ops[A], x: A) -> A:
        """Return phi_W, g's learned representation of the features x, as (units, rows)."""
        return xp.tanh(self.phi_w(xp, x))

    def law(
        self,
        xp: Ops[A],
        family: Family,
        given: Given[A],
        phi_w: A,
        design: A | np.ndarray,
        moved: Given[A] | None = None,
    ) -> Law:
        """Return each row's outcome law under the arm or dose in `design`, which is (1 + arms, rows or 1).

        With `moved`, the law takes its shape from `given`, and its mean and noise from `moved`.
        """
        moved = moved or given
        if family.binary:  # the mean determines the whole distribution
            return make_law(xp, family.support, xp.concatenate([1.0 - moved.mean, moved.mean], 1), None, None)
        read = (summaries(xp, self.link, given) - xp.constant(self.scaling[0], phi_w)) * xp.constant(
            self.scaling[1], phi_w
        )
        read = xp.clip(read, -4.0, 4.0)
        read = xp.concatenate([read, xp.tanh(read[:, :1] * 1.5), xp.sqrt(read[:, :1] * read[:, :1] + 0.5) - 1.1], 1)
        levels = xp.affine(self.level, cast(A, design))
        outputs = self._sloped(xp, read, design) + xp.affine(self.readout, phi_w, levels)
        centre, spread, parts = xp.split(outputs, [1, 1, outputs.shape[1] - FIRST_PART], 1)
        base_centre, base_spread = starting_point(xp, self.link, family, moved)
        if self.link.kind == "latent":
            return family.law(xp, base_centre + centre, base_spread + spread, parts, cured=True)
        shifted = family.shifting(xp, base_centre + centre, base_spread + spread, parts)
        return matched(shifted, moved.mean, self.link, family.support)

    def _sloped(self, xp: Ops[A], read: A, design: A | np.ndarray) -> A:
        shares = xp.affine(self.slope_sets, cast(A, design[1:]))
        if isinstance(shares, np.ndarray) and shares.shape[1] == 1:  # all rows have one arm, so one product will do
            return xp.affine(self.slopes + np.tensordot(shares[:, 0], self.own_slopes, 1), read)
        by_set = (xp.affine(self.slopes + self.own_slopes[at], read) * shares[at] for at in range(len(self.slope_sets)))
        return reduce(add, by_set)


def summaries(xp: Ops[A], link: Link, given: Given[A]) -> A:
    """Stack g's unscaled inputs as (members, count, rows): the mean, the effect, the noise, propensities and shapes."""
    mean = link(xp, given.mean)
    effect = mean - link(xp, given.prognosis)
    zeros = 0.0 * effect
    others = [each + zeros for each in (given.noise, given.e, given.shape) if each.shape[1]]
    return xp.concatenate([mean, effect, *others], 1)


def starting_point(xp: Ops[A], link: Link, family: Family, given: Given[A]) -> tuple[A, A]:
    """Return the centre and log spread, on the family's scale, that the given mean and noise imply before g adjusts."""
    if link.kind == "latent":  # means of imputed times only rank the rows, so g learns the centre and the spread
        return 0.0 * given.mean, 0.0 * given.mean
    if link.kind == "logit":
        return given.mean, given.noise + 0.5 * xp.log(link.slope(given.prognosis)) + 0.0 * given.mean
    if link.kind == "log":
        support = family.support
        centre = (xp.log(given.mean) + float(np.log(link.unit) - support.centre)) * (1 / support.scale)
        return centre, given.noise - float(np.log(support.scale))
    return given.mean, given.noise


def standardised(link: Link, family: Family, given: Given[np.ndarray], y: np.ndarray) -> np.ndarray:
    """Return each outcome's standardised residual: its distance from the `starting_point`'s centre, over the spread."""
    centre, spread = (each[0, 0] for each in starting_point(NUMPY, link, family, given))
    placed = family.support.latent(NUMPY, y) if family.support.body else link.target(y)
    return ((placed - centre) / np.exp(spread)).clip(-1e3, 1e3)


def matched(shifted: Callable[[A | None], Law], mean: A, link: Link, support: Support) -> Law:
    """Return `shifted(shift)` for the shift that gives the law this mean.

    The shift is found by the secant method on the link scale, on which the mean is nearly linear in the shift. It is
    exactly linear for an outcome with no bound or point mass.
    """
    law = shifted(None)
    xp = law.xp
    wanted = link(xp, mean)

    def gap(of: Law) -> A:
        return wanted - link(xp, xp.single((of.mean()[:, None] - link.origin) * (1 / link.unit)))

    slope = support.scale if support.log else 1.0
    before = gap(law)
    if support.is_unbounded:
        return shifted(before / slope).with_means(link.origin + link.unit * xp.double(mean[:, 0]))
    shift = step = xp.clip(before / slope, -FARTHEST_SHIFT, FARTHEST_SHIFT)
    for _ in range(3 if support.atoms else 1):
        after = gap(shifted(shift))
        slope = xp.maximum(((before - after) * step + 1e-4 * slope) / (step * step + 1e-4), FLATTEST)
        step = xp.clip(after / slope, -FARTHEST_SHIFT, FARTHEST_SHIFT)
        shift = shift + step
        before = after
    return shifted(shift)
