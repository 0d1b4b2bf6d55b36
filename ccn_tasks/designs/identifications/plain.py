"""The design's textbook estimator, which uses no covariates.

It is the difference in means, weighted by any recorded chances (Hájek). Within clusters it is the mean of the clusters'
own differences, each counted by its size. For a censored time, a mean is the area under Kaplan and Meier's curve.
"""

from dataclasses import replace

import numpy as np

from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.identifications.covariates import Identification, even_propensities
from ccn_tasks.designs.responses.choosing import response_of
from ccn_tasks.intervals import Averager


def plain_scores(sample: Sample, identification: Identification) -> tuple[np.ndarray, Averager]:
    """Return the unadjusted estimator's scores, as (arms, rows), and their `Averager`. Dropout is not corrected."""
    sample = replace(sample, covariates=sample.covariates[[]], weight=sample.weight / sample.counts)
    propensities = identification.plain_propensities(sample)
    nothing = np.zeros(propensities.shape)
    weights = identification.weighting(sample, propensities, even_propensities(sample), nothing, nothing[0]).for_means
    own = identification.inverse_weights(sample, propensities).sum(0)
    y = response_of(sample).pseudo_outcomes(sample, sample.weight * own)
    return mean_scores(sample, weights, y), Averager.of(sample.weight, sample.key)


def mean_scores(sample: Sample, weights: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return scores that average to each arm's weighted mean of `y`, and whose spread gives its standard error.

    `weights` and the result are (arms, rows).
    """
    share = sample.weight / sample.weight.sum()
    weights = weights / (weights @ share)[:, None]
    means = weights @ (share * y)
    influence = weights * (y - means[sample.arm])
    return (means - influence @ share)[:, None] + influence
