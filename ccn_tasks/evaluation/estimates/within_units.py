"""Inverse propensity weights that compare a unit's rows only with each other, as the within estimator does.

A unit is a cluster or a person. Whatever it adds to all its outcomes then cancels, though no model has seen it.
"""

from typing import NamedTuple

import numpy as np

from ccn_tasks.data.study.clusters import arm_varies_within, unit_means
from ccn_tasks.data.study.sample import Sample


class Weights(NamedTuple):
    """The arrays are (arms, rows), and weight a row's residual under the arm that it had."""

    inverse: np.ndarray  # zero for a row of another arm
    shared: np.ndarray  # what is added to that, for rows of any arm, to balance the units and the doses
    within: bool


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


def adjusted_within(sample: Sample, inverse: np.ndarray) -> Weights:
    """The weights as they are, unless the sample `is_compared_within` units.

    Then each arm's weights average one in every unit that had both it and another arm, and those units stand for all.
    """
    shared = np.zeros_like(inverse)
    if not is_compared_within(sample):
        return Weights(inverse, shared, within=False)

    unit = np.unique(sample.key, return_inverse=True)[1]
    inverse = inverse.copy()
    for arm in range(len(inverse)):
        share = unit_means(unit, 1.0 * (inverse[arm] > 0), np.ones(len(unit)))
        compared = (share > 0) & (share < 1)
        if compared.any():
            stands_for = compared / np.average(compared, weights=sample.weight)
            inverse[arm] *= stands_for / np.maximum(unit_means(unit, inverse[arm], sample.weight), 1e-300)
            shared[arm] = 1 - stands_for
    return Weights(inverse, shared + _balancing(sample, unit, inverse + shared), within=True)


def _balancing(sample: Sample, unit: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The least change, with a mean of zero in each unit, under which each arm's weights stand for that arm alone.

    Units differ in the arms that they had, so without it a model's error in one arm would leak into the others.
    """
    treatments = 1.0 * (sample.arm == np.arange(len(weights))[:, None])
    wanted = np.eye(len(weights))
    if sample.dose is not None:
        treatments = np.vstack([treatments * sample.near, sample.dose / sample.dose.std()])
        wanted = np.column_stack([wanted, np.array(sample.arms.values) / sample.dose.std()])
    share = sample.weight / sample.weight.sum()
    within = np.stack([each - unit_means(unit, each, sample.weight) for each in treatments])
    gaps = wanted - (weights * share) @ treatments.T
    return gaps @ np.linalg.pinv((within * share) @ within.T, rtol=1e-9, hermitian=True) @ within
