"""How strong a hidden confounder would have to be to overturn the policy's advantage, or an average effect.

In Tan's marginal sensitivity model, a confounder of strength s may multiply or divide anyone's odds of an arm by up
to s. The bounds are the sharp, doubly robust ones of Dorn, Guo and Kallus.
"""

from typing import Any

import numpy as np

from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.estimates.confounding.tails import SIGNS, STRENGTHS, tilted_masses
from ccn_tasks.evaluation.estimates.policy import floors
from ccn_tasks.evaluation.estimates.remainder import shifted_masses


def of_advantage(pooled: Pooled) -> dict[str, Any]:
    """The worst-case advantage at each strength, and the strengths at which it, and its interval, reach zero."""
    held = pooled.held
    valuer = pooled.valuer
    ours = valuer.giving(pooled.chosen)
    curve = []
    for step, strength in enumerate(STRENGTHS):
        lower, upper = _bounds(pooled, held.utilities, held.realised, held.tails, held.tilted, step)
        if pooled.nodes:
            lower = lower + _beyond_first_order(pooled, 0, step)
            upper = upper + _beyond_first_order(pooled, 1, step)
        leads = []
        for difference in (ours - valuer.drawing(rival) for rival in pooled.rivals):
            worst = (difference * np.where(difference > 0, lower, upper)).sum(0)
            leads.append(valuer.widened(pooled.average.interval(worst), difference))
        curve.append({"strength": strength} | {end: min(lead[end] for lead in leads) for end in ("estimate", "low")})
    return _crossings(*([point[end] for point in curve] for end in ("estimate", "low"))) | {"curve": curve}


def of_effects(pooled: Pooled) -> dict[str, Any]:
    """For each arm, bounds on its average effect at each strength, and the strengths at which they reach zero."""
    held = pooled.held
    average = pooled.average
    base = pooled.base
    tails = (held.outcome_tails, held.outcome_tilted) if held.outcome_tails.size else (held.tails, held.tilted)
    unseen = pooled.noise(held.means, held.y) * pooled.shortfalls
    curves: dict[str, list[dict[str, float]]] = {name: [] for name in pooled.contrasts}
    for step, strength in enumerate(STRENGTHS):
        lower, upper = _bounds(pooled, held.means, held.y, *tails, step)
        for name, at in pooled.contrasts.items():
            least = average.interval(lower[at] - upper[base], unseen[at] + unseen[base])
            most = average.interval(upper[at] - lower[base], unseen[at] + unseen[base])
            ends = {"least": least["estimate"], "most": most["estimate"], "low": least["low"], "high": most["high"]}
            curves[name].append({"strength": strength} | ends)
    by_arm: dict[str, Any] = {}
    for name, curve in curves.items():
        effect = curve[0]["least"]
        nearest_zero = ("least", "low") if effect > 0 else ("most", "high")
        by_arm[name] = _crossings(*([np.sign(effect) * point[end] for point in curve] for end in nearest_zero))
        by_arm[name] |= {"robustness_value": _robustness(pooled, pooled.contrasts[name], effect), "curve": curve}
    return by_arm


def _bounds(
    pooled: Pooled, predicted: np.ndarray, realised: np.ndarray, tails: np.ndarray, tilted: np.ndarray, step: int
) -> list:
    """Scores, as (arms, rows), of the lower and the upper bound on each arm's value at one strength."""
    given = (pooled.sample.arm == np.arange(len(predicted))[:, None]) & pooled.sample.near
    known = pooled.aipw_scores(predicted, realised) - (pooled.inverse - given) * (realised - predicted)
    bounds = []
    for side in range(len(SIGNS)):
        shift = tails[:, side, 1, step]
        surprise = tilted[side, step] - shift
        bounds.append(known + ~given * shift + (pooled.inverse - given) * surprise)
    return bounds


def _beyond_first_order(pooled: Pooled, side: int, step: int) -> np.ndarray:
    """What the bounds on a criterion's influence function miss of the criterion itself, as (arms, rows).

    Those who had the arm follow the model's distribution, and the rest follow the tilted one.
    """
    missed = []
    for nodes, propensity, tails in zip(pooled.nodes, pooled.propensities, pooled.held.tails, strict=True):
        masses = shifted_masses(0)
        tilted = tilted_masses(masses, nodes.worst_first, STRENGTHS[step], SIGNS[side])
        change = nodes.change(propensity * masses + (1 - propensity) * tilted)
        missed.append(change - (1 - propensity) * tails[side, 1, step])
    return np.stack(missed)


def _crossings(estimates: list[float], limits: list[float]) -> dict[str, float | None]:
    def crossing(values: list[float]) -> float | None:
        heights = np.minimum.accumulate(values)
        if heights[0] <= 0:
            return 1.0
        return None if heights[-1] > 0 else float(np.exp(np.interp(0, -heights, np.log(STRENGTHS))))

    return {"to_overturn": crossing(estimates), "to_lose_significance": crossing(limits)}


def _robustness(pooled: Pooled, arm: int, effect: float) -> float:
    """The share of what is unexplained, in both the outcome and the arm, that a confounder must explain to erase it.

    Chernozhukov and others bound the bias by share * sqrt(noise * leverage / (1 - share)).
    """
    sample = pooled.sample
    pair = [arm, pooled.base]
    rows = np.isin(sample.arm, pair)
    noise = pooled.average[rows].mean(pooled.held.squares[rows])
    leverage = pooled.average.mean((1 / np.maximum(pooled.propensities[pair], floors(sample)[pair, None])).sum(0))
    ratio = effect**2 / max(noise * leverage, 1e-300)
    return float(2 * np.sqrt(ratio) / (np.sqrt(ratio + 4) + np.sqrt(ratio)))
