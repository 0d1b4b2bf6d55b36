"""How strong a hidden confounder would have to be to overturn the policy's advantage.

In Tan's marginal sensitivity model, a confounder of strength s may multiply or divide anyone's odds of an arm by up
to s. The bounds are the sharp, doubly robust ones of Dorn, Guo and Kallus.
"""

from typing import Any

import numpy as np

from ccn_tasks.decision.certainty import spread_out
from ccn_tasks.decision.goal import Columns, Goal
from ccn_tasks.evaluation.estimates import Averager
from ccn_tasks.outcome.distributions import Distribution

STRENGTHS = np.array([1.0, 1.1, 1.25, 1.5, 2.0, 3.0, 5.0, 10.0])
_SIGNS = (-1, 1)  # the lower bound, then the upper


def _tilt(values: np.ndarray, cut: np.ndarray, strength: float | np.ndarray, sign: int) -> np.ndarray:
    """Values on the adversary's side of the cut count `strength` times as much, and the rest that much less."""
    return cut + (values - cut) * np.where(sign * (values - cut) > 0, strength, 1 / strength)


def tails(goal: Goal, outcomes: list[Distribution], columns: Columns, utilities: np.ndarray) -> np.ndarray:
    """The cut and the tilted mean of each utility, as (arms, signs, 2, strengths, rows)."""
    found = np.empty((len(outcomes), 2, 2, len(STRENGTHS), utilities.shape[1]))
    for block in outcomes[0].blocks(24 * len(outcomes)):
        for arm, (value, mass) in enumerate(spread_out(goal, outcomes, columns, block, 24)):
            order, rows = np.argsort(value.T, 1).T, np.arange(value.shape[1])
            value, mass = np.take_along_axis(value, order, 0), np.take_along_axis(mass, order, 0)
            below, moment = mass.cumsum(0), (mass * value).cumsum(0)
            for side, sign in enumerate(_SIGNS):
                for step, strength in enumerate(STRENGTHS):
                    at = np.minimum((below < 1 / (1 + strength**-sign)).sum(0), len(value) - 1)
                    cut = value[at, rows]
                    under = moment[at, rows] - cut * below[at, rows]
                    over = moment[-1] - cut * below[-1] - under
                    shift = under * (strength**-sign - 1) + over * (strength**sign - 1)
                    found[arm, side, :, step, block] = cut, utilities[arm, block] + shift
    return found


def overturning(
    found: np.ndarray, chosen: np.ndarray, realised: np.ndarray, inverse: np.ndarray, average: Averager
) -> dict[str, Any]:
    """The worst-case advantage at each strength, and the strengths at which it, and its interval, reach zero."""
    given, rows, curve = inverse > 0, np.arange(len(chosen)), []
    for step, strength in enumerate(STRENGTHS):
        bounds = []
        for side, sign in enumerate(_SIGNS):
            cut, tilted = found[:, side, 0, step], found[:, side, 1, step]
            surprise = _tilt(realised, cut, strength, sign) - tilted
            bounds.append(np.where(given, realised + (inverse - 1) * surprise, tilted))
        leads = [
            average.interval((chosen != arm) * (bounds[0][chosen, rows] - upper)) for arm, upper in enumerate(bounds[1])
        ]
        curve.append({"strength": strength} | {end: min(lead[end] for lead in leads) for end in ("estimate", "low")})

    def crossing(end: str) -> float | None:
        heights = np.minimum.accumulate([point[end] for point in curve])
        if heights[0] <= 0:
            return 1.0
        return None if heights[-1] > 0 else float(np.exp(np.interp(0, -heights, np.log(STRENGTHS))))

    return {"to_overturn": crossing("estimate"), "to_lose_significance": crossing("low"), "curve": curve}
