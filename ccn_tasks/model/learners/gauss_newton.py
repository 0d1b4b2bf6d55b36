"""Levenberg-Marquardt steps for a penalised least-squares problem, as MacKay's evidence scheme needs them."""

from collections.abc import Callable

import numpy as np
from scipy import linalg

TRIES = 8  # attempts in one step, each with more damping


class GaussNewton:
    """A Levenberg-Marquardt solver for |residuals| ** 2 + precision . weights ** 2, with standardised residuals."""

    def __init__(self, weights: np.ndarray) -> None:
        self.weights = weights
        self._damping = 10.0
        self._curvature = np.eye(len(weights))

    def step(
        self,
        jacobian: np.ndarray,
        residual: np.ndarray,
        precision: np.ndarray,
        residual_at: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        """Update `weights` by one damped step, if one can be found that lowers the penalised sum of squares.

        `jacobian` is (weights, rows), and `residual_at` gives the residuals under other weights.
        """
        self._curvature = (jacobian @ jacobian.T).astype(np.float64)
        # In single precision the product may fall just short of positive definite.
        np.fill_diagonal(self._curvature, self._curvature.diagonal() * (1 + 1e-4) + precision)
        gradient = jacobian @ residual.astype(jacobian.dtype) - precision * self.weights
        cost = residual @ residual + precision @ self.weights**2
        for _ in range(TRIES):
            moved = self.weights + linalg.cho_solve((self._root(self._damping), True), gradient, check_finite=False)
            left = residual_at(moved)
            if left @ left + precision @ moved**2 < cost:
                self.weights = moved
                self._damping /= 3
                return
            self._damping *= 4

    def variances(self) -> np.ndarray:
        """Each weight's posterior variance, by the Laplace approximation at the last step."""
        inverse_root = linalg.lapack.dtrtri(self._root(0.0), lower=True, overwrite_c=True)[0]
        return np.einsum("ij,ij->j", inverse_root, inverse_root)

    def _root(self, damping: float) -> np.ndarray:
        """Return the lower Cholesky factor of the damped curvature. LAPACK works in place on a column-major copy."""
        damped = self._curvature.copy().T
        np.fill_diagonal(damped, damped.diagonal() + damping)
        root, failed = linalg.lapack.dpotrf(damped, lower=True, overwrite_a=True)
        if failed:
            raise linalg.LinAlgError("The curvature is not positive definite.")
        return root
