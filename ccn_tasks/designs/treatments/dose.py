"""A treatment that is an amount. Its arms are typical doses, and each row is assigned to the nearest."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ccn_tasks.data.cells.values import Spelling, row_name
from ccn_tasks.data.study.arms import Arms, DoseArms
from ccn_tasks.data.study.doses import are_far, find_doses, read_doses
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.treatments import nearest_dose
from ccn_tasks.designs.treatments.arms import Assigned, Treatment
from ccn_tasks.errors import InputError, quote
from ccn_tasks.outcome.predictor import Predictor


class Dose(Treatment):
    """A continuous treatment, whose arms are typical doses. Each row is assigned to the nearest of them."""

    estimands = ("dose_response",)

    def find_arms(self, column: pd.Series, roles: Roles, spelling: Spelling, has_outcome: np.ndarray) -> Arms:
        doses = find_doses(read_doses(column, spelling)[has_outcome], roles.treatment, roles.reference)
        return DoseArms.of(doses, doses.groups)

    def read(self, column: pd.Series, arms: Arms, spelling: Spelling) -> Assigned:
        dose = read_doses(column, spelling)
        return Assigned(arms.nearest(dose), dose)

    def filled(self, given: Assigned, arms: Arms, otherwise: np.ndarray) -> Assigned:
        assert given.dose is not None
        dose = np.where(given.arm < 0, np.array(arms.values)[otherwise], given.dose)
        return super().filled(given, arms, otherwise)._replace(dose=dose)

    def screened(self, column: pd.Series, given: Assigned) -> tuple[Assigned, list[str]]:
        """Return the assignments with no arm for far outlying doses, such as 9999, and a warning if there are any."""
        assert given.dose is not None
        is_far = np.zeros(len(column), bool)
        is_far[given.arm >= 0] = are_far(given.dose[given.arm >= 0])
        if not is_far.any():
            return given, []
        warning = (
            f"The dose {quote(column.name)} is far beyond all the others in {is_far.sum():,} of the rows, first in "
            f"{row_name(column.index, int(is_far.argmax()))}. Those rows are left out, as if they had no treatment. If "
            "it is a typing error, correct it"
        )
        return given._replace(arm=np.where(is_far, -1, given.arm)), [warning]

    def describe(self, sample: Sample) -> str:
        assert sample.arms.doses
        knots = sample.arms.doses.knots
        return f"Rows: {len(sample):,}, at doses from {knots[0]:g} to {knots[-1]:g} (nearest to {self._counts(sample)})"

    def regressors(self, sample: Sample) -> np.ndarray:
        return pd.Series(_dose(sample)).rank(pct=True).to_numpy()[None]

    def under(self, sample: Sample, arms: Arms) -> Sample:
        """Return the sample with each row moved to the nearest of these doses, and its per-arm notes reallocated."""
        if arms == sample.arms:
            return sample
        arm = arms.nearest(_dose(sample))
        counts = np.zeros((len(arms), len(sample.arms)))
        np.add.at(counts, (arm, sample.arm), 1)
        left_out = sample.notes["left_out"]
        lost = (counts / counts.sum(0)) @ list(left_out["no_outcome"].values())
        lost = np.diff(lost.cumsum().round(), prepend=0).astype(int)
        notes = {"left_out": left_out | {"no_outcome": dict(zip(arms.names, lost.tolist(), strict=True))}}
        if unheard := sample.notes.get("unheard"):
            shares = counts @ list(unheard.values()) / counts.sum(1).clip(1)
            notes["unheard"] = dict(zip(arms.names, shares.tolist(), strict=True))
        return replace(sample, arm=arm, arms=arms).noting(**notes)

    def check_evaluable(self, sample: Sample, least: int) -> None:
        counts = sample.given.sum(1)
        if counts.min() < least:
            raise InputError(
                f"An evaluation needs {least} rows at or near each dose of {quote(sample.roles.treatment)}, but "
                f"{sample.arms.names[counts.argmin()]} has {counts.min()}. Give fewer doses, or ones that were tried "
                "more."
            )

    def propensities(self, sample: Sample, fitted: np.ndarray, groups: Arms) -> np.ndarray:
        return nearest_dose.chances_near(sample, groups) @ fitted

    def at_own_arms(self, model: Predictor, test: Sample, *, keep_levels: bool) -> Sample:
        return test.with_outcomes(nearest_dose.moved_outcomes(model, test, keep_levels=keep_levels))

    def mean_weights(self, sample: Sample, inverse: np.ndarray) -> np.ndarray:
        return nearest_dose.local_linear(sample, inverse)

    def basis(self, sample: Sample) -> np.ndarray:
        """Return a linear spline basis of the dose, with a knot at each arm and at any end of the range beyond them."""
        dose = _dose(sample)
        values = sample.arms.values
        ends = [end for end in (dose.min(), dose.max()) if not values[0] <= end <= values[-1]]
        knots = np.array([*values, *ends])
        order = np.argsort(knots)
        return np.stack([np.interp(dose, knots[order], peak[order]) for peak in np.eye(len(knots))])

    def positions(self, sample: Sample, arms: Arms) -> np.ndarray:
        return arms.nearest(_dose(sample))

    def needed_in_reach(self, arms: Arms) -> int:
        """Return 2: overlap in two doses is enough to choose, since a dose without overlap is never chosen."""
        return 2


def _dose(sample: Sample) -> np.ndarray:
    assert sample.dose is not None
    return sample.dose
