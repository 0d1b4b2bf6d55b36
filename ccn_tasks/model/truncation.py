"""What a fit does about late entry, which leaves out everyone who had the event before their follow-up could begin."""

from dataclasses import replace

import numpy as np

from ccn_tasks.data.study.follow_up import product_limit, risk_table
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.ridge import FARTHEST, bayesian_ridge

STEPS = 5


def unseen_spans(rows: Rows) -> np.ndarray | None:
    """(2, rows): from the first entry of all to each row's own."""
    return None if rows.entry is None else np.stack([np.full(len(rows), rows.entry.min()), rows.entry])


def working_times(rows: Rows, latent: np.ndarray) -> np.ndarray:
    """What the learners regress. Without late entry it is the `latent` times.

    With it, whatever goes with a late entry would seem to lengthen those. So it is the standardised working response of
    Cox's model: minus the sum of ridge's log hazard ratio and the martingale residual.
    """
    if rows.entry is None or rows.censored is None:
        return latent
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
    """Weighted by Kaplan and Meier's masses, so that a warm start which knows only of censoring finds that curve.

    The events share each step's mass, and the rows that were followed longest share what is left.
    """
    if rows.entry is None or rows.censored is None:
        return rows
    seen = np.isnan(rows.censored)
    y = np.where(seen, rows.y, rows.censored)
    times, survival = product_limit(y, seen, rows.weight, rows.entry)
    outlasted = ~seen & (y >= y[seen].max(initial=0))
    step = np.where(outlasted, len(times), np.searchsorted(times, y))
    masses = -np.diff([1.0, *survival, 0.0])
    weight = rows.weight * (seen | outlasted)
    weight = weight * masses[step] / np.maximum(np.bincount(step, weight)[step], 1e-300)
    return replace(rows, weight=weight / weight.mean())
