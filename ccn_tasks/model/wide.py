"""The wide network: embedded covariates, a residual trunk, and a whole mixture for each arm."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ccn_tasks.arrays import A, Ops
from ccn_tasks.model.layers import Dense, Embedding, Layer, Piecewise, Weight
from ccn_tasks.model.mixtures import Family
from ccn_tasks.outcome.law import Law

SOFT_LIMIT = 4.0  # standard deviations: a plain feature levels off beyond this


class Inputs(NamedTuple):
    """Each is (members or 1, columns, rows)."""

    plain: Any
    curved: Any
    codes: Any


@dataclass(frozen=True)
class Wide(Layer):
    plain: np.ndarray  # the features that go in as they are
    curved: np.ndarray  # and those that go in through `numbers` too
    numbers: Piecewise | None
    categories: Embedding | None
    gain: Weight  # (members, 1, inputs): lets a whole input fade
    trunk: tuple[Dense, ...]
    shared: Dense  # gives the centre, the spread and the parts of a `Family`
    own: Dense  # and what each arm adds to them

    def inputs(self, xp: Ops[A], x: A, codes: A | None) -> Inputs:
        """From (features, rows) and (categories, rows)."""
        plain = xp.take(x, self.plain)
        plain = xp.tanh(plain * (1 / SOFT_LIMIT)) * SOFT_LIMIT
        curved = self.numbers and xp.take(x, self.curved)[None]
        return Inputs(plain[None], curved, self.categories and codes[None])  # type: ignore[index]

    def __call__(self, xp: Ops[A], inputs: Inputs) -> A:
        """(members, arms, outputs, rows)."""
        parts = [inputs.plain]
        parts += [self.numbers(xp, inputs.curved)] if self.numbers else []
        parts += [self.categories(xp, inputs.codes)] if self.categories else []
        first, *deeper = self.trunk
        hidden = xp.silu(xp.affine(first.weight * self.gain, xp.concatenate(parts, 1), first.bias))
        for layer in deeper:
            hidden = hidden + xp.silu(layer(xp, hidden))
        members, outputs, _ = self.shared.weight.shape
        arms = self.own.weight.shape[1] // outputs

        def by_arm(shared: A, own: A) -> A:
            return (shared[:, None] + own.reshape((members, arms, outputs, -1))).reshape((members, arms * outputs, -1))

        found = xp.affine(by_arm(self.shared.weight, self.own.weight), hidden, by_arm(self.shared.bias, self.own.bias))
        return found.reshape((members, arms, outputs, -1))


def wide_law(xp: Ops[A], family: Family, outputs: A) -> Law:
    """From one arm's outputs, as (members, outputs, rows)."""
    return family.law(xp, *xp.split(outputs, [1, 1, outputs.shape[1] - 2], 1), pinned=True)


def as_baseline(xp: Ops[A], family: Family, outputs: A, e: A) -> tuple[list[A], A]:
    """For one member's (arms, outputs, rows): each arm's base, and the features that the baseline adds.

    What moves the mean is averaged over the arms by their propensities, and is the same in every base. The arms' own
    differences come only as features, so the sparse network decides how much of them is an effect.
    """
    arms = outputs.shape[0]
    moving = [0, *range(2, 2 + family.atoms)]
    own = [outputs[arm] for arm in range(arms)]
    means = [xp.take(each, moving) for each in own]
    average = sum((mean * e[arm] for arm, mean in enumerate(means[1:], 1)), means[0] * e[0])
    spliced = [[average[:1], each[1:2], average[1:], each[2 + family.atoms :]] for each in own]
    bases = [xp.concatenate([part for part in parts if part.shape[0]]) for parts in spliced]
    count = told(family)
    return bases, xp.concatenate([average[:count], *(mean[:count] - means[0][:count] for mean in means[1:])])


def told(family: Family) -> int:
    """How many of the outputs come as features: the centre, and the first atom's logit unless the outcome is binary."""
    return 2 if family.atoms and (family.support.body or family.atoms > 2) else 1
