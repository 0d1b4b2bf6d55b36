"""How the residuals of the rows correct a model's prediction under each arm: the weights of an AIPW estimate."""

from collections.abc import Sequence

import numpy as np

from ccn_tasks.data.study.clusters import within_residuals
from ccn_tasks.data.study.sample import Sample


class Weighting:
    """The inverse propensity weights of an AIPW estimate, for means and for distributions. Each is (arms, rows)."""

    def __init__(self, for_means: np.ndarray, for_distributions: np.ndarray) -> None:
        self.for_means = for_means
        self.for_distributions = for_distributions

    def corrections(self, residual: np.ndarray) -> np.ndarray:
        """Return the AIPW correction to each arm's score, as (arms, rows), from each row's own-arm residual."""
        return self.for_means * residual

    def for_treated(self, signed: np.ndarray, arm: int, base: int) -> np.ndarray:
        """Return the weights for the effect of `arm` against `base` on the treated. This class keeps `signed` as is."""
        return signed

    def noise(self, residual: np.ndarray) -> np.ndarray:
        """Return the part of each residual that the weights do not cancel. For this class that is all of it."""
        return residual


class WithinWeighting(Weighting):
    """AIPW weights that cancel each stratum's fixed effect. A stratum is a cluster's rows with arms of one family.

    The weights are calibrated in the sense of Deville and Särndal (1992). They are the nearest to the inverse
    propensity weights that give each stratum its target total under every arm, and that recover a constant effect
    exactly. If all the rows of a stratum had the same propensities, as in a randomised block, the weights do not
    change.
    """

    def __init__(
        self,
        sample: Sample,
        stratum: np.ndarray,
        slopes: Sequence[np.ndarray],
        periods: Sequence[np.ndarray],
        inverse: np.ndarray,
        due: np.ndarray,
        basis: np.ndarray,
        controls: Sequence[np.ndarray],
    ) -> None:
        """Calibrate the `inverse` propensity weights so that each arm's weights average to `due` in each stratum.

        `due` is zero under the arms of other families. `basis` is from `Treatment.basis`. The weights also balance the
        `controls` and the `periods` over all strata, and the features in `slopes` within each stratum. A control is
        (rows,), or (arms, rows) if a row's value depends on its arm.
        """
        self._arm = sample.arm
        self._stratum = stratum
        self._slopes = slopes
        self._units = [*periods, stratum]
        self._share = sample.weight / sample.weight.sum()
        self._due = due
        self._controls = [np.broadcast_to(each, due.shape) for each in controls]
        self._regressors = np.vstack([basis, *(each[sample.arm, np.arange(len(sample))] for each in self._controls)])
        within = self._demeaned(self._regressors)
        gram = (within * self._share) @ self._regressors.T
        self._projection = np.linalg.pinv(gram, rtol=1e-9, hermitian=True) @ within
        self._own = np.eye(len(inverse), len(basis))
        of_basis = self._own * (due @ self._share)[:, None]
        of_controls = [(due * each) @ self._share for each in self._controls]
        weights = self._calibrated(inverse, due, np.column_stack([of_basis, *of_controls]))
        super().__init__(weights, weights)

    def corrections(self, residual: np.ndarray) -> np.ndarray:
        """Return the AIPW corrections, with a term that cancels the fixed effect when a policy varies in a stratum.

        That term sums to zero in each stratum.
        """
        return self.for_means * residual + self._demeaned((self._due - self.for_means) * self._levels(residual))

    def for_treated(self, signed: np.ndarray, arm: int, base: int) -> np.ndarray:
        if not (self._due[arm] * self._due[base]).any():  # the two never meet, so the levels cannot cancel
            return signed
        nothing = np.zeros((1, len(signed)))
        treated = signed.clip(0) * self._share
        of_basis = (self._own[arm] - self._own[base]) * treated.sum()
        of_controls = [(each[arm] - each[base]) @ treated for each in self._controls]
        return self._calibrated(signed[None], nothing, np.append(of_basis, of_controls))[0]

    def noise(self, residual: np.ndarray) -> np.ndarray:
        rows = np.bincount(self._stratum)[self._stratum]
        return self._demeaned(residual[None])[0] * np.sqrt(rows / np.maximum(rows - 1 - len(self._slopes), 1))

    def _calibrated(self, weights: np.ndarray, due: np.ndarray, totals: np.ndarray) -> np.ndarray:
        """Return `weights` adjusted to give these `totals` of the regressors, and the stratum means of `due`."""
        levelled = self._demeaned(weights - due) + due
        return levelled + (totals - (levelled * self._share) @ self._regressors.T) @ self._projection

    def _levels(self, residual: np.ndarray) -> np.ndarray:
        """Return a leave-one-out estimate of each row's stratum effect, which does not depend on the row's own arm.

        It averages the mean residuals of the arms that have two rows or more there, each without the row itself.
        """
        cell = np.unique(self._stratum * (self._arm.max() + 1) + self._arm, return_inverse=True)[1]
        rows = np.bincount(cell)[cell]
        is_used = rows > 1
        mean = np.bincount(cell, residual)[cell] / rows
        without_own = is_used * rows * (mean - residual) / np.maximum(rows - 1, 1)
        total, count = (np.bincount(self._stratum, each)[self._stratum] for each in (is_used * residual, is_used))
        return (total + without_own) / np.maximum(count, 1)

    def _demeaned(self, values: np.ndarray) -> np.ndarray:
        return np.stack([within_residuals(self._units, each, self._share, self._slopes) for each in values])
