"""Identification by propensities that use more than the covariates, such as those that an experiment recorded."""

import numpy as np

from ccn_tasks.data.study.arms import MIN_ROWS
from ccn_tasks.data.study.clusters import unit_means
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.identifications.covariates import Identification
from ccn_tasks.designs.nuisances import Nuisances
from ccn_tasks.errors import InputError, quote
from ccn_tasks.intervals import Averager
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.features.weighting import MOST_RATIO, unconfounded

LEAST_CHANCE = 0.005  # the floor on a recorded propensity. That of a fitted one is higher, since it may be wrong
PLAINLY_OFF = 4.0  # standard errors by which an arm's share must miss a constant propensity for it to be refused


class RowChances(Identification):
    """The base class of identifications in which `sample.propensity` holds each row's own propensities."""

    def floors(self, sample: Sample) -> np.ndarray:
        return np.minimum(super().floors(sample), LEAST_CHANCE)

    def reachable(self, sample: Sample, propensities: np.ndarray) -> np.ndarray:
        return propensities >= self.floors(sample)


class Recorded(RowChances):
    """Identification by propensities that the user supplied. They enter the whole fit as row weights."""

    name = "recorded"
    knows_propensities = True

    def chances(self, sample: Sample) -> np.ndarray:
        """Return each row's recorded propensities, as (arms, rows), with NaN where one was not recorded."""
        return recorded(sample)

    def prepared(self, sample: Sample, nuisances: Nuisances) -> Sample:
        """Return the sample, or raise InputError if a constant propensity is far from its arm's observed share."""
        average = Averager.of(sample.weight, sample.key)
        for name, given, chance in zip(sample.arms.names, sample.given, recorded(sample), strict=True):
            stated = np.unique(chance[~np.isnan(chance)])
            share = average.interval(1.0 * given)
            if len(stated) == 1 and abs(share["estimate"] - stated[0]) > PLAINLY_OFF * share["se"] + 0.02:
                raise InputError(
                    f"The propensity gives every row a chance of {stated[0]:.3g} of the arm {quote(name)}, but "
                    f"{share['estimate']:.1%} of the rows got it. Correct the propensity. If all rows had the same "
                    "probabilities, but this table has only some of the rows, use --design randomised in place of "
                    "--propensity."
                )
        return sample

    def assumption(self, sample: Sample) -> str:
        return "each row's arm was drawn with the probability that was recorded"

    def balanced(self, rows: Rows, fitted: np.ndarray, sample: Sample, order: np.ndarray) -> Rows:
        return unconfounded(rows, fitted, self.chances(sample)[:, order])

    def propensities(self, sample: Sample, fitted: np.ndarray) -> np.ndarray:
        """Return the recorded propensities. Unrecorded arms share the remainder in proportion to `fitted`."""
        known = recorded(sample)
        unknown = np.where(np.isnan(known), fitted, 0)
        shared = (1 - np.nansum(known, 0)) * unknown / np.maximum(unknown.sum(0), 1e-300)
        return np.where(np.isnan(known), shared, known)

    def comparable_weights(self, sample: Sample, fitted: np.ndarray | None = None) -> np.ndarray:
        """Return the row weights times the capped ratio of fitted to recorded propensity, if `fitted` is given."""
        if fitted is None:
            return sample.weight
        own = sample.arm, np.arange(len(sample))
        return sample.weight * np.minimum(fitted[own] / np.maximum(self.chances(sample)[own], 1e-9), MOST_RATIO)

    def treated(self, sample: Sample, propensities: np.ndarray, fitted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return propensities and weights for an effect on the treated, based on `fitted` if any is unrecorded."""
        if np.isnan(self.chances(sample)).any():
            return fitted, fitted * self.inverse_weights(sample, propensities)
        return super().treated(sample, propensities, fitted)

    def certain_rows(self, sample: Sample) -> np.ndarray:
        return np.nanmax(recorded(sample), 0) > 1 - self.floors(sample).min()

    def arms_in_reach(self, sample: Sample, fitted: np.ndarray) -> np.ndarray:
        return np.full(len(sample), len(sample.arms))


class RecordedDensity(Recorded):
    """The user gave the density, or the probability, of the dose that each row got: the generalised propensity score.

    It is divided by the density of that dose among all rows, which gives the stabilised weights of Robins, Hernán and
    Brumback (2000). So its units do not matter. The sample's `propensity` has one column.
    """

    def chances(self, sample: Sample) -> np.ndarray:
        assert sample.arms.doses and sample.dose is not None
        (density,) = recorded(sample)
        knot = sample.arms.doses.nearest(sample.dose, sample.arms.doses.knots)
        stretch = (
            knot * len(sample.arms) + sample.arm
        ) * 2 + sample.near  # a range of doses over which the marginal density is taken as constant
        lift = density * unit_means(stretch, 1 / density, sample.weight)
        return np.where(sample.arm == np.arange(len(sample.arms))[:, None], sample.shares[:, None] * lift, np.nan)

    def prepared(self, sample: Sample, nuisances: Nuisances) -> Sample:
        return sample

    def assumption(self, sample: Sample) -> str:
        return "each row's dose was drawn with the density or the probability that was recorded"

    def propensities(self, sample: Sample, fitted: np.ndarray) -> np.ndarray:
        known = self.chances(sample)
        return np.where(np.isnan(known), fitted, known)

    def certain_rows(self, sample: Sample) -> np.ndarray:
        """Return a mask of the rows whose dose had probability 1. A rare dose is excluded, since its 1 is a density."""
        _, dose, rows = np.unique(sample.treatment_codes, return_inverse=True, return_counts=True)
        return (rows[dose] >= MIN_ROWS) & np.isclose(recorded(sample)[0], 1, atol=LEAST_CHANCE)


def recorded(sample: Sample) -> np.ndarray:
    """Return the sample's propensities as (arms, rows), with NaN where they are unknown."""
    assert sample.propensity is not None
    return sample.propensity.T
