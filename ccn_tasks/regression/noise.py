"""The shape of residuals, as a mixture of normals fitted by EM."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax


@dataclass(frozen=True)
class Noise:
    """Each field is (components, 1) or (components, rows)."""

    chance: np.ndarray
    centre: np.ndarray
    scale: np.ndarray

    def log_density(self, residual: np.ndarray) -> np.ndarray:
        """Up to a constant. No one residual counts as further out than about eight standard deviations."""
        return logsumexp(self._log_joint(residual, farthest=60.0), 0)

    def refitted(
        self, residual: np.ndarray, weight: np.ndarray, *, steps: int, imagined: float, variance: np.ndarray | float
    ) -> "Noise":
        """Each component also holds `imagined` rows of this variance, so that it cannot close in on a few real ones."""
        noise = self
        for _ in range(steps):
            claims = softmax(noise._log_joint(residual), 0) * weight
            count = claims.sum(1, keepdims=True) + imagined
            centre = (claims @ residual[:, None] + imagined * noise.centre) / count
            squares = (claims * (residual - centre) ** 2).sum(1, keepdims=True)
            noise = Noise(count / count.sum(), centre, np.sqrt((squares + imagined * variance) / count))
        return noise

    def working(self, residual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The residuals and weights of a least-squares problem whose solution is a step of EM for the location."""
        pull = softmax(self._log_joint(residual), 0) / self.scale**2
        offsets = self.centre - self.mean  # or the noise would take over the location's level
        return residual - (pull * offsets).sum(0) / pull.sum(0), pull.sum(0)

    @property
    def mean(self) -> float:
        return float((self.chance * self.centre).sum())

    def _log_joint(self, residual: np.ndarray, farthest: float = np.inf) -> np.ndarray:
        squares = np.minimum(((residual - self.centre) / self.scale) ** 2, farthest)
        return np.log(self.chance / self.scale) - 0.5 * squares


def looks_normal(residual: np.ndarray, weight: np.ndarray) -> bool:
    """Jarque and Bera's test."""
    away = residual - np.average(residual, weights=weight)
    second, third, fourth = (np.average(away**power, weights=weight) + 1e-30 for power in (2, 3, 4))
    return bool(weight.sum() * (third**2 / second**3 / 6 + (fourth / second**2 - 3) ** 2 / 24) < 25)
