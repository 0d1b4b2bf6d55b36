"""A doubly robust correction of each arm's level, which returns what the prior took from weak confounders."""

from dataclasses import replace

import numpy as np

from ccn_tasks.model.calibration import Calibration
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.law import Law
from ccn_tasks.regression.balancing import chance_differences, unexplained
from ccn_tasks.regression.rows import Rows

NUDGE, MOST = 0.02, 0.5  # on the latent scale
LEAST_CHANCE = 1e-3  # of lasting as long as a row did, so that no one row decides


def target_levels(
    calibration: Calibration, held: Distribution, balance: np.ndarray, means: np.ndarray, rows: Rows
) -> Calibration:
    """Shift each arm until its held-out residuals average zero under the `balance` weights, which are (arms, rows).

    `held` is each row's distribution, before calibration, under the members that never saw it. `means` is each arm's
    average over the balanced rows. A gap that may be noise is closed only in part. The move must also suit the
    outcomes' ranks, so that a few wild values cannot drag an arm's distribution off its other rows. Last, arms that
    differ by no more than luck would give are drawn together.

    A censored time has no mean to match, so the number of events is matched to the hazard that was run.
    """
    unit = rows.y.std()

    def residuals(shift: float) -> np.ndarray:
        """Each outcome less its mean, and its rank less a half."""
        law: Law = replace(calibration, shift=np.full(rows.arms, shift)).of_arm(held.members, rows.arm)
        outcome, y = Distribution(law, held.share), rows.y
        if rows.censored is not None:
            return _censored_residuals(outcome, y, rows.censored)
        return np.stack([(y - outcome.mean()) / unit, (outcome.cdf(y) + outcome.cdf_below(y) - 1) / 2])

    before = residuals(0.0)
    gap = before @ balance.T
    error = np.sqrt(unexplained(before - gap[:, rows.arm], rows) ** 2 @ balance.T**2)
    nudge = NUDGE * (min(1.0, float(np.median(held.members.scale)) * 3) if held.support.body else 1.0)
    slope = (gap - residuals(nudge) @ balance.T) / nudge
    moves = slope > 1e-6
    by_mean, by_rank = np.where(moves, gap, 0) / np.maximum(slope, 1e-6)
    mean_error, rank_error = np.where(moves, error, 0) / np.maximum(slope, 1e-6)
    shift = by_mean**3 / (by_mean**2 + mean_error**2 / 2 + 1e-300)
    shift = np.clip(shift, np.minimum(by_rank - rank_error, 0), np.maximum(by_rank + rank_error, 0))
    if moves[0].all() and rows.censored is None:
        errors = np.where(rank_error > 0, np.minimum(mean_error, rank_error), mean_error) * slope[0]
        shift -= chance_differences((means - rows.y.mean()) / unit + shift * slope[0], errors) / slope[0]
    return replace(calibration, shift=np.clip(shift, -MOST, MOST).round(6))


def _censored_residuals(outcome: Distribution, y: np.ndarray, censored: np.ndarray) -> np.ndarray:
    """The log-rank score and Peto's, each of which averages zero under the true law, whoever is censored."""
    seen = np.isnan(censored)
    time = np.where(seen, y, censored)
    upto = outcome.cdf(time)
    rank = np.where(seen, (upto + outcome.cdf_below(time)) / 2, upto)
    hazard = -np.log(np.maximum(1 - rank, LEAST_CHANCE))
    return np.stack([hazard - seen, rank / 2 + seen * (rank - 1) / 2])
