"""Finding a panel's periods among its covariates, so that they get fixed effects too: two-way fixed effects.

A year may move the treatment and the outcome of all clusters at once, by a jump that follows no trend. A model that
reads the year as a number smooths over such jumps, and takes what is left of them for an effect.
"""

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from ccn_tasks.data.study.clusters import BY_CHANCE, within_residuals
from ccn_tasks.data.study.sample import Sample

MOST_KINDS = 2  # of period, such as the week and the weekday. Each adds to the time of every within transformation
LEAST_ROWS = 5  # to a period, on average. Each period's effect costs the information of one row


def needing_effects(sample: Sample, stratum: np.ndarray, basis: np.ndarray) -> list[np.ndarray]:
    """Return each row's period, as one array for each kind of period that the treatment follows. Often there is none.

    Any covariate counts whose values move the treatment of all strata together, and the clearest is taken first.
    `basis` is from `Treatment.basis`. A covariate that determines some comparison of treatments is passed over, since
    nothing would be left to estimate that comparison from.
    """
    weight = sample.weight / sample.weight.mean()
    codes = (pd.factorize(column, use_na_sentinel=False)[0] for _, column in sample.covariates.items())
    # A covariate of two values has no jumps that a model could smooth over.
    candidates = [each for each in codes if 2 < each.max() + 1 <= len(sample) / LEAST_ROWS]

    def left_by(periods: list[np.ndarray]) -> np.ndarray:
        return np.stack([within_residuals([*periods, stratum], each, weight) for each in basis])

    chosen: list[np.ndarray] = []
    left = left_by(chosen)
    while candidates and len(chosen) < MOST_KINDS:
        evidence = [_evidence(period, stratum, weight * left) for period in candidates]
        if max(evidence) <= 0:
            break
        clearest = candidates.pop(int(np.argmax(evidence)))
        then_left = left_by([*chosen, clearest])
        if _rank(then_left) == _rank(left):
            chosen.append(clearest)
            left = then_left
    return chosen


def _evidence(period: np.ndarray, stratum: np.ndarray, residuals: np.ndarray) -> float:
    """Return the z-score of a chi-squared test that the `residuals` share period effects, or zero if not significant.

    They are (count, rows), and the clearest counts. The rows of one stratum in one period are one piece of evidence,
    since they often have the same treatment.
    """
    periods = period.max() + 1
    cell, cells = pd.factorize(stratum.astype(np.int64) * periods + period)
    of_cell = cells % periods
    cells_in = np.bincount(of_cell)
    is_shared = cells_in > 1

    def chi_squared(totals: np.ndarray) -> float:
        # The pooled variance is a floor, since a period in which a rare treatment never occurs shows almost none.
        variance = np.maximum(np.bincount(of_cell, totals**2), cells_in * np.mean(totals**2)) + 1e-9
        return float(np.sum(is_shared * np.bincount(of_cell, totals) ** 2 / variance))

    statistic = max(chi_squared(np.bincount(cell, each)) for each in residuals)
    freedom = max(is_shared.sum(), 1)
    if chdtrc(freedom, statistic) >= BY_CHANCE:
        return 0.0
    return float((statistic - freedom) / np.sqrt(2 * freedom))


def _rank(residuals: np.ndarray) -> int:
    return int(np.linalg.matrix_rank(residuals @ residuals.T / residuals.shape[1], tol=1e-9))
