"""The laws that a network's outputs stand for."""

import numpy as np

from ccn_tasks.arrays import NUMPY
from ccn_tasks.model.nn.mixtures import COMPONENTS, Family
from ccn_tasks.outcome.support import Support


def test_the_mean_rises_with_the_shift_even_beside_a_heap():
    """The search for the shift that gives a law its mean relies on this."""
    family = Family(Support(centre=14.0, scale=7.0, low=0.0, atoms=(0.0, 25.0)), -7.0, 8.0)
    rng = np.random.default_rng(0)
    centre, spread = rng.normal(size=(2, 1, 1, 500))
    shifted = family.shifting(NUMPY, centre, spread - 2, rng.normal(size=(1, 2 + 3 * COMPONENTS, 500)))
    means = np.stack([shifted(np.full_like(centre, shift)).mean() for shift in np.linspace(-2, 2, 81)])
    assert np.diff(means, axis=0).min() > -1e-6
