"""The within (fixed-effects) estimator, as a correction to a fit whose rows belong to units such as firms."""

from typing import NamedTuple

import numpy as np

from ccn_tasks.arrays import NUMPY
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.features.units import Panel
from ccn_tasks.model.learners.ridge import bayesian_ridge
from ccn_tasks.model.link import Link
from ccn_tasks.model.stacks.effect import LEEWAY

LOG_STEPS = 8  # of iteratively reweighted least squares


class Moves(NamedTuple):
    """The corrections that `within_regression` finds, on the link scale: two sets of coefficients and an intercept."""

    free: np.ndarray  # the coefficients of the free regressors
    shrunk: np.ndarray
    level: float  # the intercept of the average unit


def within_regression(
    rows: Rows,
    fitted: np.ndarray,
    panel: Panel,
    link: Link,
    free: np.ndarray,
    shrunk: np.ndarray | None = None,
    controls: np.ndarray | None = None,
) -> Moves:
    """Regress the residuals of `fitted` on these regressors, each (count, rows), with a fixed effect for each unit.

    The coefficients of the `free` regressors are soft-thresholded by `LEEWAY` standard errors, and those of the
    `shrunk` ones get a ridge penalty. Those of the `controls` are not returned. Under the log link a unit's effect is a
    factor, as in Poisson regression with fixed effects.
    """
    shrunk, controls = (free[:0] if each is None else each for each in (shrunk, controls))
    regressors = np.vstack([free, shrunk])
    moves = np.zeros(len(regressors))
    for _ in range(LOG_STEPS if link.kind == "log" else 1):
        if link.kind == "log":
            mean = fitted * np.exp(moves @ regressors)
            excess = rows.y / mean - 1
            mean *= np.maximum(1 + excess - panel.demeaned(excess, rows.weight * mean), 1e-6)
            slope, weight, working = np.ones(len(rows)), rows.weight * mean, moves @ regressors + rows.y / mean - 1
        else:
            slope, weight, working = link.slope(fitted), rows.weight, rows.y - fitted
        columns = [working, *(slope * free), *controls, *(slope * shrunk)]
        within = np.column_stack([panel.demeaned(each, weight) for each in columns])
        moves, errors = _solved(within, len(free), len(shrunk), rows.with_target(working, weight / weight.mean()))
    moves[: len(free)] -= moves[: len(free)].clip(-LEEWAY * errors, LEEWAY * errors)
    return Moves(moves[: len(free)], moves[len(free) :], _level(rows, fitted, moves @ regressors, link))


def as_seen(rows: Rows, mean: np.ndarray, e: np.ndarray, panel: Panel, link: Link) -> tuple[np.ndarray, float]:
    """Add to the fitted means the part of the units' levels and slopes that is correlated with the treatment.

    Return those means, and a term to add to the log noise. Trained around these means, g cannot mistake that part for
    an effect. A new unit's fixed effect is unknown, so the term puts that part's variance back.
    """
    # A unit's level and slopes show in how far its treatments are from the expected ones.
    own_slopes = [panel.along_slopes(each, rows.weight) for each in (rows.design[1:] - e)[1:]]
    basis = np.vstack([rows.design[1:], e[1:], *own_slopes])
    slope = link.slope(mean)
    moves = np.linalg.lstsq(
        (basis * rows.weight) @ (basis * slope).T, basis @ (rows.weight * (rows.y - mean)), rcond=1e-6
    )[0]
    seen = link.moved(mean, moves @ basis)
    noise = np.average((rows.y - seen) ** 2, weights=rows.weight) / np.mean(link.slope(seen) ** 2)
    return seen, 0.5 * float(np.log1p(np.var(link(NUMPY, seen) - link(NUMPY, mean)) / (noise + 1e-12)))


def _solved(columns: np.ndarray, free: int, shrunk: int, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Solve the weighted regression, and return the free and shrunk coefficients and the free ones' standard errors.

    `columns` holds the target, and then the free regressors, the controls and the shrunk regressors.
    """
    target, fixed, ridged = np.split(columns, [1, columns.shape[1] - shrunk], 1)
    weighted = fixed.T * rows.weight
    projection = np.linalg.pinv(weighted @ fixed, rtol=1e-9, hermitian=True) @ weighted
    slopes = np.zeros(shrunk)
    if shrunk:
        left, others = (each - fixed @ (projection @ each) for each in (target, ridged))
        slopes = bayesian_ridge(others, rows.with_target(left[:, 0]))[0]
    residual = target[:, 0] - ridged @ slopes
    coefficients = projection @ residual
    errors = np.linalg.norm(projection * (residual - fixed @ coefficients), axis=1)
    return np.append(coefficients[:free], slopes), errors[:free]


def _level(rows: Rows, fitted: np.ndarray, moves: np.ndarray, link: Link) -> float:
    if link.kind == "log":
        return float(np.log(np.average(rows.y / (fitted * np.exp(moves)), weights=rows.weight)))
    slope = link.slope(fitted)
    return float(rows.weight @ (rows.y - fitted - slope * moves) / (rows.weight @ slope))
