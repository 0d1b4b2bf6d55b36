"""Stacked regression (Breiman, 1996): cross-fitted learners, averaged with convex weights set on held-out rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls

from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.base import Learner, Regression, noise_variance

EVENNESS = 4.0  # nats' worth of pull towards the prior weights, since held-out rows are few and noisy
CONSTANT = "constant"
CONSTANT_ODDS = 4.0  # its prior weight, over any other learner's: the others err alike, and would outvote it
LEAST_WEIGHT = 0.005  # a learner with less weight is dropped
MOST_ROWS = 200_000

Learners = Mapping[str, Learner]


@dataclass(frozen=True)
class CrossFit:
    """One learner's regression for each fold. `held_out` has their out-of-fold predictions, as (arms, rows)."""

    members: Sequence[Regression]
    held_out: np.ndarray
    limits: tuple[float, float]

    @classmethod
    def on(cls, members: Sequence[Regression], rows: Rows, limits: tuple[float, float]) -> "CrossFit":
        held_out = np.empty((rows.arms, len(rows)), np.float32)
        for fold in np.unique(rows.fold):
            held_out[:, rows.fold == fold] = members[fold](rows.x[rows.fold == fold])
        return cls(members, held_out.clip(*limits), limits)

    def predict(self, fold: int, x: np.ndarray) -> np.ndarray:
        return self.members[fold](x).clip(*self.limits)


@dataclass(frozen=True)
class Stack:
    """Cross-fitted learners and their weights. Member k of the stack averages the regressions that lack fold k."""

    fits: Mapping[str, CrossFit]
    weights: Mapping[str, float]  # only of the learners whose weight is not zero
    relevance: Sequence[np.ndarray]  # of each feature, for each fold

    @classmethod
    def fit(
        cls,
        learners: Learners,
        rows: Rows,
        relevance: Sequence[np.ndarray] | None = None,
        limits: tuple[float, float] = (-np.inf, np.inf),
    ) -> "Stack":
        """Cross-fit each suitable learner, and weight the learners by their held-out squared error.

        The first learner that gives feature importances passes them on to the later ones.
        """
        relevance = relevance or [np.ones(rows.x.shape[1])] * rows.folds
        guided = False
        fits = {}
        for name, learner in learners.items():
            if not learner.suits(rows):
                continue
            members = learner.cross_fit(rows, relevance)
            fits[name] = CrossFit.on(members, rows, limits)
            if not guided and members[0].relevance is not None:
                relevance = [_averaging_one(member.relevance) for member in members]
                guided = True
        return cls(fits, {}, relevance).reweighted(rows)

    def reweighted(self, rows: Rows) -> "Stack":
        """Return a copy whose learners' weights are refitted to these rows' targets and row weights."""
        predictions = {name: rows.factual(fit.held_out) for name, fit in self.fits.items()}
        return replace(self, weights=convex_weights(predictions, rows.y, rows.weight))

    def on(self, rows: Rows) -> "Stack":
        """Return a copy whose held-out predictions are recomputed, without refitting, from these rows' features."""
        return replace(self, fits={name: CrossFit.on(fit.members, rows, fit.limits) for name, fit in self.fits.items()})

    @property
    def held_out(self) -> np.ndarray:
        """The stack's out-of-fold predictions for the training rows, as (arms, rows)."""
        parts = [weight * self.fits[name].held_out for name, weight in self.weights.items()]
        return np.array(parts).sum(0, np.float64)

    def predict(self, fold: int, x: np.ndarray) -> np.ndarray:
        """Predict (arms, rows) by the weighted average of the regressions that were fitted without this fold."""
        return np.sum([weight * self.fits[name].predict(fold, x) for name, weight in self.weights.items()], 0)

    def regressions(self) -> Iterator[Regression]:
        """Yield each fold's fitted regression, for every learner that has weight in the stack."""
        for name in self.weights:
            yield from self.fits[name].members


def convex_weights(
    predictions: Mapping[str, np.ndarray],
    target: np.ndarray,
    weight: np.ndarray,
    odds: Mapping[str, float] | None = None,
) -> dict[str, float]:
    """Return the stacking weights by name, which are positive and sum to one. Negligible ones are left out.

    They minimise the squared error in nats, plus a chi-squared pull towards the prior weights. `odds` gives any prior
    weights that differ from the default. The problem is strictly convex, so a small change in the rows makes a small
    change in the weights.
    """
    used = slice(MOST_ROWS)
    weight = weight[used] / weight[used].mean()
    misses = np.column_stack([each[used] - target[used] for each in predictions.values()])
    noise = min(noise_variance(miss, weight) for miss in misses.T)
    odds = {CONSTANT: CONSTANT_ODDS, **(odds or {})}
    prior = np.array([odds.get(name, 1.0) for name in predictions])
    pull = np.diag(np.sqrt(EVENNESS * prior.mean() / prior))
    scaled = np.vstack([misses * np.sqrt(weight / (2 * noise))[:, None], pull])
    # The loss is homogeneous in the weights, so a soft constraint on their sum finds the exact direction.
    triangle = np.linalg.qr(scaled / np.linalg.norm(scaled, axis=0).min(), mode="r")
    shares = nnls(np.vstack([triangle, np.ones(len(prior))]), np.append(np.zeros(len(prior)), 1.0))[0]
    shares[shares < LEAST_WEIGHT * shares.sum()] = 0
    return {name: float(share / shares.sum()) for name, share in zip(predictions, shares, strict=True) if share}


def winsorised(values: np.ndarray) -> np.ndarray:
    """Return the n values with about 0.7 * sqrt(n) clipped in each tail, a share that shrinks as n grows."""
    count = int(0.7 * len(values) ** 0.5)
    ordered = np.sort(values)
    return values.clip(ordered[count], ordered[-1 - count])


def _averaging_one(relevance: np.ndarray | None) -> np.ndarray:
    assert relevance is not None
    relevance = relevance + 1e-6 * relevance.mean() + 1e-30
    return relevance / relevance.mean()
