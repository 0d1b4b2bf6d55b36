"""The default architecture: sparse networks, perhaps on a wide baseline, under one calibration."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ccn_tasks.arrays import A, InferenceOps, Ops
from ccn_tasks.model.calibration import Calibration
from ccn_tasks.model.layers import Ranks
from ccn_tasks.model.mixtures import Family
from ccn_tasks.model.network import Given, Network
from ccn_tasks.model.representation import Represented
from ccn_tasks.model.tensors import joined
from ccn_tasks.model.wide import Wide, as_baseline
from ccn_tasks.outcome.law import Law


class Architecture(Protocol):
    def laws(self, xp: InferenceOps, rows: Represented) -> list[Law]:
        """Each arm's law, for every member. This one code serves torch, NumPy and ONNX."""


@dataclass(frozen=True)
class Baseline:
    wide: Wide
    ranks: Ranks | None  # more features for the effect, which a straight line in a skewed number would overshoot
    scaling: np.ndarray  # (2, features, 1): a centre and a factor for the features that it adds
    shares: np.ndarray | None  # what CCN takes for everyone's propensities

    def __call__(self, xp: Ops[A], family: Family, rows: Represented) -> tuple[A, list[Given]]:
        """The sparse networks' features, and what they are given under each arm."""
        e = rows.e if self.shares is None else 0.0 * rows.e + xp.constant(self.shares[:, None], rows.e)
        bases, features = as_baseline(xp, family, self.wide(xp, self.wide.inputs(xp, rows.x, rows.codes))[0], e)
        if self.ranks:
            features = xp.concatenate([self.ranks(xp, rows.x), features])
        x = xp.concatenate([rows.x, (features - xp.constant(self.scaling[0], e)) * xp.constant(self.scaling[1], e)])
        taken = xp.concatenate([0.0 * e[:1], e])
        designs = (xp.constant(Given.everyone(arm, len(bases)).design, e) - taken for arm in range(len(bases)))
        return x, [Given(design, base) for design, base in zip(designs, bases, strict=True)]


@dataclass(frozen=True)
class Monotone:
    family: Family
    baseline: Baseline | None
    networks: tuple[Network, ...]
    calibration: Calibration

    def laws(self, xp: Ops[A], rows: Represented) -> list[Law]:
        return self.laws_from(xp, *self.inputs(xp, rows))

    def inputs(self, xp: Ops[A], rows: Represented) -> tuple[A, list[Given]]:
        if self.baseline:
            return self.baseline(xp, self.family, rows)
        return rows.x, [Given.everyone(arm, rows.e.shape[0]) for arm in range(rows.e.shape[0])]

    def laws_from(self, xp: Ops[A], x: A, arms: list[Given]) -> list[Law]:
        by_network = [network.laws(xp, self.family, x, arms) for network in self.networks]
        return self.calibration([joined(laws, 0) for laws in zip(*by_network, strict=True)])
