"""A small tanh network for the location, fitted by Gauss-Newton steps under priors that the evidence sets.

This is MacKay's scheme. The curvature says how many weights of a group the rows determine, and so how strong that
group's prior should be. Each covariate is a group, so those that do not matter fade. So are the arms' own outputs, so
effects vary only as much as the rows show. The constants were chosen on the development seeds of the benchmarks.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from ccn_tasks.regression.noise import Noise
from ccn_tasks.regression.rows import Rows

UNITS, STEPS = 12, 24
FREE_STEPS = 6  # the priors wait this long, or units would fade before they found a use
MOST_WEIGHTS, MOST_WORK = 720, 4e9  # the work of a step is rows * weights ** 2
GUIDED = 0.9  # the part of the first prior's variance that is shared out by relevance, and not evenly
LEAST_VARIANCE = 0.5  # of a unit's input: with less, units turn straight and never bend again
UNIT_DECAY = 2.0  # times what the evidence asks, since a unit fits noise through its inner weights too
IMAGINED = 5.0  # normal rows in each component of the noise
POOLED = 1.5  # weights' worth of pull on the prior of a unit's output, towards that of all the units


def most_columns(arms: int) -> int:
    return (MOST_WEIGHTS - UNITS - (1 + arms) * (UNITS + 1)) // (UNITS + 1 + arms)


@dataclass(frozen=True)
class Posterior:
    """The vectors are flat. `parts` gives them their shapes."""

    columns: np.ndarray
    mode: np.ndarray
    precision: np.ndarray  # of the prior
    spread: np.ndarray  # of each weight, with the others held still

    def predict(self, x: np.ndarray, design: np.ndarray) -> np.ndarray:
        return _forward(self.mode, _inputs(x, self.columns), design)[0]


def parts(flat: np.ndarray, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Views: the inner weights (units, columns + 1), and the outer (1 + arms, units + columns + 1)."""
    inner, outer = np.split(flat, [UNITS * (columns + 1)])
    return inner.reshape(UNITS, -1), outer.reshape(-1, UNITS + columns + 1)


def fit(
    rows: Rows, target: np.ndarray, spread: np.ndarray, relevance: np.ndarray, *, seed: int, steps: int
) -> Posterior:
    """`spread` guesses each row's noise, up to a factor. `relevance` guesses each column's part, and picks columns."""
    columns = np.sort(np.argsort(-relevance, kind="stable")[: most_columns(rows.arms)])
    weights, precision = _start(relevance[columns], rows.arms, np.random.default_rng(seed))
    size, used = len(weights), slice(int(MOST_WORK / len(weights) ** 2))
    rows, target, spread = rows[used], target[used], spread[used] / np.median(spread)
    x, design = _inputs(rows.x, columns), rows.design
    groups = [own for own in rows.indicators > 0 if own.any()]
    noises = [_first_noise((target / spread)[own]) for own in groups]
    jacobian, damping, leverage = np.empty((size, len(rows)), np.float32), 10.0, 0.0
    by_inner, by_outer = np.split(jacobian, [UNITS * len(x)])

    for step in range(steps):
        guess, read, slope = _forward(weights, x, design)
        residual, root = (target - guess) / spread, np.empty(len(rows), np.float32)
        for at, own in enumerate(groups):
            larger = residual[own] / (1 - leverage) ** 0.7  # as new rows' residuals would be
            variance = np.pi / 2 * np.abs(larger).mean() ** 2 + 1e-7
            noises[at] = noises[at].refitted(larger, np.ones(1), steps=6, imagined=IMAGINED, variance=variance)
            residual[own], information = noises[at].working(residual[own])
            root[own] = np.sqrt(information * rows.weight[own]) / spread[own]
        np.multiply((slope * root)[:, None], x, by_inner.reshape(UNITS, len(x), -1))
        np.multiply((design * root)[:, None], read, by_outer.reshape(len(design), len(read), -1))
        residual, curvature = (residual * spread * root).astype(np.float32), (jacobian @ jacobian.T).astype(float)
        # In single precision the product may fall just short of positive.
        np.fill_diagonal(curvature, curvature.diagonal() * (1 + 1e-4) + precision)
        gradient, cost = jacobian @ residual - precision * weights, residual @ residual + precision @ weights**2
        for _ in range(8):
            moved = weights + linalg.cho_solve(linalg.cho_factor(curvature + damping * np.eye(size)), gradient)
            left = residual + (guess - _forward(moved, x, design)[0]) * root
            if left @ left + precision @ moved**2 < cost:
                weights, damping = moved, damping / 3
                break
            damping *= 4
        if step >= FREE_STEPS and step % 2 == 0:
            inverse_root = linalg.lapack.dtrtri(linalg.cholesky(curvature))[0]
            determined = np.maximum(1 - precision * (inverse_root**2).sum(1), 0)
            leverage = min(determined.sum() / len(rows), 0.5)
            precision = np.sqrt(precision * _wanted(precision, determined, weights**2, len(columns))).clip(0.1, 1e6)
    return Posterior(columns, weights, precision, curvature.diagonal() ** -0.5)


def _start(relevance: np.ndarray, arms: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The first weights, and the precision of the first prior."""
    count = len(relevance)
    variance = (1 - GUIDED) / count + GUIDED * (relevance + 1e-12) / (relevance + 1e-12).sum()
    inner = rng.normal(0, np.sqrt([*variance, 0.25]), (UNITS, count + 1))
    outer = np.pad(rng.normal(0, 0.05, (1 + arms, UNITS)), ((0, 0), (0, count + 1)))
    shared, own = ([size * UNITS] * UNITS + [4.0 * count] * count + [0.1] for size in (2.0, 4.0))
    return np.append(inner, outer), np.array([*(1 / variance), 1.0] * UNITS + shared + own * arms)


def _first_noise(residual: np.ndarray) -> Noise:
    """Three normals. Under their likelihood a heavy tail counts for little, and a sharp edge for much."""
    chance, centre, scale = np.array([[0.3, 0.5, 0.2], [-0.5, 0.0, 0.75], [1.0, 1.0, 1.5]])[..., None]
    spread = np.abs(residual).mean() + 1e-4
    return Noise(chance, spread * centre, spread * scale)


def _inputs(x: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.vstack([x.T[columns], np.ones(len(x), np.float32)])


def _forward(weights: np.ndarray, x: np.ndarray, design: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The location, what the outer weights read, and the location's slope in each unit's input."""
    inner, outer = parts(weights.astype(np.float32), len(x) - 1)
    units = np.tanh(inner @ x)
    read, own = np.vstack([units, x]), outer.T @ design
    return (read * own).sum(0), read, own[:UNITS] * (1 - units * units)


def _wanted(precision: np.ndarray, determined: np.ndarray, squares: np.ndarray, columns: int) -> np.ndarray:
    """For each group, the number of its weights that the rows determine, over their squared size."""
    wanted = precision.copy()
    inner, outer = parts(np.arange(len(wanted)), columns)
    inner = inner[:, :-1]
    # Each covariate is charged one weight more, which tips the weakest out.
    by_column = (determined[inner].sum(0) + 1) / (squares[inner].sum(0) + 1e-9)
    wanted[inner] = (by_column * min(1, (1 / by_column).sum() / LEAST_VARIANCE)).clip(1)
    for heads in (outer[:1], outer[1:]):
        units, slopes = heads[:, :UNITS], heads[:, UNITS:-1]
        wanted[slopes] = (determined[slopes].sum() + 1e-3) / (squares[slopes].sum() + 1e-9)
        typical = (squares[units].sum() + 1e-9) / (UNIT_DECAY * (determined[units].sum() + 1e-3))
        wanted[units] = (UNIT_DECAY * determined[units] + POOLED) / (squares[units] + POOLED * typical)
    return wanted
