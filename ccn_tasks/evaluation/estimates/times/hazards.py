"""Who leaves a study early: each row's hazard, as a multiple of its arm's. Cox's model, then boosted trees on top."""

from dataclasses import replace

import numpy as np

from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.boosting import Boosting
from ccn_tasks.model.stacks.stacking import Stack

RIDGES = (300.0, 30.0, 1.0)
EVIDENCE = 2.0  # nats by which a fit must beat the one before on held-out rows
LEAST_LOST = 10
FARTHEST = 8.0  # of a log ratio


def hazard_ratios(rows: Rows, periods: np.ndarray, lost: np.ndarray) -> np.ndarray:
    """Each from fits that never saw the row. It was at risk in its first `periods`, and may be `lost` in its last."""
    score = np.zeros(len(rows))
    if lost.sum() < LEAST_LOST or len(np.unique(rows.fold[lost])) < 2:  # every fit needs some who were lost
        return np.exp(score)
    every = _Cox(rows, periods, lost)
    for ridge in RIDGES:
        rival = np.empty(len(rows))
        for held in (rows.fold == fold for fold in np.unique(rows.fold)):
            rival[held] = rows.x[held] @ _Cox(rows[~held], periods[~held], lost[~held]).slopes(ridge)
        if every.loss(rival) > every.loss(score) - EVIDENCE:
            break
        score = rival
    exposure = np.maximum(every.expected(score), 1e-9)
    exposed = replace(rows, y=lost / exposure, weight=rows.weight * exposure)
    trees = Stack.fit({"boosting": Boosting(leaves=5, objective="poisson")}, exposed)
    rival = score + np.log(rows.factual(trees.held_out))
    return _ratio(rival if every.loss(rival) < every.loss(score) - EVIDENCE else score)


def at_risk(arm: np.ndarray, periods: np.ndarray, weight: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """The weight in each arm of the rows that lasted to each period, counted from zero, as (arms, 1 + periods)."""
    return ended(arm, periods, weight, shape)[:, ::-1].cumsum(1)[:, ::-1]


def ended(arm: np.ndarray, periods: np.ndarray, weight: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Likewise, of the rows whose last period that was."""
    return np.bincount(arm * shape[1] + periods, weight, shape[0] * shape[1]).reshape(shape)


def _ratio(score: np.ndarray) -> np.ndarray:
    return np.exp(np.clip(score, -FARTHEST, FARTHEST))


class _Cox:
    """Breslow's partial likelihood, with a baseline for each arm."""

    def __init__(self, rows: Rows, periods: np.ndarray, lost: np.ndarray) -> None:
        self.rows = rows
        self.periods = periods
        self.lost = rows.weight * lost
        self.shape = rows.arms, int(periods.max()) + 1
        self.losses = ended(rows.arm, periods, self.lost, self.shape)

    def loss(self, score: np.ndarray) -> float:
        return float((self.losses * np.log(self._at_risk(score))).sum() - self.lost @ np.log(_ratio(score)))

    def expected(self, score: np.ndarray) -> np.ndarray:
        """The hazard that each row ran while it was at risk."""
        return _ratio(score) * (self.losses / self._at_risk(score)).cumsum(1)[self.rows.arm, self.periods]

    def slopes(self, ridge: float) -> np.ndarray:
        from scipy.optimize import minimize

        x = self.rows.x.astype(np.float64)

        def cost(slopes: np.ndarray) -> tuple[float, np.ndarray]:
            score = x @ slopes
            gradient = (self.rows.weight * self.expected(score) - self.lost) @ x + ridge * slopes
            return self.loss(score) + ridge / 2 * slopes @ slopes, gradient

        return minimize(cost, np.zeros(x.shape[1]), jac=True, method="L-BFGS-B", options={"maxiter": 60}).x

    def _at_risk(self, score: np.ndarray) -> np.ndarray:
        return at_risk(self.rows.arm, self.periods, self.rows.weight * _ratio(score), self.shape) + 1e-300
