"""A treatment that is one of a few arms. Other treatments override what differs from this.

What a treatment adds to the fit is in `training`, since that needs torch and a machine that only scores lacks it.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.study.arms import Arms, find_arms
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.outcome.predictor import Predictor


class Assigned(NamedTuple):
    """What each row was given, as the fields of `Sample` hold it. A row with no treatment has the arm -1."""

    arm: np.ndarray
    dose: np.ndarray | None = None


class Treatment:
    """What the reading and the evaluation need to know of what was given."""

    estimands: tuple[str, ...] = ()  # that an evaluation adds

    # Reading

    def find_arms(self, column: pd.Series, roles: Roles, spelling: Spelling, has_outcome: np.ndarray) -> Arms:
        """The arms of a study, from its treatment's column."""
        return find_arms(column, roles.reference)

    def read(self, column: pd.Series, arms: Arms, spelling: Spelling) -> Assigned:
        """What each row was given, among arms that are known already."""
        return Assigned(arms.codes(column))

    def filled(self, given: Assigned, arms: Arms, otherwise: np.ndarray) -> Assigned:
        """With the arm `otherwise` for each row that has none."""
        return Assigned(np.where(given.arm < 0, otherwise, given.arm))

    def screened(self, column: pd.Series, given: Assigned) -> tuple[Assigned, list[str]]:
        """What training rows were given, with no arm for any that cannot be meant. Also any warnings of that."""
        return given, []

    def check(self, sample: Sample) -> None:
        """Refuse a sample that this treatment cannot use."""

    def describe(self, sample: Sample) -> str:
        """How many rows had each arm, for a command's output."""
        arms = sample.arms
        reference = "none" if arms.reference is None else arms.names[arms.reference]
        return f"Rows: {len(sample):,} ({self._counts(sample)}). Reference arm: {reference}"

    def regressors(self, sample: Sample) -> np.ndarray:
        """The treatment as numbers that a covariate could go with, as (count, rows)."""
        return 1.0 * sample.given[int(len(sample.arms) == 2) :]

    # The evaluation

    def under(self, sample: Sample, arms: Arms) -> Sample:
        """The sample, with the arms that a policy chooses among."""
        return sample

    def check_evaluable(self, sample: Sample, least: int) -> None:
        """Refuse a sample, already `under` a policy's arms, in which fewer rows than `least` speak for some arm."""

    def propensities(self, sample: Sample, fitted: np.ndarray, groups: Arms) -> np.ndarray:
        """The chance of speaking for each of the sample's arms, from the `fitted` chances of a model's `groups`."""
        return fitted

    def at_own_arms(self, model: Predictor, test: Sample, *, keep_levels: bool) -> Sample:
        """The rows, with the outcomes that they would have had under the very arm that each speaks for.

        With `keep_levels`, a cluster's own level must come through unchanged, since it is to be cancelled.
        """
        return test

    def mean_weights(self, sample: Sample, inverse: np.ndarray) -> np.ndarray:
        """From inverse propensity weights, the weights of the residuals in each arm's mean. Both are (arms, rows)."""
        return inverse

    def basis(self, sample: Sample) -> np.ndarray:
        """The functions of the treatment whose effects a comparison within clusters must get right, as (count, rows).

        There is one for each arm, which is 1 under that arm and 0 under the others. Any further ones follow.
        """
        return 1.0 * sample.given

    def positions(self, sample: Sample, arms: Arms) -> np.ndarray:
        """Each row's arm among those of another model, or -1 if that model lacks it."""
        return np.array([-1 if (at := arms.get(value)) is None else at for value in sample.arms.values])[sample.arm]

    def needed_in_reach(self, arms: Arms) -> int:
        """How many arms a person must have had a chance of, for a model to choose for them."""
        return len(arms)

    def _counts(self, sample: Sample) -> str:
        return ", ".join(f"{name}: {(sample.arm == at).sum():,}" for at, name in enumerate(sample.arms.names))
