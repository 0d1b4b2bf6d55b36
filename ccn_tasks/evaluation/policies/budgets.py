"""The Qini curve: gain against spend, as the policy's ranking is followed further and further."""

from typing import TypedDict

import numpy as np

from ccn_tasks.decision.allocation import hull
from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.inference.policy import along
from ccn_tasks.intervals import SIGNIFICANT, Averager, Interval

POINTS = 20


class GainPoint(TypedDict):
    spend: float
    gain: Interval
    outcome_gain: Interval


class LotteryPoint(TypedDict):
    spend: float
    gain: float
    outcome_gain: float


class GainCurve(TypedDict):
    curve: list[GainPoint]
    lottery: list[LotteryPoint]  # the corners of the best that can be done at each spend with no ranking of people
    area_over_chance: Interval
    p_value: float
    beats_chance: bool


class Budget(GainCurve):
    cap: float | None
    rows: int
    spent: float
    spend: Interval | None


def budget(pooled: Pooled) -> Budget | None:
    """Return the Qini curve and what the policy spends, or None if there is no curve to draw.

    With no costs, every arm but the reference is taken to cost 1.
    """
    sample = pooled.sample
    goal = pooled.goal
    if (not goal.costs and sample.arms.reference is None) or (curve := gain_curve(pooled)) is None:
        return None
    spent = along(pooled.held.costs, pooled.chosen) @ sample.counts
    spend = None
    if any(cost.has_y for cost in goal.costs or ()):
        unweighted = Averager.of(sample.counts, sample.key)  # a budget counts each row once, whatever its weight
        spend = unweighted.interval(sample.counts.sum() * along(pooled.cost_scores, pooled.chosen))
    return {**curve, "cap": goal.budget, "rows": round(sample.counts.sum()), "spent": spent, "spend": spend}


def gain_curve(pooled: Pooled) -> GainCurve | None:
    """Return the Qini curve of gain against spend per person, and a test that it beats spending at random.

    Both are measured from giving everyone their cheapest arm. Return None if all arms cost the same.
    """
    held = pooled.held
    fold = pooled.fold
    average = pooled.average
    steps = hull(held.utilities, held.costs, held.choosable, only_gains=False)
    spend = average.mean(steps.cost.sum(1))
    if spend <= 0:
        return None
    path = np.column_stack([steps.start, steps.arm])
    rows = np.arange(len(fold))[:, None]
    gains = np.diff(pooled.scores[path, rows])

    # Each fold has its own model, so steps are ranked within folds: by the share of the fold's spend before them.
    rank = np.zeros(steps.cost.shape)
    for own in (fold == each for each in np.unique(fold)):
        cost = (steps.cost[own] * average.weight[own, None]).ravel()
        order = np.argsort(-steps.slope[own], None, stable=True)
        place = np.empty(len(cost))
        place[order] = (cost[order].cumsum() - cost[order] / 2) / max(cost.sum(), 1e-300)
        rank[own] = place.reshape(own.sum(), -1)

    def point(taken: np.ndarray) -> GainPoint:
        reached = path[rows[:, 0], (taken & (steps.cost > 0)).sum(1)]
        change = pooled.valuer.giving(reached) - pooled.valuer.giving(steps.start)
        return {
            "spend": average.mean((steps.cost * taken).sum(1)),
            "gain": pooled.valuer.interval(change),
            "outcome_gain": pooled.outcome_valuers[0].interval(change),
        }

    curve = [point(rank < share) for share in np.linspace(0, 1, POINTS + 1)]
    corners = _lottery(pooled, steps.start, path[rows[:, 0], (steps.cost > 0).sum(1)])
    spends, lottery_gains, lottery_outcome_gains = (
        np.array([along(each, arms) - along(each, steps.start) for arms in corners])
        for each in (held.costs, pooled.scores, pooled.outcome_scores)
    )
    lottery = [
        LotteryPoint(spend=average.mean(cost), gain=average.mean(gain), outcome_gain=average.mean(outcome_gain))
        for cost, gain, outcome_gain in zip(spends, lottery_gains, lottery_outcome_gains, strict=True)
    ]

    # The area between the curve and the lottery's (a Qini coefficient). Each is measured from the straight line.
    shares = np.array([each["spend"] for each in lottery]) / spend
    lottery_excess = (0.5 - (shares[:-1] + shares[1:]) / 2) @ np.diff(lottery_gains, axis=0)
    excess = ((gains - steps.cost * average.mean(gains.sum(1)) / spend) * (0.5 - rank)).sum(1)
    emphasis = (0.5 - rank) * (steps.cost > 0)
    on_path = -np.diff(emphasis, prepend=0, append=0)  # the weight in the area of the score of each arm on the way
    assert pooled.valuer.unseen is not None
    area, p_value = average.ranked(excess - lottery_excess, (on_path**2 * pooled.valuer.unseen[path, rows]).sum(1))
    beats_chance = p_value < SIGNIFICANT
    return {
        "curve": curve,
        "lottery": lottery,
        "area_over_chance": area,
        "p_value": p_value,
        "beats_chance": beats_chance,
    }


def _lottery(pooled: Pooled, cheapest: np.ndarray, dearest: np.ndarray) -> list[np.ndarray]:
    """Return the policies at the corners of the best untargeted spending curve, from `cheapest` to `dearest` arms.

    A corner between those gives one arm to all who may have it. The corners are the upper hull of gain against spend.
    """
    held = pooled.held
    options = [cheapest, dearest]
    options += [np.where(is_open, arm, cheapest) for arm, is_open in enumerate(held.choosable)]
    values, spends = (
        np.array([[pooled.average.mean(along(each, arms))] for arms in options]) for each in (pooled.scores, held.costs)
    )
    # An arm that costs no more than the cheapest, or no less than the dearest, is no step between them.
    is_between = (spends > spends[0]) & (spends < spends[1])
    is_between[:2] = True
    steps = hull(values, spends, is_between, only_gains=False)
    return [cheapest, *(options[at] for at in steps.arm[steps.cost > 0])]
