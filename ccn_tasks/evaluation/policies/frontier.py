"""The trade-off between two outcomes: the policies that are best for some weighting of the two."""

from typing import TypedDict

import numpy as np

from ccn_tasks.decision.allocation import top_two
from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.inference.policy import along
from ccn_tasks.intervals import Interval

POINTS = 9


class FrontierPoint(TypedDict):
    weights: dict[str, float]
    means: dict[str, Interval]
    assigned: dict[str, float]


class Frontier(TypedDict):
    better: dict[str, str]
    points: list[FrontierPoint]


def frontiers(pooled: Pooled) -> dict[str, Frontier] | None:
    """Return the trade-off frontier of the first outcome against each other outcome, by name, or None if none.

    Take-up does not count as an outcome here. The policies respect eligibility, but no budget.
    """
    roles = pooled.sample.roles
    names = [name for name in roles.outcomes if name != roles.received]
    if len(names) == 1:
        return None
    signs = _signs(pooled)
    return {name: _frontier(pooled, [0, at], signs[[0, at]]) for at, name in enumerate(names) if at}


def _frontier(pooled: Pooled, pair: list[int], signs: np.ndarray) -> Frontier:
    held = pooled.held
    names = [pooled.sample.roles.outcomes[at] for at in pair]
    means = np.stack([pooled.means[at] for at in pair])
    # In units of how far the arms move each outcome, so that even angles give points all along the frontier.
    reach = np.sqrt(means.var(1).mean(1)) + 1e-300
    shares = np.linspace(0, 1, POINTS)
    points: list[FrontierPoint] = []
    for weights in np.sin(np.pi / 2 * np.column_stack([1 - shares, shares])) * signs / reach:
        weights /= abs(weights[0] or weights[1])
        chosen = top_two(np.tensordot(weights, means, 1), held.choosable, held.costs)[0]
        averages = [pooled.outcome_valuers[at].interval(pooled.valuer.giving(chosen)) for at in pair]
        points.append(
            {
                "weights": dict(zip(names, weights, strict=True)),
                "means": dict(zip(names, averages, strict=True)),
                "assigned": pooled.valuer.shares(pooled.valuer.giving(chosen), pooled.sample.arms.names),
            }
        )
    better = {name: "higher" if sign > 0 else "lower" for name, sign in zip(names, signs, strict=True)}
    return {"better": better, "points": points}


def _signs(pooled: Pooled) -> np.ndarray:
    """Return +1 for each outcome of which more is better, or -1 if more lowers the utility or raises the cost."""
    held = pooled.held
    goal = pooled.goal
    arm = pooled.sample.arm
    y = pooled.sample.outcomes | {0: held.y}
    signs = np.ones(len(y))
    for criteria, surprise in (
        (goal.costs or [], along(held.costs, arm) - held.realised_cost),
        (goal.utilities, held.realised - along(held.utilities, arm)),
    ):
        if read := sorted({at for each in criteria for at in each.outcomes}):
            surprises = np.column_stack([y[at] - along(pooled.means[at], arm) for at in read])
            signs[read] = np.where(np.linalg.lstsq(surprises, surprise)[0] < 0, -1, 1)
    return signs
