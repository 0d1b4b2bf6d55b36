"""Doubly robust estimates that compare a unit's rows only with each other, as the within estimator does.

A unit is a cluster or a person. Whatever it adds to all its outcomes then cancels, though no model has seen it.
"""

import numpy as np

from ccn_tasks.data.study.clusters import arm_varies_within, unit_means
from ccn_tasks.data.study.sample import Sample


def is_compared_within(sample: Sample) -> bool:
    """Whether the arm varies within units, and its propensity is not known."""
    if sample.units is None or sample.propensity is not None:
        return False
    return arm_varies_within(np.unique(sample.units, return_inverse=True)[1], sample.arm)


def matched_weights(sample: Sample, inverse: np.ndarray, treated: np.ndarray) -> np.ndarray:
    """For the effect on the treated: signed weights that set each unit's `treated` rows against its controls.

    `inverse` holds the control arm's weights. The units that have both stand for all the treated.
    """
    unit = np.unique(sample.key, return_inverse=True)[1]
    controls = unit_means(unit, inverse, sample.weight)
    balanced = treated * (controls > 0) - inverse * unit_means(unit, treated, sample.weight) / np.maximum(
        controls, 1e-300
    )
    return balanced * (sample.weight @ treated) / max(sample.weight @ (treated * (controls > 0)), 1e-300)


def normalised_within(sample: Sample, inverse: np.ndarray) -> np.ndarray:
    """For distributions: weights that average one in every unit that had both the arm and another, and else zero."""
    unit = np.unique(sample.key, return_inverse=True)[1]
    inverse = inverse.copy()
    for arm in range(len(inverse)):
        share = unit_means(unit, 1.0 * (inverse[arm] > 0), np.ones(len(unit)))
        compared = (share > 0) & (share < 1)
        if compared.any():
            stands_for = compared / np.average(compared, weights=sample.weight)
            inverse[arm] *= stands_for / np.maximum(unit_means(unit, inverse[arm], sample.weight), 1e-300)
    return inverse


class Within:
    """For means: from each row's residual, what its AIPW score adds to the model under each arm, as (arms, rows).

    The mean residual of the unit's other rows counts as part of the model. That cancels the unit's level, and leaves
    the score doubly robust. A unit's rows tend to share an arm, so it also hides some of any error in the model's
    effects, which a regression within units puts back.
    """

    def __init__(self, sample: Sample, inverse: np.ndarray) -> None:
        self._unit = np.unique(sample.key, return_inverse=True)[1]
        self._weight = sample.weight
        self._inverse = inverse
        treatments = 1.0 * (sample.arm == np.arange(len(inverse))[:, None]) * sample.near
        wanted = np.eye(len(inverse))
        if sample.dose is not None:
            treatments = np.vstack([treatments, sample.dose / sample.dose.std()])
            wanted = np.column_stack([wanted, np.array(sample.arms.values) / sample.dose.std()])
        share = sample.weight / sample.weight.sum()
        hidden = wanted - np.column_stack([self._against_others(each) @ share for each in treatments])
        within = np.stack([self._demeaned(each) for each in treatments])
        self._regression = hidden @ np.linalg.pinv((within * share) @ within.T, rtol=1e-9, hermitian=True) @ within

    def __call__(self, residual: np.ndarray) -> np.ndarray:
        return self._against_others(residual) + self._regression * self._demeaned(residual)

    def _against_others(self, values: np.ndarray) -> np.ndarray:
        """A row with no others is compared with nothing."""
        rest = np.bincount(self._unit, self._weight)[self._unit] - self._weight
        lead = self._demeaned(values) * (rest + self._weight) / np.where(rest > 1e-9 * self._weight, rest, np.inf)
        return values + (self._inverse - 1) * lead

    def _demeaned(self, values: np.ndarray) -> np.ndarray:
        return values - unit_means(self._unit, values, self._weight)
