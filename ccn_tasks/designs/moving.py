"""Moving an observed outcome from one predicted distribution to another, such as that of a nearby dose or period."""

import numpy as np

from ccn_tasks.arrays import NUMPY
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.scores import pit

FARTHEST = 1e-6  # an outcome in a tail of less than this probability keeps its distance beyond that quantile


def moved(
    y: np.ndarray, before: Distribution, after: Distribution, rng: np.random.Generator, *, keep_levels: bool
) -> np.ndarray:
    """Return the outcomes at the rank in `after` that they have in `before`. A missing one stays missing.

    With `keep_levels`, a continuous outcome moves by the change in the mean, so that it keeps its residual. The model
    says nothing of times past the horizon, so a censored time is multiplied by one factor for each row, as in an
    accelerated failure time model. Its event flag then still holds.
    """
    known = ~np.isnan(y)
    seen = y[known]
    before = before[known]
    after = after[known]
    result = y.copy()
    if before.support.horizon is not None:
        result[known] = _accelerated(seen, before, after, rng)
    elif keep_levels and before.support.body:
        result[known] = _shifted(seen, before, after, rng)
    else:
        rank = pit(before, seen, rng)
        level = rank.clip(FARTHEST, 1 - FARTHEST)
        beyond = np.where((rank == level) | (not before.support.body), 0.0, seen - before.quantile(level))
        result[known] = after.quantile(level) + beyond
    return result


def _shifted(y: np.ndarray, before: Distribution, after: Distribution, rng: np.random.Generator) -> np.ndarray:
    """Return `y` moved by the change in mean (a ratio on a log scale), within the support and rounded to its step."""
    support = before.support
    shifted = y * after.mean() / before.mean() if support.log else y + after.mean() - before.mean()
    return np.clip(_rounded(shifted, support.step, rng), support.low, None if support.log else support.high)


def _accelerated(y: np.ndarray, before: Distribution, after: Distribution, rng: np.random.Generator) -> np.ndarray:
    """Return the times scaled by the ratio of `after`'s quantile to `before`'s, at a level within the follow-up."""
    support = before.support
    at_once, by_horizon = (np.stack([each.cdf(time) for each in (before, after)]) for time in (0.0, support.end))
    level = np.clip((at_once.max(0) + by_horizon.min(0)) / 2, FARTHEST, 1 - FARTHEST)
    first, second = (
        support.outcome(NUMPY, each.law.latent_quantile(_of_body(each, level))[0]) for each in (before, after)
    )
    return _rounded(y * second / first, support.step, rng)


def _of_body(outcome: Distribution, level: np.ndarray) -> np.ndarray:
    """Convert a quantile level of a time to the level within its continuous part, as (1, rows)."""
    return (level - outcome.cdf(0.0)) / np.maximum(outcome.law.probability_below(None), 1e-30)


def _rounded(y: np.ndarray, step: float | None, rng: np.random.Generator) -> np.ndarray:
    return step * np.floor(y / step + rng.random(len(y))) if step else y
