"""Observed outcomes, exact or censored, in the form that is needed to score a predicted distribution."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np

from ccn_tasks.data.study.sample import Sample
from ccn_tasks.outcome import scores
from ccn_tasks.outcome.distributions import Distribution


class Spread(NamedTuple):
    """Weighted values that replace each row's outcome, as (values, rows). Masses sum to 1, and may be negative."""

    values: np.ndarray
    masses: np.ndarray

    def mean(self, of_values: np.ndarray) -> np.ndarray:
        """Return each row's mass-weighted mean of a function, given that function's result at each of the `values`."""
        return (self.masses * of_values).sum(0)


class Observation(Protocol):
    """Observed outcomes that can score predictions. Indexing selects rows. `outcome` is under each row's own arm."""

    def __getitem__(self, rows: np.ndarray | slice) -> Self: ...

    @property
    def entered(self) -> np.ndarray:
        """Return each row's probability of surviving to entry under each arm, as (rows, arms or 1)."""

    @property
    def capped(self) -> int:
        """Return the number of rows whose censoring weight reached its cap."""

    def spread(self, outcome: Distribution) -> Spread:
        """Return values and masses for each row that give an unbiased score of any function of the outcome."""

    def ranks_below(self, outcome: Distribution, levels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return scores of whether the probability integral transform is below each level, as (levels, rows)."""

    def crps(self, outcome: Distribution) -> np.ndarray:
        """Return each row's continuous ranked probability score."""

    def log_score(self, outcome: Distribution, eps: float) -> np.ndarray:
        """Return each row's log predicted probability of an outcome within `eps` of the one observed."""

    def baseline_scores(self, train: Sample, eps: float) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's CRPS and log score under the marginal distribution of `train`, which ignores covariates."""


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
