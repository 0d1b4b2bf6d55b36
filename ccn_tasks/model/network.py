"""The sparse network: phi_W, g and the critic, for a whole ensemble at once.

g reads the representation S = [phi_W(x), x, e(phi_A(x))], in which e comes as more features of x. It has one head that
the arms share and one for each arm, and each head gives four channels. A table turns those into a mixture.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ccn_tasks.arrays import A, Ops
from ccn_tasks.model.layers import Dense, Layer, Weight
from ccn_tasks.model.mixtures import COMPONENTS, Family
from ccn_tasks.outcome.law import Law
from ccn_tasks.regression.terms import Terms

LOCATION, SPREAD, SHAPE, MASS = range(CHANNELS := 4)


class Given(NamedTuple):
    """What g is told of the arm."""

    design: Any  # (1 + arms, rows), as `Rows.design`
    base: Any = None  # (centre, spread and parts; rows): a baseline's outputs, to which the channels are added
    arm: int | None = None  # where the design is this arm's indicator in every row

    @classmethod
    def everyone(cls, arm: int, arms: int) -> "Given":
        return cls(np.append(1.0, np.arange(arms) == arm)[:, None], arm=arm)

    def levels(self, xp: Ops[A], by_design: A) -> A:
        """From (members, outputs, 1 + arms)."""
        if self.arm is None:
            return xp.affine(by_design, self.design)
        return by_design[..., :1] + by_design[..., 1 + self.arm, None]


@dataclass(frozen=True)
class PhiW(Layer):
    """One hidden layer. Its units are `bounded` (tanh), then `bent` (ELU), then indices.

    An index comes out twice, through an exponential and as it is, for effects that multiply or add.
    """

    units: Dense
    bounded: int
    bent: int
    ceiling: np.ndarray  # (members, indices, 1): where each exponential stops growing

    def __call__(self, xp: Ops[A], inputs: A) -> A:
        indices = self.ceiling.shape[1]
        bounded, bent, index = xp.split(self.units(xp, inputs), [self.bounded, self.bent, indices], 1)
        found = [xp.tanh(bounded)] if self.bounded else []
        found += [xp.elu(bent)] if self.bent else []
        found += [xp.exp(xp.minimum(index, self.ceiling)) - 1.0, index] if indices else []
        return xp.concatenate(found, 1)


@dataclass(frozen=True)
class Table(Layer):
    """Gives the parts of a `Family`. On a baseline it covers only the atoms."""

    level: Weight  # (members, parts, 1 + arms)
    slopes: Weight  # (members, parts, channels)

    def __call__(self, xp: Ops[A], channels: A, given: Given, atoms: int) -> A:
        level = self.level if self.level.shape[1] == atoms else self._centred(xp.for_values([self.level]), atoms)
        return xp.affine(self.slopes, channels) + _as(xp, given.levels(xp, level), channels)

    def _centred(self, xp: Ops[A], atoms: int) -> A:
        """Each arm's offsets average zero, so that a change of spread does not move its mean."""
        shared, own = self.level[..., :1], self.level[..., 1:]
        _, logits, offsets, _ = xp.split(shared + own, [atoms, *[COMPONENTS] * 3], 1)
        is_offset = np.repeat([0.0, 1.0, 0.0], [atoms + COMPONENTS, COMPONENTS, COMPONENTS])[:, None]
        centres = xp.sum(xp.softmax(logits) * offsets, 1)[:, None]
        return xp.concatenate([shared, own - xp.constant(is_offset, own) * centres], 2)


@dataclass(frozen=True)
class G(Layer):
    """With no table, the law is one normal, or has a baseline's shape, and only two channels are needed."""

    slopes: Weight  # (members, heads, channels, inputs)
    readout: Weight  # (members, heads, channels, outputs of phi_W)
    level: Weight  # (members, channels, 1 + arms)
    # The S-learner has few heads, and this says how much of each an arm gets: (members, 1 + arms, heads).
    loadings: Weight
    table: Table | None

    def heads(self, xp: Ops[A], inputs: A, phi_w: A | None) -> A:
        """(members, 1 + arms, channels, rows): what the arms share, and what each adds."""
        members, channels, heads = self.level.shape
        by_arm = self.by_arm()
        found = xp.affine(by_arm.slopes.reshape(members, heads * channels, -1), inputs)
        if phi_w is not None:
            found = found + xp.affine(by_arm.readout.reshape(members, heads * channels, -1), phi_w)
        return found.reshape((members, heads, channels, -1))

    def by_arm(self) -> "G":
        """The same g, with a head for each arm."""
        return self if self.loadings is None else self.mixed(self.loadings)

    def mixed(self, loadings: A) -> "G":
        def mix(weight: A) -> A:
            members, heads, channels, inputs = weight.shape
            flat = loadings @ weight.reshape((members, heads, channels * inputs))
            return flat.reshape((members, loadings.shape[-2], channels, inputs))

        return replace(self, slopes=mix(self.slopes), readout=mix(self.readout), loadings=None)

    def channels(self, xp: Ops[A], heads: A, given: Given) -> A:
        arm = given.arm
        found = xp.sum(heads * given.design[:, None], 1) if arm is None else heads[:, 0] + heads[:, 1 + arm]
        return found + _as(xp, given.levels(xp, self.level), found)

    def law(self, xp: Ops[A], family: Family, heads: A, given: Given) -> Law:
        channels = self.channels(xp, heads, given)
        centre, spread, _ = xp.split(channels, [1, 1, channels.shape[1] - 2], 1)
        parts = None if self.table is None else self.table(xp, channels, given, family.atoms)
        if given.base is None:
            return family.law(xp, centre, spread, parts)
        sizes = [1, 1, family.atoms, 3 * family.components]
        base_centre, base_spread, atoms, body = xp.split(given.base[None], sizes, 1)
        found = [] if parts is None else [parts + atoms]
        found += [body + 0.0 * centre] if family.components else []  # one copy for each member
        return family.law(xp, centre + base_centre, spread + base_spread, xp.concatenate(found, 1), pinned=True)


@dataclass(frozen=True)
class Network(Layer):
    """Its inputs are the features and the terms. While it trains, the terms are standardised."""

    terms: Terms
    scaling: np.ndarray | None  # (2, inputs, 1): a centre, and a factor
    phi_w: PhiW | None
    g: G
    critic: Dense | None

    def inputs(self, xp: Ops[A], x: A) -> A:
        found = self.terms(xp, x)
        if self.scaling is None:
            return found
        return (found - xp.constant(self.scaling[0], x)) * xp.constant(self.scaling[1], x)

    def heads(self, xp: Ops[A], inputs: A) -> A:
        return self.g.heads(xp, inputs, self.phi_w(xp, inputs) if self.phi_w else None)

    def laws(self, xp: Ops[A], family: Family, x: A, arms: list[Given]) -> list[Law]:
        heads = self.heads(xp, self.inputs(xp, x))
        return [self.g.law(xp, family, heads, given) for given in arms]


def _as(xp: Ops[A], value: A, like: A) -> A:
    return xp.constant(value, like) if isinstance(value, np.ndarray) else value
