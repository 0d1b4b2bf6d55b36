"""Where the design was not stated: whether comparing within clusters and comparing by covariates give one answer.

It is a test in the manner of Hausman (1978), of two doubly robust estimates that share a quick model of the outcome.
"""

from typing import TypedDict

import numpy as np

from ccn_tasks.data.study.clusters import varies_within
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.identifications.covariates import Identification
from ccn_tasks.designs.identifications.fixed_effects import FixedEffects, units
from ccn_tasks.designs.identifications.plain import mean_scores
from ccn_tasks.designs.nuisances import Nuisances
from ccn_tasks.designs.responses.choosing import response_of
from ccn_tasks.intervals import Averager, Interval

LEVEL = 0.01  # the test's significance level
LEAST_CLUSTERS = 8  # the fewest clusters with varying treatment that the test needs


class Disagreement(TypedDict):
    """The within-cluster and the observational estimate of one effect, for the arm on which they differ most."""

    unit: str
    arm: str
    against: str
    within: Interval
    observational: Interval


def disagreement(sample: Sample, within: FixedEffects, kept: Sample, nuisances: Nuisances) -> Disagreement | None:
    """Test the within-cluster effects against the covariate-adjusted ones, and return the clearest disagreement.

    Return None if they agree, or if the treatment varies in too few clusters. `sample` has one outcome and all its
    clusters, and `kept` is what `within.prepared` made of it.
    """
    if len(np.unique(sample.key[varies_within(units(sample), sample.treatment_codes)])) < LEAST_CLUSTERS:
        return None
    compared = within.covered_rows(sample)
    response = response_of(sample)
    y = response.pseudo_outcomes(sample, sample.weight)
    prognosis = nuisances.prognosis(y)
    residual = y - prognosis
    fitted = nuisances.propensities
    means = np.broadcast_to(prognosis, fitted.shape)
    propensities = within.propensities(kept, fitted[:, compared])
    weighting = within.weighting(kept, propensities, fitted[:, compared], means[:, compared], residual[compared])
    inside = mean_scores(kept, weighting.for_means, residual[compared])
    by_covariates = Identification().weighting(sample, fitted, fitted, means, residual)
    across = mean_scores(sample, by_covariates.for_means, residual)

    average = Averager.of(sample.weight, sample.key)
    base = sample.arms.reference or 0
    tests = []
    for arm in sorted(set(range(len(sample.arms))) - {base}):
        effects = inside[arm] - inside[base], across[arm] - across[base]
        first, second = average[compared].interval(effects[0]), average.interval(effects[1])
        gap = -effects[1] + first["estimate"]
        gap[compared] += (effects[0] - first["estimate"]) / average.mean(compared)
        tests.append((average.p_either_way(average.mean(gap), average.error(gap)), arm, first, second))
    p, arm, first, second = min(tests)
    if p * len(tests) >= LEVEL:
        return None
    names = sample.arms.names
    return Disagreement(
        unit=str(sample.roles.unit), arm=names[arm], against=names[base], within=first, observational=second
    )
