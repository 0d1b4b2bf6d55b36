"""Hazard ratios against each arm's baseline hazard, from a Cox (1972) model with boosted trees on top."""

from dataclasses import dataclass, replace

import numpy as np

from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.boosting import Boosting
from ccn_tasks.model.stacks.stacking import Stack

RIDGES = (300.0, 30.0, 1.0)
EVIDENCE = 2.0  # nats by which a fit must beat the one before on held-out rows
LEAST_ENDINGS = 10
FARTHEST = 8.0  # bound on the size of a log hazard ratio


@dataclass(frozen=True)
class Spells:
    """Each row's interval at risk, (`start`, `stop`] in whole steps, and whether it has an event at `stop`."""

    start: np.ndarray
    stop: np.ndarray
    ending: np.ndarray

    @classmethod
    def of(cls, start: np.ndarray, stop: np.ndarray, ending: np.ndarray) -> "Spells":
        """Return the spells, with any that stops before it starts made empty, so that its row is never at risk."""
        return cls(start, np.maximum(start, stop), ending & (start < stop))

    def __getitem__(self, rows: np.ndarray) -> "Spells":
        return Spells(self.start[rows], self.stop[rows], self.ending[rows])

    def in_view(self, arm: np.ndarray, weight: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
        """Return the total weight at risk in each arm at each step, as (arms, steps)."""
        return np.maximum(at_risk(arm, self.stop, weight, shape) - at_risk(arm, self.start, weight, shape), 1e-300)


def hazard_ratios(rows: Rows, spells: Spells) -> np.ndarray:
    """Return each row's cross-fitted hazard ratio against its arm's baseline, or all ones if events are too few."""
    score = np.zeros(len(rows))
    if spells.ending.sum() < LEAST_ENDINGS or len(np.unique(rows.fold[spells.ending])) < 2:  # every fit needs some
        return np.exp(score)
    every = _Cox(rows, spells)
    for ridge in RIDGES:
        rival = np.empty(len(rows))
        for held in (rows.fold == fold for fold in np.unique(rows.fold)):
            rival[held] = rows.x[held] @ _Cox(rows[~held], spells[~held]).slopes(ridge)
        if every.loss(rival) > every.loss(score) - EVIDENCE:
            break
        score = rival
    exposure = np.maximum(every.expected(score), 1e-9)
    exposed = replace(rows, y=spells.ending / exposure, weight=rows.weight * exposure)
    trees = Stack.fit({"boosting": Boosting(leaves=5, objective="poisson")}, exposed)
    rival = score + np.log(rows.factual(trees.held_out))
    return _ratio(rival if every.loss(rival) < every.loss(score) - EVIDENCE else score)


def baseline_hazard(rows: Rows, spells: Spells, ratio: np.ndarray, steps: int) -> np.ndarray:
    """Return each arm's cumulative baseline hazard, as (arms, steps). Equal ratios give the Kaplan-Meier estimate."""
    shape = rows.arms, steps
    count, exposure = (spells.in_view(rows.arm, weight, shape) for weight in (rows.weight, rows.weight * ratio))
    share = ended(rows.arm, spells.stop, rows.weight * spells.ending, shape) / count
    return np.cumsum(-np.log(np.maximum(1 - share, 1e-9)) * count / exposure, 1)


def at_risk(arm: np.ndarray, step: np.ndarray, weight: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return, as (arms, steps), the total weight in each arm of the rows whose `step` is that step or a later one."""
    return ended(arm, step, weight, shape)[:, ::-1].cumsum(1)[:, ::-1]


def ended(arm: np.ndarray, step: np.ndarray, weight: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return, as (arms, steps), the total weight in each arm of the rows whose `step` is exactly that step."""
    return np.bincount(arm * shape[1] + step, weight, shape[0] * shape[1]).reshape(shape)


def _ratio(score: np.ndarray) -> np.ndarray:
    return np.exp(np.clip(score, -FARTHEST, FARTHEST))


class _Cox:
    """A Cox model with Breslow's partial likelihood, and a separate baseline hazard for each arm."""

    def __init__(self, rows: Rows, spells: Spells) -> None:
        self.rows = rows
        self.spells = spells
        self.ending = rows.weight * spells.ending
        self.shape = rows.arms, int(spells.stop.max()) + 1
        self.endings = ended(rows.arm, spells.stop, self.ending, self.shape)

    def loss(self, score: np.ndarray) -> float:
        return float((self.endings * np.log(self._at_risk(score))).sum() - self.ending @ np.log(_ratio(score)))

    def expected(self, score: np.ndarray) -> np.ndarray:
        """Return each row's cumulative hazard over its time at risk, given the log hazard ratios `score`."""
        hazard = (self.endings / self._at_risk(score)).cumsum(1)
        return _ratio(score) * (hazard[self.rows.arm, self.spells.stop] - hazard[self.rows.arm, self.spells.start])

    def slopes(self, ridge: float) -> np.ndarray:
        from scipy.optimize import minimize

        x = self.rows.x.astype(np.float64)

        def cost(slopes: np.ndarray) -> tuple[float, np.ndarray]:
            score = x @ slopes
            gradient = (self.rows.weight * self.expected(score) - self.ending) @ x + ridge * slopes
            return self.loss(score) + ridge / 2 * slopes @ slopes, gradient

        return minimize(cost, np.zeros(x.shape[1]), jac=True, method="L-BFGS-B", options={"maxiter": 60}).x

    def _at_risk(self, score: np.ndarray) -> np.ndarray:
        return self.spells.in_view(self.rows.arm, self.rows.weight * _ratio(score), self.shape)
