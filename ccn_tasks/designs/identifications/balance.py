"""A covariate balance test for a declared trial: no covariate may be associated with the treatment beyond chance.

Each feature gets a score test, at the level at which the treatment was drawn and given any blocks, strata or recorded
propensities, as in Hansen and Bowers (2008). Bonferroni's rule allows for the number of tests.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ccn_tasks.data.study.clusters import unit_means
from ccn_tasks.errors import InputError, listing

FALSE_ALARMS = 0.003  # the largest share of properly randomised trials that may be refused
MOST_LEVELS = 30  # the most levels of a column that are tested one by one
BINS = 20  # for a numeric stratifying column with more than MOST_LEVELS values
SWEEPS = 10  # of alternating projections, where there are several kinds of stratum


class Draws(NamedTuple):
    """One level of randomisation, such as of rows or of clusters: what was drawn, for which units, in which strata."""

    treatment: np.ndarray  # (count, rows): numeric codes of the treatment, independent of covariates given the strata
    unit: np.ndarray  # each row's unit, numbered from zero. A unit's rows were randomised together
    strata: Sequence[np.ndarray]  # each row's stratum, for each kind of stratum


def check(covariates: pd.DataFrame, levels: Sequence[Draws], cluster: np.ndarray) -> None:
    """Raise InputError, naming the covariates, if any is significantly imbalanced at any level of randomisation.

    `cluster` numbers each row's cluster from zero. A unit of randomisation lies within one cluster.
    """
    tests = [_Test(draws, cluster) for draws in levels]
    scores = {
        name: np.concatenate([[0.0], *(test(feature) for feature in _features(column) for test in tests)])
        for name, column in covariates.items()
    }
    critical = -ndtri(FALSE_ALARMS / 2 / max(sum(len(each) - 1 for each in scores.values()), 1))
    worst = pd.Series({name: each.max() for name, each in scores.items()}, dtype=float).sort_values(ascending=False)
    if names := list(worst.index[worst > critical]):
        raise InputError(
            "In a randomised trial no covariate goes with the treatment, but these do, by far more than chance: "
            f"{listing(names, 5)}. If a column was measured after the treatment, leave it out with --ignore. If the "
            "chances differed between strata, name the column that they follow with --allow, give the chances with "
            "--propensity, or, if the strata are many blocks, name them with --cluster (in a study file or in Python: "
            "ignore, allow, propensity, cluster). If whole groups of rows were drawn together, name them with "
            "--cluster. If the treatment was not drawn at random, use --design observational."
        )


def as_strata(column: pd.Series) -> np.ndarray:
    """Return each row's stratum, numbered from zero: its value, or its quantile bin for a many-valued number."""
    if column.dtype != "category" and column.nunique() > MOST_LEVELS:
        column = np.ceil(BINS * column.rank(pct=True))
    return pd.factorize(column, use_na_sentinel=False)[0]


def _features(column: pd.Series) -> Iterator[np.ndarray]:
    """Yield a column's features to test: a number's ranks, indicators of common values, and a missingness flag."""
    values = column.value_counts().index
    if column.dtype != "category" and len(values) > 2:
        yield column.rank(pct=True).fillna(0.5).to_numpy()
    if column.dtype == "category" or len(values) <= MOST_LEVELS:
        yield from ((column == value).to_numpy(float) for value in values[: 1 if len(values) == 2 else MOST_LEVELS])
    if column.isna().any():
        yield column.isna().to_numpy(float)


class _Test:
    """A score test of balance. Call it on a feature to get an absolute z score for each code of the treatment."""

    def __init__(self, draws: Draws, cluster: np.ndarray) -> None:
        self.unit = draws.unit
        self.cluster = cluster[np.unique(draws.unit, return_index=True)[1]]  # of each unit
        self.weight = 1 / np.bincount(draws.unit)[draws.unit]  # each unit counts once
        self.strata = [*draws.strata] or [np.zeros_like(draws.unit)]
        self.treatment = np.stack([self._by_unit(each) for each in draws.treatment])
        information = np.stack([np.bincount(self.cluster, each**2) for each in self.treatment])
        self.share = information / np.maximum(information.sum(1, keepdims=True), 1e-300)  # (codes, clusters)
        # Taking out the mean of a stratum of n units leaves (n - 1) / n of the variance.
        sizes = np.stack([np.bincount(each, self.weight)[each] for each in self.strata])
        self.restored = np.bincount(self.unit, self.weight * np.prod(sizes / np.maximum(sizes - 1, 1), 0))

    def __call__(self, feature: np.ndarray) -> np.ndarray:
        """Return the feature's absolute z scores, using the largest of three variances, since each can be too small."""
        centred = self._by_unit(feature)
        squares = self.restored * centred**2
        robust = self.treatment**2 @ squares
        pooled = (self.treatment**2).mean(1) * squares.sum()
        between = self._between_clusters(centred)
        return np.abs(self.treatment @ centred) / np.sqrt(np.max([robust, pooled, between], 0) + 1e-9)

    def _between_clusters(self, centred: np.ndarray) -> np.ndarray:
        """Return the score's cluster-robust variance, which holds if a school's classes were drawn, not its pupils."""
        scores = np.stack([np.bincount(self.cluster, each * centred) for each in self.treatment])
        departures = scores - self.share * scores.sum(1, keepdims=True)
        return (departures**2 / np.maximum(1 - self.share, 1e-9)).sum(1)

    def _by_unit(self, values: np.ndarray) -> np.ndarray:
        for stratum in self.strata * (1 if len(self.strata) == 1 else SWEEPS):
            values = values - unit_means(stratum, values, self.weight)
        return np.bincount(self.unit, self.weight * values)
