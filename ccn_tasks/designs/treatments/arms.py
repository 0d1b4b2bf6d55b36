"""A treatment that is one of a few arms. Every other kind of treatment subclasses this one.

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
    """Each row's arm, and its dose if the treatment is one. A row with no treatment has the arm -1."""

    arm: np.ndarray
    dose: np.ndarray | None = None


class Treatment:
    """A treatment with a few discrete arms, and the base class whose hooks doses and offers override."""

    estimands: tuple[str, ...] = ()  # the extra estimands that an evaluation computes

    # Reading

    def find_arms(self, column: pd.Series, roles: Roles, spelling: Spelling, has_outcome: np.ndarray) -> Arms:
        """Return the study's arms, found from its treatment column."""
        return find_arms(column, roles.reference)

    def read(self, column: pd.Series, arms: Arms, spelling: Spelling) -> Assigned:
        """Return each row's arm from the treatment column, coded by the given `arms`."""
        return Assigned(arms.codes(column))

    def filled(self, given: Assigned, arms: Arms, otherwise: np.ndarray) -> Assigned:
        """Return the assignments, with the arm in `otherwise` filled in for each row that has none."""
        return Assigned(np.where(given.arm < 0, otherwise, given.arm))

    def screened(self, column: pd.Series, given: Assigned) -> tuple[Assigned, list[str]]:
        """Return the assignments with implausible ones set to no arm, and any warnings. This class rejects none."""
        return given, []

    def check(self, sample: Sample) -> None:
        """Raise InputError if the sample does not suit this kind of treatment. This class accepts any."""

    def describe(self, sample: Sample) -> str:
        """Return a line for a command's output, with the number of rows in each arm and the reference arm."""
        arms = sample.arms
        reference = "none" if arms.reference is None else arms.names[arms.reference]
        return f"Rows: {len(sample):,} ({self._counts(sample)}). Reference arm: {reference}"

    def regressors(self, sample: Sample) -> np.ndarray:
        """Return the treatment as numeric variables for the balance test, as (count, rows): here, arm indicators."""
        return 1.0 * sample.given[int(len(sample.arms) == 2) :]

    # The evaluation

    def under(self, sample: Sample, arms: Arms) -> Sample:
        """Return the sample recoded to the `arms` that a policy chooses among. Only a dose needs recoding."""
        return sample

    def check_evaluable(self, sample: Sample, least: int) -> None:
        """Raise InputError if one of a policy's arms has fewer than `least` rows. Only a dose needs this check."""

    def propensities(self, sample: Sample, fitted: np.ndarray, groups: Arms) -> np.ndarray:
        """Convert propensities `fitted` for a model's `groups` to the sample's arms. They differ only for a dose."""
        return fitted

    def at_own_arms(self, model: Predictor, test: Sample, *, keep_levels: bool) -> Sample:
        """Return the rows with each outcome moved to the exact treatment of its arm. Only a dose needs moving.

        With `keep_levels`, each cluster's fixed effect must be left unchanged, since it is cancelled later.
        """
        return test

    def mean_weights(self, sample: Sample, inverse: np.ndarray) -> np.ndarray:
        """Return the residuals' weights in each arm's AIPW mean, as (arms, rows). Here they are `inverse` itself."""
        return inverse

    def basis(self, sample: Sample) -> np.ndarray:
        """Return basis functions of the treatment for a comparison within clusters, as (count, rows).

        The comparison must recover their effects exactly. The first are one for each arm, which is 1 under that arm and
        0 under the others. A subclass may add more.
        """
        return 1.0 * sample.given

    def positions(self, sample: Sample, arms: Arms) -> np.ndarray:
        """Return the position of each row's arm among another model's `arms`, or -1 if that model lacks it."""
        return np.array([-1 if (at := arms.get(value)) is None else at for value in sample.arms.values])[sample.arm]

    def needed_in_reach(self, arms: Arms) -> int:
        """Return how many arms a person must have overlap in for a model to choose for them. Here that is all."""
        return len(arms)

    def _counts(self, sample: Sample) -> str:
        return ", ".join(f"{name}: {(sample.arm == at).sum():,}" for at, name in enumerate(sample.arms.names))
