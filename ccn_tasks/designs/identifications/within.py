"""Identification within clusters: whatever is the same for all of a cluster's rows may affect their arms.

Each row gets its chance of each arm, given the covariates and its cluster together. The fit and the evaluation then
treat those as recorded chances, so they hold for the whole distribution (see also Arkhangelsky and Imbens, "Fixed
effects and the generalized Mundlak estimator").

Arms that never meet in a cluster cannot be compared within one. So the arms fall into families, which are compared
with each other by covariates. A *stratum* is the rows of a cluster whose arms are of one family.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from threadpoolctl import threadpool_limits

from ccn_tasks.data.study.arms import MIN_ROWS
from ccn_tasks.data.study.clusters import arm_families, unit_means
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.identifications.conditional_logit import conditional_chances, stratum_shares
from ccn_tasks.designs.identifications.covariates import Identification, even_propensities
from ccn_tasks.designs.identifications.recorded import LEAST_CHANCE, recorded
from ccn_tasks.designs.identifications.weighting import Weighting, WithinWeighting
from ccn_tasks.designs.missing import counting_as
from ccn_tasks.designs.nuisances import Nuisances
from ccn_tasks.designs.treatments.choosing import treatment_for
from ccn_tasks.errors import listing, quote
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.features.weighting import unconfounded
from ccn_tasks.model.learners.ridge import FARTHEST, prior_scales


class WithinStrata(Identification):
    """What comparisons within clusters share, whatever the treatment."""

    name = "within"
    cancels_levels = True

    def families(self, sample: Sample) -> np.ndarray:
        """The number of each arm's family."""
        raise NotImplementedError

    def compared_rows(self, sample: Sample) -> np.ndarray:
        """Whether each row has another to be compared with, or needs none since its arm is alone in its family."""
        family = self.families(sample)
        is_alone = np.bincount(family)[family] == 1
        return varies_within(self.strata(sample)[0], sample.treatment_codes) | is_alone[sample.arm]

    def can_compare(self, sample: Sample) -> bool:
        """Whether the treatment varies within clusters at all, and leaves each arm enough rows."""
        varies = varies_within(units(sample), sample.treatment_codes).any()
        return bool(varies and sample.given[:, self.compared_rows(sample)].sum(1).min() >= MIN_ROWS)

    def prepared(self, sample: Sample, nuisances: Nuisances) -> Sample:
        compared = self.compared_rows(sample)
        if compared.all():
            return sample
        kept = sample[compared]
        kept = counting_as(replace(kept, weight=kept.weight / kept.weight.mean()), kept.counts, sample.counts.sum())
        clusters = len(np.unique(sample.key))
        words = (
            f"The estimates cover the {len(np.unique(kept.key)):,} of {clusters:,} values of "
            f"{quote(sample.roles.unit)} within which the treatment varies. Rows left out for that reason: "
            f"{len(sample) - len(kept):,}"
        )
        return kept.noting(not_covered=[*sample.notes.get("not_covered", ()), words])

    def assumption(self, sample: Sample) -> str:
        return (
            f"among the rows of one {quote(sample.roles.unit)}, the treatment followed the covariates and chance "
            f"alone, and not an earlier outcome{self._between_families(sample)}"
        )

    def strata(self, sample: Sample) -> list[np.ndarray]:
        family = self.families(sample)
        return [np.unique(units(sample) * len(family) + family[sample.arm], return_inverse=True)[1]]

    def weighting(self, sample: Sample, propensities: np.ndarray, fitted: np.ndarray) -> Weighting:
        (stratum,) = self.strata(sample)
        family = self.families(sample)
        of_family = self._of_family(sample, fitted)
        is_own = family[:, None] == family[sample.arm]
        due = is_own / np.maximum(of_family, self.floors(sample))
        due = np.stack([unit_means(stratum, each, sample.weight) for each in due])
        basis = treatment_for(sample.roles).basis(sample)
        inverse = self.inverse_weights(sample, propensities)
        return WithinWeighting(sample, stratum, inverse, due, basis, self._controls(fitted))

    def _controls(self, fitted: np.ndarray) -> np.ndarray:
        """What the weights must balance within strata, besides what the propensities do, as (count, rows)."""
        return fitted[:0]

    def _of_family(self, sample: Sample, fitted: np.ndarray) -> np.ndarray:
        """Each row's chance of each arm's family, from the covariates."""
        family = self.families(sample)
        return (family[:, None] == family) @ fitted / fitted.sum(0)

    def _between_families(self, sample: Sample) -> str:
        family = self.families(sample)
        if not family.any():
            return ""
        groups = "; ".join(listing(np.array(sample.arms.names)[family == each]) for each in np.unique(family))
        return f", while arms that do not meet there are compared between clusters, by covariates ({groups})"


class WithinClusters(WithinStrata):
    """For arms. The sample's `propensity` has each row's chance of each arm, given that arm's family."""

    def families(self, sample: Sample) -> np.ndarray:
        """They are settled on the whole table, so that no part of it has others."""
        settled = sample.notes.get("families")
        return np.array(settled) if settled else arm_families(units(sample), sample.arm)

    def prepared(self, sample: Sample, nuisances: Nuisances) -> Sample:
        sample = sample.noting(families=self.families(sample).tolist())
        compared = self.compared_rows(sample)
        kept = super().prepared(sample, nuisances)
        return replace(kept, propensity=self._given_family(kept, self._given_stratum(kept, nuisances, compared)).T)

    def balanced(self, rows: Rows, fitted: np.ndarray, sample: Sample, order: np.ndarray) -> Rows:
        return unconfounded(rows, fitted, recorded(sample)[:, order] * self._of_family(sample, fitted))

    def propensities(self, sample: Sample, fitted: np.ndarray) -> np.ndarray:
        return recorded(sample) * self._of_family(sample, fitted)

    def plain_propensities(self, sample: Sample) -> np.ndarray:
        return self._given_family(sample, self._shares(sample)) * self._of_family(sample, even_propensities(sample))

    def comparable_weights(self, sample: Sample) -> np.ndarray:
        even = even_propensities(sample)
        return sample.weight * (even * self.inverse_weights(sample, self.propensities(sample, even))).sum(0)

    def floors(self, sample: Sample) -> np.ndarray:
        return np.minimum(super().floors(sample), LEAST_CHANCE)

    def reachable(self, sample: Sample, propensities: np.ndarray) -> np.ndarray:
        return propensities >= self.floors(sample)

    def _given_stratum(self, kept: Sample, nuisances: Nuisances, compared: np.ndarray) -> np.ndarray:
        """Each row's chances, given its stratum's counts. `nuisances` are of all rows, of which some are `compared`."""
        rows = nuisances.rows
        x = rows.x.clip(-FARTHEST, FARTHEST)[np.argsort(nuisances.order)[compared]] * prior_scales(rows)
        logits = np.log(nuisances.propensities[:, compared])
        with threadpool_limits(1):
            return conditional_chances(x, logits, kept.arm, kept.weight, self.strata(kept)[0])

    def _shares(self, sample: Sample) -> np.ndarray:
        return stratum_shares(sample.arm, len(sample.arms), sample.weight, self.strata(sample)[0])

    def _given_family(self, sample: Sample, given_stratum: np.ndarray) -> np.ndarray:
        """Where a stratum may lack an arm, the strata that have it stand for all. The others get its overall share."""
        family = self.families(sample)
        of_family = ((family[:, None] == family) @ sample.shares)[:, None]
        is_there = given_stratum > 0
        share_there = (is_there @ sample.weight / sample.weight.sum())[:, None]
        return np.where(is_there, given_stratum * share_there, sample.shares[:, None]) / of_family


class Blocks(WithinClusters):
    """A trial that was randomised within each cluster, so that all of its rows had the same chances."""

    name = "randomised"

    def assumption(self, sample: Sample) -> str:
        return f"the arms were drawn at random within each {quote(sample.roles.unit)}{self._between_families(sample)}"

    def _given_stratum(self, kept: Sample, nuisances: Nuisances, compared: np.ndarray) -> np.ndarray:
        return self._shares(kept)


class DoseWithinClusters(WithinStrata):
    """A cluster has too few rows at any one dose to give chances. The calibrated weights do all the work."""

    def families(self, sample: Sample) -> np.ndarray:
        """Two neighbouring doses are of one family if some cluster's doses vary in the span between them."""
        assert sample.dose is not None
        values = sample.arms.values
        unit = units(sample)
        spans = (sample.dose.clip(low, high) for low, high in pairwise(values))
        return np.cumsum([0, *(not varies_within(unit, span).any() for span in spans)])

    def _controls(self, fitted: np.ndarray) -> np.ndarray:
        """The expected dose, as the position of its group."""
        return np.linspace(-1, 1, len(fitted))[None] @ fitted / fitted.sum(0)


def units(sample: Sample) -> np.ndarray:
    """Each row's cluster, numbered from zero in the order of their hashes."""
    return np.unique(sample.key, return_inverse=True)[1]


def varies_within(unit: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each row, whether the rows of its unit have more than one of these values."""
    first = np.unique(unit, return_index=True)[1]
    return np.bincount(unit, values != values[first][unit])[unit] > 0
