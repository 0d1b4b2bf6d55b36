"""Identification within clusters: whatever is the same for all of a cluster's rows may affect their arms.

Each row gets its chance of each arm, given the covariates and its cluster together. The fit and the evaluation then
treat those as recorded chances, so they hold for the whole distribution (see also Arkhangelsky and Imbens, "Fixed
effects and the generalized Mundlak estimator").
"""

from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from ccn_tasks.data.study.clusters import along_slopes
from ccn_tasks.data.study.dropped import MOST_WITHOUT_OVERLAP
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.dropout import weigh_dropout
from ccn_tasks.designs.identifications.conditional_logit import conditional_chances, stratum_shares
from ccn_tasks.designs.identifications.covariates import even_propensities
from ccn_tasks.designs.identifications.fixed_effects import FixedEffects, units
from ccn_tasks.designs.identifications.individual_slopes import needing_slopes
from ccn_tasks.designs.identifications.recorded import LEAST_CHANCE, RowChances, recorded
from ccn_tasks.designs.missing import counting_as
from ccn_tasks.designs.nuisances import Nuisances
from ccn_tasks.errors import quote
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.features.weighting import unconfounded
from ccn_tasks.model.learners.ridge import FARTHEST, prior_scales
from ccn_tasks.model.stacks.propensity import THIN


class WithinClusters(FixedEffects, RowChances):
    """Identification within clusters, by conditional logit propensities given the covariates and the cluster.

    The sample's `propensity` is conditional on the arm's family. A stratum that has only one arm has no overlap, so its
    rows are left out. They stay if the cluster is a covariate too, since the model must then learn every cluster's
    level.
    """

    def covered_rows(self, sample: Sample) -> np.ndarray:
        return self.informative_rows(sample) | (sample.roles.unit in sample.covariates)

    def prepared(self, sample: Sample, nuisances: Nuisances) -> Sample:
        sample = super().prepared(sample, nuisances)
        covered = self.covered_rows(sample)
        kept = sample.where(covered)
        chances = self._given_family(kept, self._given_stratum(kept, nuisances, covered))
        kept = replace(kept, propensity=chances.T, weight=kept.weight / kept.weight.mean())
        if covered.all():
            return kept
        words = (
            f"The estimates cover the {units(kept).max() + 1:,} of {units(sample).max() + 1:,} values of "
            f"{quote(sample.roles.unit)} within which the treatment varies. Rows left out for that reason: "
            f"{len(sample) - len(kept):,}"
        )
        kept = counting_as(kept, kept.counts, sample.counts.sum())
        by_arm = dict(zip(sample.arms.names, sample.given[:, ~covered].sum(1).tolist(), strict=True))
        return kept.noting(not_covered=[*sample.notes.get("not_covered", ()), words], not_compared=by_arm)

    def after_dropout(self, sample: Sample, assigned: Sample) -> Sample | None:
        """Return the sample reweighted for rows whose cluster lost its comparison to missing outcomes, or else None."""
        covered = self.covered_rows(sample)
        was_covered = covered | np.isin(sample.key, assigned.key[self.covered_rows(assigned)])
        if (covered == was_covered).all():
            return None
        due = sample[was_covered]
        weight = sample.weight.copy()
        weight[covered] = weigh_dropout(due.covariates, due.arm, covered[was_covered], due.weight, due.units).weight
        return replace(sample, weight=weight)

    def overlaps(self, prepared: Sample) -> bool:
        """Return whether most rows had a real probability of every arm, given their covariates and their cluster."""
        is_sure = recorded(prepared) < THIN * self._given_family(prepared, self._shares(prepared))
        return bool(is_sure.any(0)[self.informative_rows(prepared)].mean() <= MOST_WITHOUT_OVERLAP)

    def assumption(self, sample: Sample) -> str:
        return (
            f"among the rows of one {quote(sample.roles.unit)}, the treatment followed the covariates and chance "
            f"alone, and no earlier outcome{self._between_families(sample)}"
        )

    def balanced(self, rows: Rows, fitted: np.ndarray, sample: Sample, order: np.ndarray) -> Rows:
        return unconfounded(rows, fitted, self._with_slopes(sample)[:, order] * self._of_family(sample, fitted))

    def slopes(self, sample: Sample) -> list[np.ndarray]:
        return needing_slopes(sample, self.strata(sample)[0], self._surprises(sample))

    def propensities(self, sample: Sample, fitted: np.ndarray) -> np.ndarray:
        return recorded(sample) * self._of_family(sample, fitted)

    def plain_propensities(self, sample: Sample) -> np.ndarray:
        return self._given_family(sample, self._shares(sample)) * self._of_family(sample, even_propensities(sample))

    def comparable_weights(self, sample: Sample, fitted: np.ndarray | None = None) -> np.ndarray:
        even = even_propensities(sample)
        propensities = self._with_slopes(sample) * self._of_family(sample, even)
        return sample.weight * (even * self.inverse_weights(sample, propensities)).sum(0)

    def _controls(
        self, sample: Sample, periods: list[np.ndarray], fitted: np.ndarray, means: np.ndarray, residual: np.ndarray
    ) -> list[np.ndarray]:
        """Return the expected treatment alone, unless there are periods.

        The design's own propensities balance the covariates for the whole distribution, and more controls would cost
        precision. But cancelling periods upsets the covariates' balance.
        """
        if periods:
            return self._covariate_controls(sample, fitted, means.mean(0))
        return list(self._expected_treatment(fitted))

    def _surprises(self, sample: Sample) -> np.ndarray:
        """Return the arms' indicators less their propensities, as (count, rows). Of two arms, one says it all."""
        return (sample.given - recorded(sample))[int(len(sample.arms) == 2) :]

    def _with_slopes(self, sample: Sample) -> np.ndarray:
        """Return the sample's propensities, refitted to follow each stratum's own slopes if there are any."""
        slopes = self.slopes(sample)
        if not slopes:
            return recorded(sample)
        (stratum,) = self.strata(sample)
        x = np.column_stack([along_slopes(stratum, each, sample.weight, slopes) for each in self._surprises(sample)])
        logits = np.log(recorded(sample).clip(LEAST_CHANCE))
        chances = conditional_chances(x / (x.std(0) + 1e-9), logits, sample.arm, sample.weight, stratum)
        return self._given_family(sample, chances)

    def _given_stratum(self, kept: Sample, nuisances: Nuisances, covered: np.ndarray) -> np.ndarray:
        """Return the `kept` rows' conditional logit propensities. `covered` picks them from the `nuisances`' rows."""
        rows = nuisances.rows
        x = rows.x.clip(-FARTHEST, FARTHEST)[np.argsort(nuisances.order)[covered]] * prior_scales(rows)
        logits = np.log(nuisances.propensities[:, covered])
        with threadpool_limits(1):
            return conditional_chances(x, logits, kept.arm, kept.weight, self.strata(kept)[0])

    def _shares(self, sample: Sample) -> np.ndarray:
        return stratum_shares(sample.arm, len(sample.arms), sample.weight, self.strata(sample)[0])

    def _given_family(self, sample: Sample, given_stratum: np.ndarray) -> np.ndarray:
        """Convert propensities given the stratum to propensities given the arm's family.

        The strata that have an arm represent all strata. A stratum that lacks the arm gets the arm's overall share.
        """
        family = self.families(sample)
        of_family = ((family[:, None] == family) @ sample.shares)[:, None]
        is_there = given_stratum > 0
        share_there = (is_there @ sample.weight / sample.weight.sum())[:, None]
        return np.where(is_there, given_stratum * share_there, sample.shares[:, None]) / of_family


class Blocks(WithinClusters):
    """A block-randomised trial: the clusters are the blocks, and all rows of a block had the same propensities."""

    name = "randomised"

    def assumption(self, sample: Sample) -> str:
        return f"the arms were drawn at random within each {quote(sample.roles.unit)}{self._between_families(sample)}"

    def slopes(self, sample: Sample) -> list[np.ndarray]:
        return []

    def periods(self, sample: Sample) -> list[np.ndarray]:
        return []

    def _given_stratum(self, kept: Sample, nuisances: Nuisances, covered: np.ndarray) -> np.ndarray:
        return self._shares(kept)
