"""A mixture of normals, fitted by EM to values that may be right-censored."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_ndtr, logsumexp

LUCKY_GAIN = 12.0  # nats over a simpler fit, at which a mixture keeps half of its own shape


@dataclass(frozen=True)
class NormalMixture:
    """A mixture of normals: each component's probability, mean and sd. Each field is (components, 1)."""

    chance: np.ndarray
    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def spread_over(cls, values: np.ndarray, seen: np.ndarray | None = None) -> "NormalMixture":
        """Return a starting mixture for EM, with two components in the middle of the values and one in each tail.

        `seen` marks the uncensored values. If it is given, the last component lies beyond all the values, for those who
        never have the event.
        """
        events = values if seen is None or not seen.any() else values[seen]
        marks = np.quantile(events, [0.01, 0.25, 0.75, 0.99])[:, None]
        core = max(marks[2, 0] - marks[1, 0], 0.1 * events.std(), 1e-2)
        outer = np.array([1.0, 0, 0, 1])[:, None]
        scale = core / 2 + outer * np.abs(marks - marks[1:3].mean()) / 4
        if seen is not None:
            marks[3] = values.max() + 10 * scale.max()
        return cls(0.45 - 0.4 * outer, marks, scale)

    @property
    def mean(self) -> float:
        return float((self.chance * self.centre).sum())

    def refitted(
        self,
        values: np.ndarray,
        weight: np.ndarray,
        *,
        steps: int,
        prior_rows: float,
        variance: float | None = None,
        seen: np.ndarray | None = None,
    ) -> "NormalMixture":
        """Return the mixture after this many steps of EM. Values that are not marked as `seen` are right-censored.

        So that no component collapses onto a few values, each also holds `prior_rows` pseudo-observations at its
        starting centre, with this `variance` or else its starting variance.
        """
        prior_variance = self.scale**2 if variance is None else variance
        mixture = self
        for _ in range(steps):
            claims = mixture._claims(values, seen) * weight
            away = values - mixture.centre
            squares = away**2
            if seen is not None:
                beyond = mean_beyond(values, mixture.centre, mixture.scale) - mixture.centre
                squares = np.where(seen, squares, mixture.scale**2 + away * beyond)
                away = np.where(seen, away, beyond)
            count = claims.sum(1, keepdims=True) + prior_rows
            move = ((claims * away).sum(1, keepdims=True) + prior_rows * (self.centre - mixture.centre)) / count
            spread = ((claims * squares).sum(1, keepdims=True) + prior_rows * prior_variance) / count
            mixture = NormalMixture(count / count.sum(), mixture.centre + move, np.sqrt(spread))
        return mixture

    def shrunk(self, values: np.ndarray, weight: np.ndarray, towards: "NormalMixture | None" = None) -> "NormalMixture":
        """Return this mixture shrunk to `towards`, or else to one normal, unless it fits the values clearly better."""
        sd = np.sqrt(np.average((values - self.mean) ** 2, weights=weight)) + 1e-9
        other = towards or NormalMixture(self.chance, 0 * self.centre + self.mean, 0 * self.scale + sd)
        gain = weight @ (logsumexp(self._log_joint(values), 0) - logsumexp(other._log_joint(values), 0))
        kept = expit(4 * (gain / LUCKY_GAIN - 1))
        return NormalMixture(
            other.chance + kept * (self.chance - other.chance),
            other.centre + kept * (self.centre - other.centre),
            other.scale * (self.scale / other.scale) ** kept,
        )

    @property
    def parts(self) -> np.ndarray:
        """One vector of the components' log probabilities, their offsets from the mean, and their log scales."""
        return np.concatenate([np.log(self.chance), self.centre - self.mean, np.log(self.scale)])[:, 0]

    def working(self, residual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the working residuals and weights for one EM step of a regression whose noise is this mixture."""
        pull = self._claims(residual, None) / self.scale**2
        offsets = self.centre - self.mean  # or the noise would take over the regression's level
        return residual - (pull * offsets).sum(0) / pull.sum(0), pull.sum(0)

    def _claims(self, values: np.ndarray, seen: np.ndarray | None) -> np.ndarray:
        """Return the responsibilities: the posterior probability that each value came from each component."""
        joint = self._log_joint(values, seen)
        odds = np.exp(joint - joint.max(0))
        return odds / odds.sum(0)

    def _log_joint(self, values: np.ndarray, seen: np.ndarray | None = None) -> np.ndarray:
        standard = (values - self.centre) / self.scale
        likelihood = -0.5 * standard**2 - np.log(self.scale)
        if seen is not None:
            likelihood = np.where(seen, likelihood, log_ndtr(-standard))
        return np.log(self.chance) + likelihood


def mean_beyond(limit: np.ndarray, centre: np.ndarray | float, sd: np.ndarray | float) -> np.ndarray:
    """The mean of a normal, given that it exceeds the limit."""
    standard = (limit - centre) / sd
    return centre + sd * np.exp(-0.5 * standard**2 - log_ndtr(-standard)) / np.sqrt(2 * np.pi)
