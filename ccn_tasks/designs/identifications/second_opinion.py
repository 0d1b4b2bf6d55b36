"""Where the design was not stated: whether comparing within clusters and comparing by covariates give one answer.

It is a test in the manner of Hausman (1978), of two doubly robust estimates that share a quick model of the outcome.
"""

from typing import TypedDict

import numpy as np

from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.identifications.covariates import Identification
from ccn_tasks.designs.identifications.plain import mean_scores
from ccn_tasks.designs.identifications.within import WithinStrata
from ccn_tasks.designs.nuisances import Nuisances
from ccn_tasks.designs.responses.choosing import response_of
from ccn_tasks.intervals import Averager, Interval

LEVEL = 0.01  # the share of studies in which both are right and they are said to differ
LEAST_CLUSTERS = 8  # within which the treatment varies


class Disagreement(TypedDict):
    """The effect of the arm for which the two differ most, by each."""

    unit: str
    arm: str
    against: str
    within: Interval
    observational: Interval


def disagreement(sample: Sample, within: WithinStrata, nuisances: Nuisances) -> Disagreement | None:
    """For a sample of one outcome, with all its clusters. None if the two agree, or if too few clusters could tell."""
    compared = within.compared_rows(sample)
    if len(np.unique(sample.key[compared])) < LEAST_CLUSTERS:
        return None
    response = response_of(sample)
    y = response.pseudo_outcomes(sample, sample.weight)
    residual = y - nuisances.prognosis(y)
    fitted = nuisances.propensities
    kept = within.prepared(sample, nuisances)
    weighting = within.weighting(kept, within.propensities(kept, fitted[:, compared]), fitted[:, compared])
    inside = mean_scores(kept, weighting.for_means, residual[compared])
    across = mean_scores(sample, Identification().weighting(sample, fitted, fitted).for_means, residual)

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
