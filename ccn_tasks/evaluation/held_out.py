"""What a model says of rows that it never saw. Everything in a policy evaluation is built from this."""

from dataclasses import dataclass, fields

import numpy as np

from ccn_tasks.data.sample import Sample
from ccn_tasks.decision.certainty import spread_out
from ccn_tasks.decision.columns import Columns
from ccn_tasks.decision.goal import Goal
from ccn_tasks.decision.scores import blocks
from ccn_tasks.evaluation import calibration, tails
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.predictor import Predictor

GRID_LEVELS = (0.02, 0.05, 0.1, 0.175, 0.25, 0.375, 0.5, 0.625, 0.75, 0.9, 0.97, 1.0)


@dataclass(frozen=True)
class HeldOut:
    """The last axis of every field is the rows. The first is the arms, where there is another.

    A field that was not called for is empty.
    """

    means: np.ndarray
    supported: np.ndarray
    pit: np.ndarray
    crps: np.ndarray
    log_score: np.ndarray
    utilities: np.ndarray
    costs: np.ndarray
    open: np.ndarray
    realised: np.ndarray  # the utility and the cost that each row had, as `Goal.observed` gives them
    realised_cost: np.ndarray
    cdfs: np.ndarray  # (arms, grid, rows)
    tails: np.ndarray  # of each arm's utility, as `tails.tails` gives them
    outcome_tails: np.ndarray  # empty where the utility is the outcome

    @classmethod
    def joined(cls, parts: list["HeldOut"], order: np.ndarray | slice = slice(None)) -> "HeldOut":
        return cls(*(np.concatenate([getattr(part, f.name) for part in parts], -1)[..., order] for f in fields(cls)))


def window(y: np.ndarray) -> float:
    """The half-width of the window in the log score: an eighth of the outcome's spread, in any units."""
    return float(y.std()) / 8


def cdf_grid(y: np.ndarray) -> np.ndarray:
    """Where CDFs are kept. Levels of the distinct values reach the tail of an outcome that is mostly one value."""
    return np.unique([np.quantile(each, GRID_LEVELS, method="inverted_cdf") for each in (y, np.unique(y))])


def hold_out(model: Predictor, test: Sample, goal: Goal | None, eps: float, grid: np.ndarray | None = None) -> HeldOut:
    """With no goal, only the distributions are scored. With no grid, the goal adds only its prospects."""
    parts = []
    rng = np.random.default_rng(test.key[:1].tolist())
    for outcomes, columns, supported in blocks(model, model.encoder.cells(test.covariates), Columns(test.personal)):
        arm, y = test.arm[columns.positions], test.y[columns.positions]
        found = {field.name: np.empty((0, len(y))) for field in fields(HeldOut)}
        found |= {"means": np.stack([outcome.mean() for outcome in outcomes]), "supported": supported}
        found |= _scored(outcomes, arm, y, eps, rng)
        if goal is not None:
            prospects = goal.prospects(outcomes, columns)
            # A closed arm may have no utility or cost. No policy gives it, so any number will do.
            found |= {name: np.nan_to_num(each, posinf=0, neginf=0) for name, each in prospects._asdict().items()}
        if goal is not None and grid is not None:
            found["cdfs"] = np.stack([outcome.cdf(grid[:, None]) for outcome in outcomes]).astype(np.float32)
            found["realised"], found["realised_cost"] = goal.observed(outcomes, arm, y, columns)
            found |= _tails(goal, outcomes, columns)
        parts.append(HeldOut(**found))
    return HeldOut.joined(parts)


def _scored(
    outcomes: list[Distribution], arm: np.ndarray, y: np.ndarray, eps: float, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    pit, crps, log_score = np.empty((3, len(y)))
    for at in np.unique(arm):
        rows = arm == at
        outcome = outcomes[at][rows]
        pit[rows] = calibration.pit(outcome, y[rows], rng)
        crps[rows] = calibration.crps(outcome, y[rows])
        log_score[rows] = calibration.log_score(outcome, y[rows], eps)
    return {"pit": pit, "crps": crps, "log_score": log_score}


def _tails(goal: Goal, outcomes: list[Distribution], columns: Columns) -> dict[str, np.ndarray]:
    parts = list(outcomes[0].blocks(tails.NODES * len(outcomes)))
    spreads = {"tails": (spread_out(goal, outcomes, columns, rows, tails.NODES) for rows in parts)}
    if any(str(utility) != "y" for utility in goal.utilities):
        spreads["outcome_tails"] = ([outcome[rows].nodes(tails.NODES) for outcome in outcomes] for rows in parts)
    return {
        name: np.concatenate([np.stack([tails.tails(*nodes) for nodes in part]) for part in spread], -1)
        for name, spread in spreads.items()
    }
