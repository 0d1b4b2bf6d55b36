"""What values an outcome can take."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ccn_tasks.arrays import NUMPY, A, Operand, Ops

MAX_ATOMS = 12
ON_LATTICE = 1e-13  # the relative rounding error that a multiple of a step may carry
FAR_BELOW = -1e4  # where zero lies on a log scale


def just_past(horizon: float) -> float:
    """Return a value barely above the horizon, which stands for every later time and changes no mean noticeably."""
    return horizon * (1 + 1e-9)


@dataclass(frozen=True)
class Support:
    """The values that an outcome can take: the point masses `atoms`, and a continuous part (the body) on [low, high].

    The body is `centre + scale * Z`, or the exponential of that when `log` is set. With a `step`, it is then
    rounded up or down at random to a multiple of the step, in the proportions that keep its mean.

    With a `horizon`, it is a time to an event, and the last atom stands for every time past that.
    """

    centre: float
    scale: float
    log: bool = False
    low: float | None = None
    high: float | None = None
    step: float | None = None
    atoms: tuple[float, ...] = ()
    body: bool = True
    horizon: float | None = None

    @classmethod
    def from_json(cls, stored: dict) -> "Support":
        return replace(cls(**stored), atoms=tuple(stored["atoms"]))

    def to_json(self) -> dict:
        """Return the fields as a dict. `horizon` is left out if it is None, since bundle format 2 has no such key."""
        return {name: value for name, value in asdict(self).items() if name != "horizon" or value is not None}

    def latent(self, xp: Ops, y: Operand) -> Any:
        """Transform an outcome y to the latent scale: Z = (y - centre) / scale, with log(y) for y if `log` is set."""
        return ((xp.log(xp.maximum(y, 1e-300)) if self.log else y) - self.centre) / self.scale

    def outcome(self, xp: Ops[A], z: A) -> A:
        y = self.centre + self.scale * xp.double(z)
        return xp.exp(y) if self.log else y

    def on_lattice(self, multiple: Operand) -> Any:
        """Return `multiple * step`, exactly as a user would type that number: 3 / 10 is 0.3, and 3 * 0.1 is not."""
        assert self.step
        per_unit = round(1 / self.step)
        return multiple / per_unit if abs(per_unit * self.step - 1) < 1e-12 else multiple * self.step

    @cached_property
    def latent_atoms(self) -> list[float]:
        return [FAR_BELOW if self.log and atom <= 0 else float(self.latent(NUMPY, atom)) for atom in self.atoms]

    @property
    def origin(self) -> float:
        """The value that moments are taken about, so that an outcome far from zero loses no precision."""
        return 0.0 if self.log else self.centre

    @property
    def hair(self) -> float:
        """A distance between outcomes that is too small to hold any mass of the continuous part."""
        return 1e-9 * (float(np.exp(self.centre - 5 * self.scale)) if self.log else self.scale)

    @cached_property
    def in_steps(self) -> "Support":
        """A `Support` that maps the same latent Z to the outcome divided by `step`."""
        assert self.step
        if self.log:
            return Support(self.centre - float(np.log(self.step)), self.scale, log=True)
        return Support(self.centre / self.step, self.scale / self.step)

    @cached_property
    def limits(self) -> tuple[float | None, float | None]:
        """The bounds `low` and `high` on the latent scale. Either is None if there is no such bound."""
        low = None if self.low is None or (self.log and self.low <= 0) else float(self.latent(NUMPY, self.low))
        return low, None if self.high is None else float(self.latent(NUMPY, self.high))

    @property
    def is_unbounded(self) -> bool:
        """Whether the latent Z has no bound, and the outcome no point mass. A shift in Z then moves all of the law."""
        return self.body and self.limits == (None, None) and not self.atoms

    @property
    def end(self) -> float:
        """The value up to which the distribution is known: the horizon of a censored time, and else infinity."""
        return self.horizon or np.inf

    def unless_beyond(self, quantiles: np.ndarray) -> np.ndarray:
        """Return the quantiles, with NaN in place of any that lie past the horizon of the follow-up."""
        return np.where(quantiles > self.end, np.nan, quantiles)

    def describe(self) -> str:
        if self.horizon is not None:
            return f"a censored time to an event, followed to {self.horizon:.15g}, at which every mean is cut off"
        if not self.body:
            if len(self.atoms) > MAX_ATOMS:
                return f"continuous, on a grid of {len(self.atoms):,} points"
            kind = "binary" if len(self.atoms) == 2 else "discrete"
            return f"{kind}, one of {', '.join(f'{atom:g}' for atom in self.atoms)}"
        if self.step is None:
            parts = ["continuous"]
        elif self.step == 1:
            parts = ["a count (whole numbers)" if self.low is not None and self.low >= 0 else "whole numbers"]
        else:
            parts = [f"multiples of {self.step:g}"]
        if self.log:
            parts.append("positive and skewed (modelled on a log scale)")
        elif self.low is not None and self.high is not None:
            parts.append(f"bounded between {self.low:g} and {self.high:g}")
        elif self.low is not None:
            parts.append("positive only" if self.low == 0 and not self.atoms else f"at least {self.low:g}")
        elif self.high is not None:
            parts.append(f"at most {self.high:g}")
        if self.atoms:
            names = ", ".join("zero" if atom == 0 else f"{atom:g}" for atom in self.atoms)
            parts.append(f"with a point mass at {names}")
        return ", ".join(parts)
