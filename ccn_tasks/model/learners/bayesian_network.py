"""A small tanh network with automatic relevance determination, by the evidence framework of MacKay (1992).

The loss's curvature says how many weights of a group the data determine, and so how strong that group's prior should
be. Each feature's weights are a group, so irrelevant features drop out. The arms' own output weights are groups too, so
effects vary only as much as the data show.
"""

from dataclasses import dataclass

import numpy as np

from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.base import FoldLearner, Regression, most_relevant, noise_variance, under_each_arm
from ccn_tasks.model.learners.gauss_newton import GaussNewton
from ccn_tasks.model.learners.terms import Units
from ccn_tasks.model.normal_mixture import NormalMixture

UNITS = 12
TARGET_SD = 1.3  # on the scale of the first prior
PLAIN_STEPS = 3  # of least squares, or the noise's mixture would take a small group's large effect for outliers
FREE_STEPS = 6  # the priors wait this long, or units would fade before they found a use
MOST_WEIGHTS = 640
MOST_ROWS = 10_000
GUIDED = 0.9  # the part of the first prior's variance that is shared out by relevance, and not evenly
LEAST_VARIANCE = 0.5  # of a unit's input: with less, units become linear and stay so
UNIT_DECAY = 2.0  # times what the evidence asks, since a unit fits noise through its inner weights too
POOLED = 1.5  # weights' worth of pull on the prior of a unit's output, towards that of all the units
PRIOR_ROWS = 5.0  # in each component of the noise


@dataclass(frozen=True)
class BayesianNetwork(FoldLearner):
    """A Bayesian neural network, for smooth nonlinear effects. Its tanh units level off where an arm has no rows.

    The noise is a mixture of normals, so that a heavy tail counts for little and a sharp edge for much.
    """

    steps: int = 24

    def fit(self, rows: Rows, relevance: np.ndarray) -> Regression:
        rows = rows.head(MOST_ROWS)
        design = rows.design
        heads = len(design)
        columns = most_relevant(relevance, (MOST_WEIGHTS - UNITS - heads * (UNITS + 1)) // (UNITS + heads))
        centre = rows.y.mean()
        unit = rows.y.std() / TARGET_SD + 1e-12
        target = (rows.y - centre) / unit
        x = _inputs(rows.x, columns)

        rng = np.random.default_rng(rows.seed)
        start, precision = _start(np.sqrt(relevance[columns]), heads, rng)
        solver = GaussNewton(start)
        noise = _Noise(rows, target)
        jacobian = np.empty((len(start), len(rows)), np.float32)
        by_inner, by_outer = np.split(jacobian, [UNITS * len(x)])
        leverage = 0.0
        for step in range(self.steps):
            fitted, read, slope = _forward(solver.weights, x, design)
            residual, root = noise.working(target - fitted, leverage)
            if step < PLAIN_STEPS:
                residual = target - fitted
                root = np.sqrt(rows.weight / noise_variance(residual, rows.weight), dtype=np.float32)
            np.multiply((slope * root)[:, None], x, by_inner.reshape(UNITS, len(x), -1))
            np.multiply((design * root)[:, None], read, by_outer.reshape(heads, len(read), -1))

            def residual_at(
                weights: np.ndarray, aim: np.ndarray = fitted + residual, root: np.ndarray = root
            ) -> np.ndarray:
                return (aim - _forward(weights, x, design)[0]) * root

            solver.step(jacobian, residual * root, precision, residual_at)
            if step >= FREE_STEPS and step % 2 == 0:
                determined = np.maximum(1 - precision * solver.variances(), 0)
                leverage = min(determined.sum() / len(rows), 0.5)
                wanted = _wanted(precision, determined, solver.weights**2, len(columns))
                precision = np.sqrt(precision * wanted).clip(0.1, 1e6)

        inner, outer = _layers(solver.weights, len(columns))
        readout = unit * under_each_arm(rows.arms) @ outer
        slopes = np.zeros((UNITS, rows.x.shape[1]))
        slopes[:, columns] = inner[:, :-1]

        def predict(new: np.ndarray) -> np.ndarray:
            inputs = _inputs(new, columns)
            return centre + readout @ np.vstack([np.tanh(inner @ inputs), inputs])

        return Regression(predict, units=Units(slopes, inner[:, -1:], np.empty((0, 1))))


class _Noise:
    """A mixture of normals for each arm's residuals, refitted at each step. A binary target gets a single normal."""

    def __init__(self, rows: Rows, target: np.ndarray) -> None:
        self._weight = rows.weight
        self._arms = [own for own in rows.indicators > 0 if own.any()]
        shape = [[1.0], [0.0], [1.0]] if rows.binary else [[0.3, 0.5, 0.2], [-0.5, 0.0, 0.75], [1.0, 1.0, 1.5]]
        chance, centre, scale = np.array(shape)[..., None]
        spreads = [np.abs(target[own]).mean() + 1e-4 for own in self._arms]
        self._mixtures = [NormalMixture(chance, spread * centre, spread * scale) for spread in spreads]

    def working(self, residual: np.ndarray, leverage: float) -> tuple[np.ndarray, np.ndarray]:
        """Refit the mixtures, and return an EM step's working residuals and the square roots of their precisions."""
        working = np.empty_like(residual)
        root = np.empty(len(residual), np.float32)
        for at, own in enumerate(self._arms):
            larger = residual[own] / (1 - leverage) ** 0.7  # as new rows' residuals would be
            variance = np.pi / 2 * np.abs(larger).mean() ** 2 + 1e-7
            weight = self._weight[own]
            mixture = self._mixtures[at].refitted(larger, weight, steps=4, prior_rows=PRIOR_ROWS, variance=variance)
            self._mixtures[at] = mixture
            working[own], information = mixture.working(residual[own])
            root[own] = np.sqrt(information * weight)
        return working, root


def _layers(flat: np.ndarray, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Split flat weights into views of the inner (units, columns + 1) and outer (heads, units + columns + 1) layers."""
    inner, outer = np.split(flat, [UNITS * (columns + 1)])
    return inner.reshape(UNITS, -1), outer.reshape(-1, UNITS + columns + 1)


def _start(relevance: np.ndarray, heads: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the random initial weights as a flat vector, and the initial prior precision of each."""
    count = len(relevance)
    variance = (1 - GUIDED) / count + GUIDED * relevance / relevance.sum()
    inner = rng.normal(0, np.sqrt([*variance, 0.25]), (UNITS, count + 1))
    outer = np.pad(rng.normal(0, 0.05, (heads, UNITS)), ((0, 0), (0, count + 1)))
    shared, own = ([size * UNITS] * UNITS + [4.0 * count] * count + [0.1] for size in (2.0, 4.0))
    return np.append(inner, outer), np.array([*(1 / variance), 1.0] * UNITS + shared + own * (heads - 1))


def _inputs(x: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.vstack([x.T[columns], np.ones(len(x), np.float32)])


def _forward(weights: np.ndarray, x: np.ndarray, design: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the fitted values, the output layer's inputs, and the fit's derivative in each hidden unit's input."""
    inner, outer = _layers(weights.astype(np.float32), len(x) - 1)
    units = np.tanh(inner @ x)
    read = np.vstack([units, x])
    own = outer.T @ design
    return (read * own).sum(0), read, own[:UNITS] * (1 - units * units)


def _wanted(precision: np.ndarray, determined: np.ndarray, squares: np.ndarray, columns: int) -> np.ndarray:
    """Return each weight's new prior precision: its group's count of well-determined weights over their squared sum."""
    wanted = precision.copy()
    inner, outer = _layers(np.arange(len(wanted)), columns)
    inner = inner[:, :-1]
    # Count one more weight for each feature, which prunes the weakest features.
    by_column = (determined[inner].sum(0) + 1) / (squares[inner].sum(0) + 1e-9)
    wanted[inner] = (by_column * min(1, (1 / by_column).sum() / LEAST_VARIANCE)).clip(1)
    for heads in (outer[:1], outer[1:]):
        units = heads[:, :UNITS]
        slopes = heads[:, UNITS:-1]
        wanted[slopes] = (determined[slopes].sum() + 1e-3) / (squares[slopes].sum() + 1e-9)
        typical = (squares[units].sum() + 1e-9) / (UNIT_DECAY * (determined[units].sum() + 1e-3))
        wanted[units] = (UNIT_DECAY * determined[units] + POOLED) / (squares[units] + POOLED * typical)
    return wanted
