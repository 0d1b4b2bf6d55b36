"""What was seen of some rows' outcomes, as the scores of a predicted distribution need it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np

from ccn_tasks.data.study.sample import Sample
from ccn_tasks.outcome import scores
from ccn_tasks.outcome.distributions import Distribution


class Spread(NamedTuple):
    """What stands for each row's outcome, as (values, rows). A row's masses sum to one, and some may be negative."""

    values: np.ndarray
    masses: np.ndarray

    def mean(self, of_values: np.ndarray) -> np.ndarray:
        """Each row's score of a function, from the function's result at each of the `values`."""
        return (self.masses * of_values).sum(0)


class Observation(Protocol):
    """Indexing selects rows. Each `outcome` is the predicted distribution under the arm that each row had."""

    def __getitem__(self, rows: np.ndarray | slice) -> Self: ...

    @property
    def entered(self) -> np.ndarray:
        """Each row's chance, under each arm, of lasting until its follow-up began, as (rows, arms or 1)."""

    @property
    def capped(self) -> int:
        """The number of rows whose weight for being seen reached its cap."""

    def spread(self, outcome: Distribution) -> Spread:
        """Values and masses that give an unbiased score of any function of the outcome."""

    def ranks_below(self, outcome: Distribution, levels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Scores of whether the probability integral transform is below each level, as (levels, rows)."""

    def crps(self, outcome: Distribution) -> np.ndarray:
        """Each row's continuous ranked probability score."""

    def log_score(self, outcome: Distribution, eps: float) -> np.ndarray:
        """The log of the predicted chance of what was seen, give or take `eps`."""

    def baseline_scores(self, train: Sample, eps: float) -> tuple[np.ndarray, np.ndarray]:
        """The CRPS and the log score under the plain distribution of these training rows, which ignores covariates."""


@dataclass(frozen=True)
class Exact:
    """The `Observation` of outcomes whose values are known."""

    y: np.ndarray
    capped = 0

    def __getitem__(self, rows: np.ndarray | slice) -> "Exact":
        return Exact(self.y[rows])

    @property
    def entered(self) -> np.ndarray:
        return np.ones((len(self.y), 1))

    def spread(self, outcome: Distribution) -> Spread:
        return Spread(self.y[None], np.ones((1, len(self.y))))

    def ranks_below(self, outcome: Distribution, levels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return scores.pit(outcome, self.y, rng) < levels[:, None]

    def crps(self, outcome: Distribution) -> np.ndarray:
        return scores.crps(outcome, self.y)

    def log_score(self, outcome: Distribution, eps: float) -> np.ndarray:
        return scores.log_score(outcome, self.y, eps)

    def baseline_scores(self, train: Sample, eps: float) -> tuple[np.ndarray, np.ndarray]:
        plain = scores.Empirical(train.y, train.weight)
        return plain.crps(self.y), plain.log_score(self.y, eps)
