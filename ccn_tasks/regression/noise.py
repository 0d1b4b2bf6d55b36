"""The shape of an arm's residuals, as a fit of the location needs it."""

import numpy as np
from scipy.special import softmax

IMAGINED = 5.0  # normal rows in each component, which keep it from closing in on a few real ones


class Noise:
    """Three normals. Under their likelihood a heavy tail counts for little, and a sharp edge for much."""

    def __init__(self, residual: np.ndarray) -> None:
        spread = np.abs(residual).mean() + 1e-4
        self.chance = np.array([[0.3], [0.5], [0.2]])
        self.centre, self.scale = spread * np.array([[-0.5, 0.0, 0.75], [1.0, 1.0, 1.5]])[..., None]

    def learn(self, residual: np.ndarray) -> None:
        """A few steps of EM."""
        variance = np.pi / 2 * np.abs(residual).mean() ** 2 + 1e-7
        for _ in range(6):
            claims = self._claims(residual)
            count = claims.sum(1, keepdims=True) + IMAGINED
            self.chance, self.centre = count / count.sum(), claims @ residual[:, None] / count
            squares = (claims * (residual - self.centre) ** 2).sum(1, keepdims=True)
            self.scale = np.sqrt((squares + IMAGINED * variance) / count)

    def working(self, residual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The residuals and weights of a least-squares problem whose solution is a step of EM for the location."""
        pull = self._claims(residual) / self.scale**2
        offsets = self.centre - self.chance.T @ self.centre  # or the noise would take over the location's level
        return residual - (pull * offsets).sum(0) / pull.sum(0), pull.sum(0)

    def _claims(self, residual: np.ndarray) -> np.ndarray:
        return softmax(np.log(self.chance / self.scale) - 0.5 * ((residual - self.centre) / self.scale) ** 2, 0)
