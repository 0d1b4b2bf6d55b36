"""What a user can set about a model."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from ccn_tasks.errors import InputError, listing, quote, suggestion
from ccn_tasks.outcome.support import OUTCOME_TYPES

_CHOICES = {
    "method": ("FCCN", "CCN"),
    "architecture": ("monotone", "paper"),
    "learner": ("T", "S"),
    "z": ("uniform", "learned"),
    "outcome_type": OUTCOME_TYPES,
}


@dataclass(frozen=True)
class Settings:
    """None leaves a value to the architecture. docs/models.md explains each."""

    method: str = "FCCN"
    architecture: str = "monotone"
    learner: str = "T"
    alpha: float | None = None
    beta: float | None = None
    members: int = 4
    steps: int | None = None
    z: str = "uniform"
    outcome_type: str = "auto"
    device: str = "auto"
    seed: int = 0

    @classmethod
    def from_mapping(cls, given: Mapping[str, Any]) -> "Settings":
        names = [field.name for field in fields(cls)]
        for name in given:
            if name not in names:
                raise InputError(f"There is no setting {quote(name)}.{suggestion(name, names)}")
        return cls(**given)

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be one of {listing(choices)}, but it is {getattr(self, name)!r}.")
        for name, kind, low, high in (
            ("alpha", Real, 0, 1e6),
            ("beta", Real, 0, 1e6),
            ("members", Integral, 2, 32),
            ("steps", Integral, 1, 10**7),
            ("seed", Integral, 0, 2**32 - 1),
        ):
            value = getattr(self, name)
            if value is None and name in ("alpha", "beta", "steps"):
                continue
            if not isinstance(value, kind) or not low <= float(value) <= high:
                what = "a whole number" if kind is Integral else "a number"
                raise InputError(f"{name} must be {what} from {low} to {high:,.0f}, but it is {value!r}.")
            object.__setattr__(self, name, int(value) if isinstance(value, Integral) else float(value))
        if self.device.partition(":")[0] not in ("auto", "cpu", "cuda"):
            raise InputError(f'device must be "auto", "cpu" or "cuda", but it is {self.device!r}.')
        if self.z == "learned" and self.architecture != "paper":
            raise InputError('z="learned" needs architecture="paper". The monotone g draws z from itself.')
