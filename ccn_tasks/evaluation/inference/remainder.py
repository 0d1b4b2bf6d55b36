"""Bounds on the second-order bias in the AIPW estimate of a criterion that is not a mean, such as a CVaR.

Such a criterion's AIPW score is biased by the remainder of its von Mises expansion, whatever the propensities. That is
of second order in the model's error, or of first order where the criterion jumps, and more rows do not shrink it if the
model stays wrong. So the model's error is measured on the held-out rows, and each interval is widened by the largest
remainder that an error of that size could leave.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from ccn_tasks.arrays import NUMPY
from ccn_tasks.data.study.encodings.encoding import Encoder
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.decision.engines.expectation import ROUGH_NODES, payoff_at
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.expressions.criteria import Criterion
from ccn_tasks.decision.expressions.language import each_outcome
from ccn_tasks.evaluation.inference import calibration
from ccn_tasks.intervals import Averager
from ccn_tasks.outcome.distributions import Distribution

NORMAL_SCORES = np.linspace(-3.2, 3.2, 81)  # of the quantiles that are kept of each row's distribution
RANKED_NODES = 96  # as `Criterion.nodes` counts them
TAIL_SCORE = 1.3  # an error in the spread counts by how far it moves the outer deciles
FOUND = 2 / 3  # the share of the squared error that the trees are taken to find. Set on development simulations
UNSEEN_PARAMETERS = 5  # worth of estimation error, which is too slight for any search to find
FOLDS = 4
TREES = 80
_BOOSTING = {"num_leaves": 12, "learning_rate": 0.08, "min_data_in_leaf": 30, "max_bin": 31}
_QUIET = {"num_threads": 1, "verbose": -1, "deterministic": True, "force_col_wise": True}


@dataclass(frozen=True)
class Nodes:
    """One arm's criterion, such as a CVaR, on a grid of each row's quantiles, for evaluation under other masses.

    `y` holds the outcomes at each quantile, and `observed` the criterion plus its influence function there. All are
    (nodes, rows).
    """

    criterion: Criterion
    columns: Columns
    y: dict[int, np.ndarray]
    observed: np.ndarray

    @staticmethod
    def table(criterion: Criterion, outcome: Distribution, columns: Columns) -> np.ndarray:
        """Return each row's quantiles, and the criterion plus its influence function at each, as (2, nodes, rows)."""
        y = outcome.quantile(ndtr(NORMAL_SCORES)[:, None])
        observed = np.empty(y.shape)
        with np.errstate(all="ignore"):
            for rows in outcome.blocks(criterion.work):
                observed[:, rows] = criterion.observed(outcome[rows].law, y[:, rows], columns.part(rows))
        return np.stack([y, _finite(observed)])

    def change(self, masses: np.ndarray) -> np.ndarray:
        """Return the change in each row's criterion if its quantile nodes have these masses in place of the model's."""
        return self._value(masses) - self._as_predicted

    def remainders(self, error: float) -> np.ndarray:
        """Return how far below and above its AIPW score's mean each row's true criterion may lie, as (2, rows).

        The truth is taken to be the prediction, moved either way by `error` on the scale of normal scores.
        """
        error = max(error, NORMAL_SCORES[1] - NORMAL_SCORES[0])  # a smaller move could fall between the nodes
        missed = []
        for masses in (shifted_masses(-error), shifted_masses(error)):
            missed.append(self.change(masses) - ((masses - shifted_masses(0)) * self.observed).sum(0))
        return np.maximum([-np.min(missed, 0), np.max(missed, 0)], 0)

    @cached_property
    def worst_first(self) -> np.ndarray:
        """Return the indices that sort each row's nodes from worst to best, by influence and then by utility."""
        with np.errstate(all="ignore"):
            sure = np.broadcast_to(self.criterion.sure(self.y, self.columns), self.observed.shape)
        return np.lexsort((_finite(sure), self.observed), axis=0)

    @cached_property
    def _as_predicted(self) -> np.ndarray:
        return self._value(shifted_masses(0))

    def _value(self, masses: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return _finite(self.criterion.on_nodes(self.y, masses, self.columns))


@dataclass(frozen=True)
class PayoffRanks:
    """Quantiles of the payoff of a criterion that uses several outcomes, for measuring the model's error on it.

    An error in the copula then counts as any other error does.
    """

    criterion: Criterion
    columns: Columns
    table: np.ndarray  # as `Nodes.table`, with every outcome
    cuts: np.ndarray  # (levels, rows): the payoff's quantiles at calibration's levels
    tied: np.ndarray  # the share of a point mass at each of those that lies below its level

    @classmethod
    def of(cls, criterion: Criterion, outcome: Distribution, columns: Columns) -> "PayoffRanks":
        with np.errstate(all="ignore"):
            parts = [_ranked(criterion, outcome[rows], columns.part(rows)) for rows in outcome.blocks(ROUGH_NODES)]
        return cls(criterion, columns, *(np.concatenate(each, -1) for each in zip(*parts, strict=True)))

    def below(self, y: dict[int, np.ndarray]) -> Iterator[np.ndarray]:
        """Yield, for each calibration level, whether the PIT of the payoff at the outcomes `y` is below that level."""
        with np.errstate(all="ignore"):
            payoff = payoff_at(NUMPY, self.criterion.total_payoff, y, self.columns)
        return ((payoff < cut) + (payoff == cut) * tied for cut, tied in zip(self.cuts, self.tied, strict=True))


def _ranked(criterion: Criterion, outcome: Distribution, columns: Columns) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    y, masses = criterion.nodes(outcome, columns, RANKED_NODES)
    payoffs = _finite(payoff_at(NUMPY, criterion.total_payoff, y, columns) + np.zeros(masses.shape))
    order = np.argsort(payoffs, 0, kind="stable")
    reached = np.take_along_axis(masses, order, 0).cumsum(0)

    def at_levels(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
        places = np.array([(reached[:-1] < level).sum(0) for level in levels])
        return np.take_along_axis(values, np.take_along_axis(order, places, 0), 0)

    quantiles: Any = each_outcome(y, partial(at_levels, levels=ndtr(NORMAL_SCORES)))
    table = np.zeros((len(outcome.margins) + 1, len(NORMAL_SCORES), len(outcome)))
    for at in criterion.outcomes:
        table[at] = quantiles[at] if isinstance(quantiles, dict) else quantiles
    table[-1] = _finite(criterion.observed(outcome.law, quantiles, columns))
    cuts = at_levels(payoffs, calibration.LEVELS)
    under, on = (np.array([(masses * test(payoffs, cut)).sum(0) for cut in cuts]) for test in (np.less, np.equal))
    return table, cuts, np.clip((calibration.LEVELS[:, None] - under) / np.maximum(on, 1e-12), 0, 1)


def shifted_masses(shift: float) -> np.ndarray:
    """Return the quantile nodes' masses, as (nodes, 1), after shifting the normal score's mean from 0 to `shift`."""
    edges = (NORMAL_SCORES[1:] + NORMAL_SCORES[:-1]) / 2
    return np.diff(ndtr(edges - shift), prepend=0, append=1)[:, None]


def model_error(sample: Sample, below: np.ndarray) -> float:
    """Return a conservative estimate of the RMS error of one arm's predicted quantiles, in normal scores.

    `sample` has the arm's rows, and `below` their held-out `Observation.ranks_below`. The error has three parts: in the
    centre and in the spread, as far as boosted trees can predict those from the covariates, and in the shape.
    """
    average = Averager.of(sample.weight, sample.key)
    x = Encoder.learn(sample.covariates).features(sample.covariates)
    levels = calibration.LEVELS
    below = below[: len(levels)].astype(float)
    z = ndtri(levels)
    density = np.exp(-0.5 * z**2) / np.sqrt(2 * np.pi)
    width = np.gradient(z)
    # Winsorised forms of Z and (Z^2 - 1) / 2. Being linear in `below`, they serve for censored times too.
    surplus = levels[:, None] - below
    centre = width @ surplus / (width @ density)
    spread = (z * width) @ surplus / ((z**2 * width) @ density)
    shape = ndtri(np.clip(below @ average.weight, 1e-3, 1 - 1e-3)) - z
    squares = _predictable(x, centre, average) ** 2 + (TAIL_SCORE * _predictable(x, spread, average)) ** 2
    return float(np.sqrt(squares / FOUND + np.mean(shape**2) + UNSEEN_PARAMETERS / len(sample)))


def _predictable(x: np.ndarray, residual: np.ndarray, average: Averager) -> float:
    """Return an upper 95% limit on the sd of the part of a residual that cross-fitted trees can predict from `x`."""
    import lightgbm

    residual = residual - average.mean(residual)
    predicted = np.zeros(len(x))
    for held in (average.unit % FOLDS == fold for fold in range(min(FOLDS, average.units))):
        if not held.all():
            trees = lightgbm.train(_BOOSTING | _QUIET, lightgbm.Dataset(x[~held], residual[~held]), TREES)
            predicted[held] = trees.predict(x[held], num_threads=1)
    predicted -= average.mean(predicted)
    covariance = average.interval(residual * predicted / max(np.sqrt(average.mean(predicted**2)), 1e-12))
    return float(np.nan_to_num(max(covariance["estimate"], 0) + average.critical * covariance["se"]))


def _finite(values: np.ndarray) -> np.ndarray:
    """Replace NaN and infinity with 0. They come from closed arms, which no policy gives, so any number will do."""
    return np.nan_to_num(values, posinf=0, neginf=0)
