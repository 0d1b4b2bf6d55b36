"""The distinct values of an outcome, at which a distribution across the population is estimated."""

import numpy as np

from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.responses.choosing import response_of


class Outcomes:
    """The distinct outcomes, and how a CDF that is known on the grid is filled in at them.

    Where `y` has each row's own outcome, it `is_exact`. Otherwise it has those that were seen, and the grid.
    """

    def __init__(self, sample: Sample, grid: np.ndarray) -> None:
        response = response_of(sample)
        self.is_exact = response.is_exact
        self.horizon = sample.horizon or np.inf
        self.y = sample.y if self.is_exact else np.append(response.known_outcomes(sample), grid)
        self.values, self.position, counts = np.unique(self.y, return_inverse=True, return_counts=True)
        # Straight in the outcome's rank, so that it follows skew and jumps at point masses.
        ranks = counts.cumsum()
        knots = np.append(0, np.append(0, ranks)[np.searchsorted(self.values, grid, "right")])
        self.filling = np.column_stack([np.interp(ranks, knots, hat) for hat in np.eye(len(knots))[1:]])
