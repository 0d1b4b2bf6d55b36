"""The distribution object that `predict` returns."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ccn_tasks.arrays import NUMPY
from ccn_tasks.errors import InputError
from ccn_tasks.outcome.law import Law
from ccn_tasks.outcome.support import ON_LATTICE

PARTS = ("weight", "location", "scale", "mass")
FEW_COMPONENTS = 8  # with fewer, each gets more nodes, since there are no other components' nodes to fill the gaps


class Distribution:
    """The distribution of the outcome under one arm, for each of a number of rows.

    Arguments broadcast against the rows, which are on the last axis: `cdf(3.0)` and `cdf(y)` give one value per
    row, and `cdf(grid[:, None])` gives (points, rows).
    """

    def __init__(self, members: Law, share: np.ndarray) -> None:
        self.members, self.share = members, share
        self.support = members.support
        self.law = members.pooled(share)

    def __len__(self) -> int:
        return (self.members.weight if self.support.body else self.members.mass).shape[-1]

    def __getitem__(self, rows: int | slice | np.ndarray) -> "Distribution":
        return Distribution(_select(self.members, [rows] if isinstance(rows, int | np.integer) else rows), self.share)

    def __repr__(self) -> str:
        return f"<Distribution of {len(self):,} rows: {self.support.describe()}>"

    def mean(self) -> np.ndarray:
        return self.law.mean()[0]

    def var(self) -> np.ndarray:
        def spread(part: "Distribution") -> np.ndarray:
            values, masses = part.nodes()
            return (masses * (values - part.mean()) ** 2).sum(0)

        return np.concatenate([spread(self[rows]) for rows in self.blocks(200)])

    def std(self) -> np.ndarray:
        return np.sqrt(self.var())

    def cdf(self, y: ArrayLike) -> np.ndarray:
        """Pr(Y <= y)."""
        return self._broadcast(y, lambda part, points: part.law.cdf(points))

    def cdf_below(self, y: ArrayLike) -> np.ndarray:
        """Pr(Y < y), which differs from `cdf` at a point mass."""
        step = self.support.step
        y = np.asarray(y, dtype=np.float64)
        return self.cdf(
            (np.ceil(y / step * (1 - np.sign(y) * ON_LATTICE)) - 0.5) * step if step else np.nextafter(y, -np.inf)
        )

    def quantile(self, q: ArrayLike) -> np.ndarray:
        """The least y at which `cdf(y) >= q`."""
        if not np.all((np.asarray(q) > 0) & (np.asarray(q) < 1)):
            raise InputError(f"A quantile's level must lie strictly between 0 and 1, but it is {q!s}.")
        return self._broadcast(q, lambda part, levels: np.stack([part._invert(level) for level in levels]))

    def sample(self, size: int = 1, *, seed: int | None = None) -> np.ndarray:
        """Draws of shape (size, rows)."""
        from scipy.special import ndtr, ndtri

        rng, law, support = np.random.default_rng(seed), self.law, self.support
        chances = np.concatenate([part[0] for part in (law.mass, law.weight) if part is not None]).cumsum(0)
        u = rng.random((size, len(self))) * chances[-1]
        pick = np.zeros(u.shape, int)
        for edge in chances[:-1]:
            pick += u >= edge
        atoms = len(support.atoms)
        draws = np.append(support.atoms, np.nan)[np.minimum(pick, atoms)]
        if not support.body:
            return draws

        def chosen(values: np.ndarray) -> np.ndarray:
            return np.take_along_axis(values[0], np.maximum(pick - atoms, 0), 0)

        low, high = (open_ if end is None else ndtr(chosen(end)) for end, open_ in zip(law.ends, (0, 1), strict=True))
        z = ndtri(np.clip(low + (high - low) * rng.random(u.shape), 1e-15, 1 - 1e-15))
        body = support.outcome(NUMPY, chosen(law.location) + chosen(law.scale) * z)
        if support.step:
            body = support.on_lattice(np.floor(body / support.step + rng.random(u.shape)))
        return np.where(pick < atoms, draws, body)

    def nodes(self, count: int = 48) -> tuple[np.ndarray, np.ndarray]:
        """A fine discrete copy of the distribution: values and their masses, each (nodes, rows)."""
        law, support = self.law, self.support
        values, masses = [], []
        if law.mass is not None:
            values.append(np.broadcast_to(law.atoms[0], law.mass[0].shape))
            masses.append(law.mass[0])
        if support.body:
            count *= max(1, FEW_COMPONENTS // law.weight.shape[1])
            rule = (np.arange(count) + 0.5) / count, np.ones(count) / count
            body, mass = (v[0] for v in law.nodes(*rule, None, None, reach=5.0))
            mass = mass * law.probability_below(None) / np.maximum(mass.sum(0), 1e-300)
            if support.step:
                floor, up = np.divmod(body / support.step, 1)
                values += [support.on_lattice(floor), support.on_lattice(floor + 1)]
                masses += [mass * (1 - up), mass * up]
            else:
                values.append(body)
                masses.append(mass)
        return np.concatenate(values), np.concatenate(masses)

    def blocks(self, work: int = 1) -> Iterator[slice]:
        """Slices of rows, small enough to hold `work` numbers for each of their components."""
        components = max(self.law.weight.shape[1], FEW_COMPONENTS) if self.support.body else 0
        size = max(1, 1_000_000 // (work * components + len(self.support.atoms)))
        return (slice(start, start + size) for start in range(0, max(len(self), 1), size))

    def _broadcast(self, given: ArrayLike, apply: Callable[["Distribution", np.ndarray], np.ndarray]) -> np.ndarray:
        array = np.asarray(given, dtype=np.float64)
        if array.ndim and 1 not in (array.shape[-1], len(self)) and array.shape[-1] != len(self):
            raise InputError(
                f"Give one value, or one for each of the {len(self):,} rows, but there are {array.shape[-1]:,}. "
                "For a grid of values, pass grid[:, None]."
            )
        shape = np.broadcast_shapes(array.shape, (len(self),))
        result = np.empty(shape)
        if result.size:
            points, flat = np.broadcast_to(array, shape).reshape(-1, len(self)), result.reshape(-1, len(self))
            for rows in self.blocks(len(points)):
                part = self[rows]
                for start in range(0, len(points), 256):
                    flat[start : start + 256, rows] = apply(part, points[start : start + 256, rows])
        return result

    def _invert(self, q: np.ndarray) -> np.ndarray:
        law, support = self.law, self.support
        atoms = np.array(support.atoms)
        if not support.body:
            return atoms[np.minimum((law.mass[0].cumsum(0) < q - 1e-12).sum(0), len(atoms) - 1)]
        rest, hit = q, np.full(len(q), np.nan)
        for index, atom in enumerate(atoms):
            upto, mass = law.cdf(np.full((1, len(q)), atom))[0], law.mass[0, index]
            hit = np.where((upto - mass < q) & (q <= upto), atom, hit)
            rest = rest - mass * (upto < q)
        y = self._invert_body(rest)
        if support.step:
            floor = np.floor(y / support.step)
            y = support.on_lattice(floor + (law.cdf(support.on_lattice(floor)[None])[0] < q))
        return np.where(np.isnan(hit), np.clip(y, support.low, support.high), hit)

    def _invert_body(self, mass: np.ndarray) -> np.ndarray:
        from scipy.optimize.elementwise import find_root

        law, support = self.law, self.support
        mass = np.clip(mass / np.maximum(law.probability_below(None)[0], 1e-300), 1e-13, 1 - 1e-13)

        def excess(z: np.ndarray, rows: np.ndarray) -> np.ndarray:
            part = _select(law, rows)
            below = part.probability_below(support.outcome(NUMPY, z)[None])
            return (below / np.maximum(part.probability_below(None), 1e-300))[0] - mass[rows]

        bracket = (law.location - 9 * law.scale)[0].min(0), (law.location + 9 * law.scale)[0].max(0)
        found = find_root(excess, bracket, args=(np.arange(len(mass)),), tolerances={"xatol": 1e-9, "fatol": 1e-13})
        return support.outcome(NUMPY, np.where(np.isnan(found.x), bracket[0], found.x))


def _select(law: Law, rows: slice | np.ndarray | list) -> Law:
    return replace(law, **{name: part[..., rows] for name in PARTS if (part := getattr(law, name)) is not None})
