"""The distinct values of an outcome, at which a distribution across the population is estimated."""

import numpy as np

from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.responses.choosing import response_of


class Outcomes:
    """An outcome's distinct values, and the matrix `filling` that interpolates a CDF from the grid to them.

    If `is_exact`, `y` has each row's own outcome. Otherwise it has the uncensored outcomes and the grid.
    """

    def __init__(self, sample: Sample, grid: np.ndarray) -> None:
        response = response_of(sample)
        self.is_exact = response.is_exact
        self.horizon = sample.horizon or np.inf
        self.y = sample.y if self.is_exact else np.append(response.known_outcomes(sample), grid)
        self.values, self.position, counts = np.unique(self.y, return_inverse=True, return_counts=True)
        # Interpolate linearly in the outcome's rank, so that the CDF follows skew and jumps at point masses.
        ranks = counts.cumsum()
        knots = np.append(0, np.append(0, ranks)[np.searchsorted(self.values, grid, "right")])
        self.filling = np.column_stack([np.interp(ranks, knots, hat) for hat in np.eye(len(knots))[1:]])
