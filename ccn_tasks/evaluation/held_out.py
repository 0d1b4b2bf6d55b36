"""What a model says of rows that it never saw. Everything in a policy evaluation is built from this."""

from dataclasses import dataclass, fields

import numpy as np

from ccn_tasks.data.sample import Sample
from ccn_tasks.decision.goal import Columns, Goal
from ccn_tasks.decision.scores import blocks
from ccn_tasks.evaluation import calibration, sensitivity
from ccn_tasks.outcome.predictor import Predictor


@dataclass(frozen=True)
class HeldOut:
    """The last axis of every field is the rows. The first is the arms, where there is another."""

    utilities: np.ndarray
    means: np.ndarray
    cdfs: np.ndarray  # (arms, grid, rows)
    tails: np.ndarray  # see `sensitivity.tails`
    supported: np.ndarray
    pit: np.ndarray
    crps: np.ndarray
    log_score: np.ndarray

    @classmethod
    def joined(cls, parts: list["HeldOut"], order: np.ndarray | slice = slice(None)) -> "HeldOut":
        return cls(*(np.concatenate([getattr(part, f.name) for part in parts], -1)[..., order] for f in fields(cls)))


def window(y: np.ndarray) -> float:
    """The half-width of the window in the log score: an eighth of the outcome's spread, in any units."""
    return float(y.std()) / 8


def hold_out(model: Predictor, test: Sample, goal: Goal | None, eps: float, grid: np.ndarray | None = None) -> HeldOut:
    """Without a goal, only the scores of the distributions are worked out."""
    parts, rng = [], np.random.default_rng(test.key[:1].tolist())
    for outcomes, columns, supported in blocks(model, model.encoder.cells(test.covariates), Columns(test.personal)):
        arm, y = test.arm[columns.positions], test.y[columns.positions]
        pit, crps, log_score = np.empty((3, len(y)))
        for at in np.unique(arm):
            outcome, rows = outcomes[at][arm == at], arm == at
            pit[rows], crps[rows] = calibration.pit(outcome, y[rows], rng), calibration.crps(outcome, y[rows])
            log_score[rows] = calibration.log_score(outcome, y[rows], eps)
        means, nothing = np.stack([outcome.mean() for outcome in outcomes]), np.empty((0, len(y)))
        utilities = nothing if goal is None else goal.expectations(outcomes, columns)
        cdfs = tails = nothing
        if goal is not None and grid is not None:
            cdfs = np.stack([outcome.cdf(grid[:, None]) for outcome in outcomes]).astype(np.float32)
            tails = sensitivity.tails(goal, outcomes, columns, utilities)
        parts.append(HeldOut(utilities, means, cdfs, tails, supported, pit, crps, log_score))
    return HeldOut.joined(parts)
