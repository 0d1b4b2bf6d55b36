"""The distribution object that `predict` returns."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from ccn_tasks.arrays import NUMPY
from ccn_tasks.errors import InputError
from ccn_tasks.outcome.law import Law
from ccn_tasks.outcome.support import ON_LATTICE

FEW_COMPONENTS = 8  # with fewer, each gets more nodes, since there are no other components' nodes to fill the gaps


class Distribution:
    """The distribution of the outcome under one arm, for each of a number of rows. `predict` gives one for each arm.

    Arguments broadcast against the rows, which are on the last axis: `cdf(3.0)` and `cdf(y)` give one value per row,
    and `cdf(grid[:, None])` gives (points, rows). Indexing selects rows.

    >>> spend = model.predict(people)["E-Mail"]
    >>> len(spend)
    4
    >>> spend.cdf(spend.quantile(0.9)).round(3)
    array([0.9, 0.9, 0.9, 0.9])
    >>> spend.cdf(np.linspace(5, 20, 7)[:, None]).shape
    (7, 4)
    >>> spend[:2].sample(1000, seed=0).shape
    (1000, 2)
    """

    def __init__(self, members: Law[np.ndarray], share: np.ndarray) -> None:
        self.members = members
        self.share = share
        self.support = members.support
        self.law = members.pooled(share)

    def member(self, at: int) -> "Distribution":
        """The distribution as one member of the ensemble predicts it."""
        return type(self)(self.members.member(at), np.ones(1))

    def margin(self, outcome: int) -> "Distribution":
        """For a model of several outcomes, the distribution of the one at this position."""
        return Distribution(self.members.margin(outcome), self.share) if outcome else self

    @property
    def margins(self) -> list["Distribution"]:
        """A list of each outcome's marginal distribution, starting with this one, which is the first outcome's."""
        return [self.margin(at) for at in range(1 + len(self.members.further))]

    def __len__(self) -> int:
        return (self.members.weight if self.support.body else self.members.mass).shape[-1]

    def __getitem__(self, rows: int | slice | np.ndarray) -> "Distribution":
        chosen = [rows] if isinstance(rows, int | np.integer) else rows
        return type(self)(self.members.with_parts(lambda part: part[..., chosen]), self.share)

    def __repr__(self) -> str:
        return f"<Distribution of {len(self):,} rows: {self.support.describe()}>"

    def mean(self) -> np.ndarray:
        """Each row's expected outcome."""
        return self.law.mean()[0]

    def var(self) -> np.ndarray:
        """The variance of each row's outcome, by quadrature."""

        def spread(part: "Distribution") -> np.ndarray:
            values, masses = part.nodes()
            return (masses * (values - part.mean()) ** 2).sum(0)

        return np.concatenate([spread(self[rows]) for rows in self.blocks(200)])

    def std(self) -> np.ndarray:
        """The standard deviation of each row's outcome."""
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
        return self._broadcast(q, lambda part, levels: np.vstack([part.law.quantile(q[None]) for q in levels]))

    def sample(self, size: int = 1, *, seed: int | None = None) -> np.ndarray:
        """Return random draws of each row's outcome, with the shape (size, rows)."""
        from scipy.special import ndtr, ndtri

        rng = np.random.default_rng(seed)
        law = self.law
        support = self.support
        cumulative = np.concatenate([part[0] for part in (law.mass, law.weight) if part is not None]).cumsum(0)
        u = rng.random((size, len(self))) * cumulative[-1]
        pick = np.zeros(u.shape, int)
        for edge in cumulative[:-1]:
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
        """Return a fine discrete approximation of the distribution: values and their masses, each (nodes, rows)."""
        law = self.law
        support = self.support
        values = []
        masses = []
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
        """Yield slices of rows, sized so that `work` numbers for each mixture component take bounded memory."""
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
            points = np.broadcast_to(array, shape).reshape(-1, len(self))
            flat = result.reshape(-1, len(self))
            for rows in self.blocks(len(points)):
                part = self[rows]
                for start in range(0, len(points), 256):
                    flat[start : start + 256, rows] = apply(part, points[start : start + 256, rows])
        return result


class TimeToEvent(Distribution):
    """The distribution of a time T to an event, which is known only up to the horizon of the follow-up.

    Its mean, variance and draws are those of min(T, horizon), so `mean` is the restricted mean survival time.
    """

    def cdf(self, y: ArrayLike) -> np.ndarray:
        """Pr(T <= y). A time past the horizon is an error."""
        return super().cdf(self._within(y))

    def cdf_below(self, y: ArrayLike) -> np.ndarray:
        """Pr(T < y). A time past the horizon is an error."""
        return Distribution(self.members, self.share).cdf_below(self._within(y))

    def survival(self, y: ArrayLike) -> np.ndarray:
        """Pr(T > y)."""
        return 1 - self.cdf(y)

    def quantile(self, q: ArrayLike) -> np.ndarray:
        """Return the least time t with Pr(T <= t) >= q for each row, or NaN if that is past the horizon."""
        return self.support.unless_beyond(super().quantile(q))

    def _within(self, y: ArrayLike) -> np.ndarray:
        times = np.asarray(y, dtype=np.float64)
        assert self.support.horizon is not None
        if (late := times[times > self.support.horizon]).size:
            raise InputError(
                f"A time must lie within the follow-up, which reaches {self.support.horizon:.15g}, but one is "
                f"{late.max():.15g}."
            )
        return times
