"""Identification within clusters by regression: each cluster adds its own level to all its outcomes.

This is used where propensities fail. A cluster has too few rows at any one dose. And an arm that follows a covariate
within clusters, as when it starts in one period and stays on, leaves its rows no chance of the other. Clusters whose
treatment never varies then still show what the covariates do, as in a difference in differences.

Arms that never meet in a cluster cannot be compared within one. So the arms fall into families, which are compared
with each other by covariates. A *stratum* is the rows of a cluster whose arms are of one family.
"""

from itertools import pairwise

import numpy as np
from scipy.special import ndtr

from ccn_tasks.data.study.arms import MIN_ROWS
from ccn_tasks.data.study.clusters import arm_families, strata_of, unit_means, varies_within, within_residuals
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.identifications.covariates import Identification
from ccn_tasks.designs.identifications.individual_slopes import needing_slopes, standardised_features
from ccn_tasks.designs.identifications.period_effects import needing_effects
from ccn_tasks.designs.identifications.weighting import Weighting, WithinWeighting
from ccn_tasks.designs.nuisances import Nuisances
from ccn_tasks.designs.treatments.choosing import treatment_for
from ccn_tasks.errors import listing, quote
from ccn_tasks.model.features.units import linear_controls

THRESHOLDS = np.linspace(0.05, 0.95, 10)  # as quantiles of the expected outcomes


class FixedEffects(Identification):
    """Identification by cluster fixed effects, which calibrated weights cancel. It keeps every row.

    Its propensities are the fitted ones.
    """

    name = "within"
    cancels_levels = True

    def families(self, sample: Sample) -> np.ndarray:
        """Return the number of each arm's family, which is the set of arms that can be compared within clusters.

        The families are found once on the whole table and kept in the notes, so that every subset of it has the same.
        """
        settled = sample.notes.get("families")
        return np.array(settled) if settled else arm_families(units(sample), sample.arm)

    def informative_rows(self, sample: Sample) -> np.ndarray:
        """Return a mask of the rows whose stratum has varying treatment, or whose arm is alone in its family."""
        family = self.families(sample)
        is_alone = np.bincount(family)[family] == 1
        return varies_within(self.strata(sample)[0], sample.treatment_codes) | is_alone[sample.arm]

    def can_compare(self, sample: Sample) -> bool:
        """Return whether the treatment varies within some cluster, and each arm has enough informative rows."""
        varies = varies_within(units(sample), sample.treatment_codes).any()
        return bool(varies and sample.given[:, self.informative_rows(sample)].sum(1).min() >= MIN_ROWS)

    def covered_rows(self, sample: Sample) -> np.ndarray:
        """Return a mask of the rows that `prepared` keeps. This class keeps all of them."""
        return np.ones(len(sample), bool)

    def prepared(self, sample: Sample, nuisances: Nuisances) -> Sample:
        return sample.noting(families=self.families(sample).tolist())

    def assumption(self, sample: Sample) -> str:
        unit = quote(sample.roles.unit)
        return (
            f"each {unit} adds its own level to all its outcomes, each period moves them all alike, the effect is the "
            f"same in every period, and within one {unit} the treatment followed no earlier outcome"
            f"{self._between_families(sample)}"
        )

    def strata(self, sample: Sample) -> list[np.ndarray]:
        return [strata_of(units(sample), self.families(sample), sample.arm)]

    def slopes(self, sample: Sample) -> list[np.ndarray]:
        return needing_slopes(sample, self.strata(sample)[0], treatment_for(sample.roles).regressors(sample))

    def periods(self, sample: Sample) -> list[np.ndarray]:
        return needing_effects(sample, self.strata(sample)[0], treatment_for(sample.roles).basis(sample))

    def weighting(
        self, sample: Sample, propensities: np.ndarray, fitted: np.ndarray, means: np.ndarray, residual: np.ndarray
    ) -> Weighting:
        (stratum,) = self.strata(sample)
        family = self.families(sample)
        is_own = family[:, None] == family[sample.arm]
        due = is_own / np.maximum(self._of_family(sample, fitted), self.floors(sample))
        due = np.stack([unit_means(stratum, each, sample.weight) for each in due])
        basis = treatment_for(sample.roles).basis(sample)
        inverse = self.inverse_weights(sample, propensities)
        periods = self.periods(sample)
        controls = self._controls(sample, periods, fitted / fitted.sum(0), means, residual)
        return WithinWeighting(sample, stratum, self.slopes(sample), periods, inverse, due, basis, controls)

    def _controls(
        self, sample: Sample, periods: list[np.ndarray], fitted: np.ndarray, means: np.ndarray, residual: np.ndarray
    ) -> list[np.ndarray]:
        """Return the extra variables that the weights must balance within strata, each (rows,) or (arms, rows)."""
        prognosis = means.mean(0)
        noise = within_residuals([*periods, *self.strata(sample)], residual, sample.weight)
        average_effects = (means - prognosis).mean(1, keepdims=True)
        chances = _chances_by_level(prognosis + average_effects + residual - noise, noise)
        return [*self._covariate_controls(sample, fitted, prognosis), *chances]

    def _covariate_controls(self, sample: Sample, fitted: np.ndarray, prognosis: np.ndarray) -> list[np.ndarray]:
        """Return the expected treatment, the prognosis and the features, each as (rows,)."""
        linear = linear_controls(standardised_features(sample), self.strata(sample)[0])
        standardised = (prognosis - prognosis.mean()) / (prognosis.std() or 1)
        return [*self._expected_treatment(fitted), standardised, *linear]

    def _expected_treatment(self, fitted: np.ndarray) -> np.ndarray:
        """Return each row's expected treatment, as (count, rows): here, its propensities for all arms but the first."""
        return fitted[1:]

    def _of_family(self, sample: Sample, fitted: np.ndarray) -> np.ndarray:
        """Return each row's fitted probability of getting any arm in each arm's family, as (arms, rows)."""
        family = self.families(sample)
        return (family[:, None] == family) @ fitted / fitted.sum(0)

    def _between_families(self, sample: Sample) -> str:
        family = self.families(sample)
        if not family.any():
            return ""
        groups = "; ".join(listing(np.array(sample.arms.names)[family == each].tolist()) for each in np.unique(family))
        return f", while sets of arms that never meet there are compared by covariates ({groups})"


class DoseFixedEffects(FixedEffects):
    """Identification by cluster fixed effects, for a treatment that is a dose."""

    def families(self, sample: Sample) -> np.ndarray:
        """Return each dose's family number. Neighbouring doses share one if a cluster's doses vary between them."""
        assert sample.dose is not None
        unit = units(sample)
        spans = (sample.dose.clip(low, high) for low, high in pairwise(sample.arms.values))
        return np.cumsum([0, *(not varies_within(unit, span).any() for span in spans)])

    def prepared(self, sample: Sample, nuisances: Nuisances) -> Sample:
        """Return the sample unchanged. Its families are not stored, since an evaluation may use other doses."""
        return sample

    def _expected_treatment(self, fitted: np.ndarray) -> np.ndarray:
        """Return each row's expected dose, as (1, rows), with the arms spaced evenly from -1 to 1."""
        return np.linspace(-1, 1, len(fitted))[None] @ fitted


def units(sample: Sample) -> np.ndarray:
    """Return each row's cluster, numbered from zero in the order of the clusters' hashes."""
    return np.unique(sample.key, return_inverse=True)[1]


def _chances_by_level(expected: np.ndarray, noise: np.ndarray) -> list[np.ndarray]:
    """Return the probabilities of passing a few thresholds, each (arms, rows), for the weights to balance.

    `expected` is each row's outcome under each arm, given its stratum's level. A trend that adds the same to every
    stratum moves a probability most in those that are near its threshold. Fixed effects alone do not cancel that.
    """
    return [ndtr((expected - each) / (noise.std() or 1)) for each in np.quantile(expected, THRESHOLDS)]
