"""The published architecture (Zhou, Carson and Carlson, 2022): a free-form g that is read off a grid."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ccn_tasks.arrays import NUMPY, A, Array, InferenceOps, Ops
from ccn_tasks.model.nn.layers import Dense, Layer
from ccn_tasks.outcome.law import Law
from ccn_tasks.outcome.support import Support

GRID = 3000


@dataclass(frozen=True)
class Perceptron(Layer):
    """Dense layers with ELU between them."""

    layers: tuple[Dense, ...]

    @classmethod
    def random(cls, sizes: list[int], rng: np.random.Generator, sd: float | None = None) -> "Perceptron":
        """Return a network of these layer sizes, initialised as torch does, or with normal weights of this `sd`."""
        layers = []
        for inputs, outputs in pairwise(sizes):
            weight, bias = (rng.uniform(-1, 1, (outputs, size)) / math.sqrt(inputs) for size in (inputs, 1))
            layers.append(Dense(rng.normal(0, sd, weight.shape) if sd else weight, bias))
        return cls(tuple(layers))

    def __call__(self, xp: Ops[A], x: A, last: Any = None) -> A:
        """Apply the network to x. `last` is an optional final input feature, which may have extra leading axes."""
        first, *rest = self.layers
        if last is None:
            x = first(xp, x)
        else:
            x = xp.affine(first.weight[:, :-1], x, first.bias) + last * first.weight[:, -1:]
        for layer in rest:
            x = layer(xp, xp.elu(x))
        return x


@dataclass(frozen=True)
class Paper(Layer):
    """The networks of the published CCN and FCCN: the CDF g, the sampler f, the representations and the critic.

    CCN has no `phi_w`, `phi_a` or `e`. The T-learner has a g and an f for each arm, and the S-learner has one of each,
    which read the arm.
    """

    support: Support
    arms: int
    phi_w: Perceptron | None
    phi_a: Perceptron | None
    e: Perceptron | None
    critic: Perceptron
    g: tuple[Perceptron, ...]
    f: tuple[Perceptron, ...]
    origin: np.ndarray  # (features, 1), as is `unit`. They give a feature of two values back its 0 and 1
    unit: np.ndarray

    @property
    def grid(self) -> np.ndarray:
        return self.support.latent(NUMPY, np.array(self.support.atoms))

    def represent(self, xp: Ops[A], x: A) -> tuple[A, A | None]:
        """Return the representation S that g reads, and the propensity's logits. CCN gives the features and None."""
        x = (x - xp.constant(self.origin, x)) / xp.constant(self.unit, x)
        if not (self.phi_w and self.phi_a and self.e):
            return x, None
        phi_a = self.phi_a(xp, x)
        logits = xp.concatenate([0.0 * x[:1], self.e(xp, phi_a)])
        return xp.concatenate([self.phi_w(xp, x), phi_a, xp.softmax(logits[None])[0][1:]]), logits

    def ask(self, xp: Ops[A], networks: tuple[Perceptron, ...], arm: int, s: A, value: A) -> A:
        """Return this arm's output from `networks` (g or f), given the representation s and `value` (z or q)."""
        if len(networks) > 1:
            return networks[arm](xp, s, value)
        return networks[0](xp, xp.concatenate([s, 0.0 * s[:1] + xp.constant(np.eye(self.arms)[:, [arm]], s)]), value)

    def laws(self, xp: InferenceOps, x: Array) -> list[Law]:
        """Return each arm's law as masses on the grid. g's values are sorted into a CDF, as g need not be monotone."""
        s = self.represent(xp, x)[0]
        zero = 0.0 * x[:1]
        laws = []
        for arm in range(self.arms):
            g = xp.sigmoid(self.ask(xp, self.g, arm, s, self.grid[:, None, None])).reshape((GRID, -1))
            cdf = xp.sort(g)[: GRID - 1]
            mass = xp.concatenate([cdf, zero + 1.0]) - xp.concatenate([zero, cdf])
            laws.append(Law(xp, self.support, None, None, None, mass[None]))
        return laws
