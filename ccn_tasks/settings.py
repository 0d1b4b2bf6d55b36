"""What a user can set about a model."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from ccn_tasks.errors import InputError, quote, suggestion
from ccn_tasks.options import check_options, option


@dataclass(frozen=True)
class Settings:
    """How a model is built and trained. None leaves a value to the architecture. docs/models.md has the details.

    Each field is a flag, a key under `settings` in a study file, and an argument of the estimators.
    """

    method: str = option("FCCN adds a propensity and the Wasserstein loss to CCN", "FCCN", choices=("FCCN", "CCN"))
    architecture: str = option(
        "a stacked R-learner with a monotone CDF network around its means, or the paper's network",
        "monotone",
        choices=("monotone", "paper"),
    )
    learner: str = option("T gives each arm its own output; S takes the arm as an input", "T", choices=("T", "S"))
    alpha: float | None = option(
        "the weight of the Wasserstein loss on g's features; it changes the effects only in the paper's architecture",
        None,
        bounds=(0, 10**6),
    )
    beta: float | None = option("the weight of the propensity's cross-entropy", None, bounds=(0, 10**6))
    members: int = option(
        "the number of cross-fitting folds, each of which gives a member of the ensemble", 4, bounds=(2, 32)
    )
    steps: int | None = option(
        "training steps for each network; by default, chosen from the number of rows", None, bounds=(1, 10**7)
    )
    z: str = option(
        "how the paper's architecture draws the points at which the CDF is trained",
        "uniform",
        choices=("uniform", "learned"),
    )
    outcome_type: str = option(
        "the values that the outcome can take", "auto", choices=("auto", "real", "positive", "count")
    )
    device: str = option("where to train: auto (the CPU), cpu or cuda", "auto")
    seed: int = option("the random seed; the same seed and rows give the same model", 0, bounds=(0, 2**32 - 1))

    @classmethod
    def from_mapping(cls, given: Mapping[str, Any]) -> "Settings":
        """Return `Settings(**given)`. An unknown name raises an `InputError` that suggests the nearest setting."""
        names = [field.name for field in fields(cls)]
        for name in given:
            if name not in names:
                raise InputError(f"There is no setting {quote(name)}.{suggestion(name, names)}")
        return cls(**given)

    def __post_init__(self) -> None:
        check_options(self)
        if self.device.partition(":")[0] not in ("auto", "cpu", "cuda"):
            raise InputError(f'device must be "auto", "cpu" or "cuda", but it is {self.device!r}.')
        if self.z == "learned" and self.architecture != "paper":
            raise InputError(
                'z="learned" needs architecture="paper". The monotone architecture chooses its own points z.'
            )
