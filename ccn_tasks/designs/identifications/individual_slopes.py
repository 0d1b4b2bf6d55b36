"""Choosing the covariates on which each cluster gets a slope of its own: fixed effects with individual slopes.

A covariate may sway the treatment more in just those clusters where it moves the outcome more. Cancelling a cluster's
level leaves that confounding, and cancelling its slope removes it (Wooldridge, 2005). But slopes can cost precision. So
a covariate gets them only if its slope on the treatment varies between clusters, and if they lower the estimated mean
squared error of a linear estimate of the effect. The bias in that error is what a Hausman test shows beyond chance.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr, stdtrit

from ccn_tasks.data.study.clusters import unit_residuals, varies_within
from ccn_tasks.data.study.encodings.encoding import Encoder
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.intervals import SIGNIFICANT
from ccn_tasks.model.learners.ridge import FARTHEST

MOST_CELLS = 10_000_000  # caps the rows that the choice is made on, counted in cells of the features
LEAST_STRATA = 200  # that the choice is made on, if there are as many, whatever their size
MOST_CANDIDATES = 20  # pairs of a feature and a code of the treatment. Those whose slopes vary most clearly are tried
LEAST_GAIN = 1.25  # the factor by which slopes must divide the mean squared error, since that is estimated with noise
LEAST_STARTS = 0.9  # the share of a treatment's changes that must be starts, for it to count as rolled out


def needing_slopes(sample: Sample, stratum: np.ndarray, treatment: np.ndarray) -> list[np.ndarray]:
    """Return the features that need a slope for each stratum. Most studies have none.

    `treatment` is (count, rows): numeric codes of the treatment, less whatever the design expects of them. A roll-out
    gets no slopes, since those on anything that trends would absorb an effect that grows after the start.
    """
    features = standardised_features(sample)
    if not len(features):
        return []
    # Strata are numbered in random order, so the first of them are a random sample.
    strata = np.sum(np.bincount(stratum).cumsum() * len(features) <= MOST_CELLS)
    few = stratum < max(strata, LEAST_STRATA)
    within = _Within(stratum[few], sample.weight[few] / sample.weight[few].mean())
    outcomes = [y[few] for y in sample.outcomes.values()]
    chosen = _selected(within, features[:, few], treatment[:, few], outcomes)
    if chosen and _is_roll_out(sample.covariates[few], stratum[few], sample.treatment_codes[few]):
        return []
    return [features[at].astype(float) for at in chosen]


def standardised_features(sample: Sample) -> np.ndarray:
    """Return the standardised features of every covariate but the cluster, as (features, rows)."""
    covariates = sample.covariates.drop(columns=sample.roles.unit or [], errors="ignore")
    if covariates.empty:
        return np.empty((0, len(sample)))
    encoder = Encoder.learn(covariates)
    return encoder.matrix(encoder.cells(covariates))[0].T.clip(-FARTHEST, FARTHEST)


def _is_roll_out(covariates: pd.DataFrame, stratum: np.ndarray, codes: np.ndarray) -> bool:
    """Return whether, along some covariate such as the year, nearly every stratum's treatment changes once, one way."""
    changing = len(np.unique(stratum[varies_within(stratum, codes)]))
    for _, column in covariates.items():
        period = pd.factorize(column, sort=True)[0]
        order = np.lexsort([codes, period, stratum])
        changes = np.sign(np.diff(codes[order].astype(float))) * (np.diff(stratum[order]) == 0)
        between_periods = changes[np.diff(period[order]) > 0]
        one_way = max(np.sum(between_periods > 0), np.sum(between_periods < 0))
        if min(one_way, changing) >= LEAST_STARTS * np.count_nonzero(changes):
            return True
    return False


def _selected(within: "_Within", features: np.ndarray, treatment: np.ndarray, outcomes: list[np.ndarray]) -> list[int]:
    """Return the positions of the features that gain enough from slopes for some outcome, by forward selection."""
    x = within.demeaned(features)
    surprises = within.residuals(treatment, x)
    pairs = product(range(len(surprises)), range(len(x)))
    tests = sorted((within.p_slopes_vary(surprises[code], x[at]), code, at) for code, at in pairs)
    candidates = [(surprises[code], at) for p, code, at in tests[:MOST_CANDIDATES] if p < SIGNIFICANT]
    # An effect that changes with a feature is no reason for slopes, so it is taken out of the outcomes too.
    shared = [*x, *surprises, *(surprise * x[at] for surprise, at in candidates)]

    chosen: list[int] = []
    while candidates:
        level = SIGNIFICANT / len(candidates) / len(outcomes)
        gains = []
        for y in outcomes:
            known = _Within(within.stratum, within.weight * ~np.isnan(y), list(x[chosen]))
            (residual,) = known.residuals([np.nan_to_num(y)], known.demeaned(shared))
            gains += [(known.gain(residual, surprise, x[at], level), at) for surprise, at in candidates]
        gain, best = max(gains)
        if gain < LEAST_GAIN:
            break
        chosen.append(best)
        candidates = [(surprise, at) for surprise, at in candidates if at != best]
    return chosen


class _Effect(NamedTuple):
    """A regression coefficient within strata."""

    estimate: float
    influence: np.ndarray  # of each stratum, by the jackknife
    freedom: float  # Satterthwaite's degrees of freedom, which are few if a few strata carry the estimate

    def critical(self, level: float) -> float:
        return float(stdtrit(self.freedom, 1 - level / 2))

    @property
    def variance(self) -> float:
        """The variance that the 95% t interval implies, which is large if it rests on few strata."""
        return float(np.sum(self.influence**2) * (self.critical(SIGNIFICANT) / 1.96) ** 2)


@dataclass(frozen=True)
class _Within:
    """Weighted regressions within strata. Each stratum has its own level, and its own slope on each of `slopes`."""

    stratum: np.ndarray
    weight: np.ndarray
    slopes: Sequence[np.ndarray] = ()

    def demeaned(self, values: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        return np.stack([unit_residuals(self.stratum, each, self.weight, self.slopes) for each in values])

    def residuals(self, targets: Sequence[np.ndarray] | np.ndarray, regressors: np.ndarray) -> np.ndarray:
        """Return the residuals of the `targets`, on `regressors` that are demeaned already. Both are (count, rows)."""
        demeaned = self.demeaned(targets)
        weighted = self.weight * regressors
        return demeaned - np.linalg.lstsq(weighted @ regressors.T, weighted @ demeaned.T, rcond=1e-9)[0].T @ regressors

    def p_slopes_vary(self, surprise: np.ndarray, feature: np.ndarray) -> float:
        """Return the p-value of a score test that all strata have the same slope of `surprise` on `feature`."""
        scores = self.weight * surprise * feature
        rows = np.bincount(self.stratum)
        totals, squares, fourths = (np.bincount(self.stratum, scores**power) for power in (1, 2, 4))
        expected = squares * rows / np.maximum(rows - 1, 1)
        error = np.sqrt(2 * np.sum(squares**2 - fourths) + 1e-9)
        return float(ndtr(np.sum(expected - totals**2) / error))

    def gain(self, y: np.ndarray, surprise: np.ndarray, feature: np.ndarray, level: float) -> float:
        """Return the mean squared error of the effect of `surprise` on `y`, over that with slopes on `feature` too."""
        before = self._effect(y, surprise)
        after = replace(self, slopes=[*self.slopes, feature])._effect(y, surprise)
        if after.freedom < 1:
            return 0.0
        by_chance = after.critical(level) * float(np.linalg.norm(before.influence - after.influence))
        squared_bias = max((before.estimate - after.estimate) ** 2 - by_chance**2, 0)
        return (before.variance + squared_bias) / (after.variance + 1e-300)

    def _effect(self, y: np.ndarray, surprise: np.ndarray) -> _Effect:
        y, surprise = self.demeaned([y, surprise])
        scores, information = (np.bincount(self.stratum, self.weight * surprise * each) for each in (y, surprise))
        total = information.sum() + 1e-9
        estimate = scores.sum() / total
        freedom = information.sum() ** 2 / (np.sum(information**2) + 1e-9) - 1
        return _Effect(estimate, (scores - estimate * information) / (total - information), freedom)
