"""The uncertainty of a decision: an interval for the expected gain, and bounds on the probability of benefit.

The bounds are those of Makarov (1981). The interval is our own: it adds the disagreement between learners and a floor
of sampling variance to a grouped jackknife, which alone is too narrow where all members shrink an effect alike.
"""

from collections.abc import Sequence

import numpy as np

from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.goal import Goal
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.predictor import Members

# Both were set on development simulations, and docs/benchmarks.md has the coverage that they give.
HIDDEN_PARAMETERS = 5.0  # multiplies the sampling variance: members that all shrink a weak effect agree, wrongly
FEW_FOLDS = 1.8  # inflates the jackknife's variance, which rests on few folds
Z95 = 1.96


def gain_margin(
    goal: Goal, outcomes: list[Distribution], columns: Columns, members: Members, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    """Return the half-width of a 95% interval for each row's E[U(first)] - E[U(second)]. NaN with under two folds."""
    if members.folds < 2:
        return np.full(len(first), np.nan)
    every = goal.expectations(outcomes, columns, members=True)
    return margin_from(every, utility_variances(goal, outcomes, columns), members, first, second)


def margin_from(
    every: np.ndarray, variances: np.ndarray, members: Members, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    """Return `gain_margin`, given the utilities as (arms, members, rows) and their variances as (arms, rows)."""
    rows = np.arange(len(first))
    weights = np.array(members.weights)
    gains = (every[first, :, rows] - every[second, :, rows]).T.copy().reshape(len(weights), members.folds, len(rows))
    # Each member lacks one fold, which makes their spread a grouped jackknife.
    jackknife = (members.folds - 1) * np.einsum("r,rfn->fn", weights, gains).var(0)
    by_learner = gains.mean(1)
    between = weights @ (by_learner - weights @ by_learner) ** 2
    noise = variances / np.array(members.arm_rows)[:, None]
    return Z95 * np.sqrt(
        FEW_FOLDS * jackknife + between + HIDDEN_PARAMETERS * (noise[first, rows] + noise[second, rows])
    )


def utility_variances(goal: Goal, outcomes: list[Distribution], columns: Columns) -> np.ndarray:
    """Return the predicted variance of each row's realised utility, as (arms, rows), with 0 where it is undefined."""
    variances = np.empty((len(outcomes), len(columns.positions)))
    for at, (outcome, utility) in enumerate(zip(outcomes, goal.utilities, strict=True)):
        for block in outcome.blocks(max(utility.work, 32)):
            with np.errstate(all="ignore"):
                variances[at, block] = utility.variance(outcome[block].members, outcome.share, columns.part(block))[0]
    return np.where(np.isfinite(variances), variances, 0.0)  # a closed arm's utility may be unknown


def benefit_bounds(
    goal: Goal, outcomes: list[Distribution], columns: Columns, first: np.ndarray, second: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return Makarov's sharp lower and upper bounds on each row's Pr(U(first) > U(second)), which is not identified."""
    low, high = np.empty((2, len(first)))
    for block in outcomes[0].blocks(128 * len(outcomes)):
        utility, mass = map(_padded, zip(*spread_out(goal, outcomes, columns, block, 128, sure=True), strict=True))
        a = first[block]
        b = second[block]
        rows = np.arange(utility.shape[2])
        # At a tie the first arm's mass comes first, which is what the strict inequality asks for.
        order = np.argsort(np.hstack([utility[a, :, rows], utility[b, :, rows]]), 1, kind="stable")
        lead = np.take_along_axis(np.hstack([mass[a, :, rows], -mass[b, :, rows]]), order, 1).cumsum(1)
        low[block] = np.clip(-lead.min(1), 0, 1)
        high[block] = np.clip(1 - lead.max(1), 0, 1)
    return np.minimum(low, high), high


def _padded(by_arm: Sequence[np.ndarray]) -> np.ndarray:
    """Stack the arms' arrays as (arms, nodes, rows), padding with zeros those that have fewer nodes."""
    most = max(map(len, by_arm))
    return np.stack([np.pad(each, ((0, most - len(each)), (0, 0))) for each in by_arm])


def spread_out(
    goal: Goal, outcomes: list[Distribution], columns: Columns, block: slice, count: int, *, sure: bool = False
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return, for each arm, the utilities on a grid of outcomes and the grid's masses, for the rows in `block`.

    The utility at a node is `Criterion.observed`, whose mean is the criterion. With `sure`, it is `Criterion.sure`.
    """
    by_arm = []
    part = columns.part(block)
    for outcome, utility in zip(outcomes, goal.utilities, strict=True):
        y, mass = utility.nodes(outcome[block], part, count)
        with np.errstate(all="ignore"):
            value = utility.sure(y, part) if sure else utility.observed(outcome[block].law, y, part)
        finite = np.isfinite(value + np.zeros_like(mass))
        by_arm.append((np.where(finite, value, 0), np.where(finite, mass, 0)))
    return by_arm
