"""Correcting the fit for late entry, which omits everyone who had the event before their follow-up could begin."""

from dataclasses import replace

import numpy as np

from ccn_tasks.designs.responses.follow_up import product_limit, risk_table
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.ridge import FARTHEST, bayesian_ridge

STEPS = 5


def working_times(rows: Rows) -> np.ndarray:
    """Return a regression target to use in place of the times, which late entry biases upwards.

    It is the standardised working response of Cox's model: minus the sum of ridge's log hazard ratio and the
    martingale residual.
    """
    assert rows.entry is not None and rows.censored is not None
    seen = np.isnan(rows.censored)
    x = rows.x.clip(-FARTHEST, FARTHEST)
    score = np.zeros(len(rows))
    for _ in range(STEPS):
        times, endings, exposure = risk_table(rows.y, seen, rows.weight, rows.entry, np.exp(score))
        hazard = np.append(0, np.cumsum(endings / exposure))
        since, until = (hazard[np.searchsorted(times, end, "right")] for end in (rows.entry, rows.y))
        working = score + (seen - np.exp(score) * (until - since)) / seen.mean()
        slopes, intercepts = bayesian_ridge(x, replace(rows, y=working))
        score = (x @ slopes + intercepts[rows.arm]).clip(-FARTHEST, FARTHEST)
    return ((working.mean() - working) / working.std()).astype(np.float32).astype(np.float64)


def without_truncation(rows: Rows) -> Rows:
    """Return the rows weighted by their Kaplan-Meier masses, so that a fit which ignores late entry is unbiased.

    The events share each step's mass, and the rows that were followed longest share what is left.
    """
    assert rows.censored is not None
    seen = np.isnan(rows.censored)
    y = np.where(seen, rows.y, rows.censored)
    times, survival = product_limit(y, seen, rows.weight, rows.entry)
    outlasted = ~seen & (y >= y[seen].max(initial=0))
    step = np.where(outlasted, len(times), np.searchsorted(times, y))
    masses = -np.diff([1.0, *survival, 0.0])
    weight = rows.weight * (seen | outlasted)
    weight = weight * masses[step] / np.maximum(np.bincount(step, weight)[step], 1e-300)
    return replace(rows, weight=weight / weight.mean())
