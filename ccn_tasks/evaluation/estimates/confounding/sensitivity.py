"""How strong a hidden confounder would have to be to overturn the policy's advantage, or an average effect.

In Tan's (2006) marginal sensitivity model, a confounder of strength s may multiply or divide anyone's odds of an arm by
up to s. The bounds are the sharp, doubly robust ones of Dorn, Guo and Kallus.
"""

from typing import TypedDict

import numpy as np

from ccn_tasks.evaluation.crossfit.measures import OutcomeTails, Tails
from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.inference.remainder import shifted_masses
from ccn_tasks.evaluation.inference.tails import SIGNS, STRENGTHS, tilted_masses


class Crossings(TypedDict):
    """The confounder strengths at which an estimate, and its interval, reach zero. None means above all tried."""

    to_overturn: float | None
    to_lose_significance: float | None


class EffectBounds(Crossings):
    robustness_value: float
    curve: list[dict[str, float]]


class Sensitivity(Crossings):
    curve: list[dict[str, float]]
    average_effect: dict[str, EffectBounds] | None


def sensitivity(pooled: Pooled) -> Sensitivity:
    """Return worst-case bounds on the policy's advantage, and on each average effect, at each confounder strength."""
    valuer = pooled.valuer
    ours = valuer.giving(pooled.chosen)
    curve = []
    for step, strength in enumerate(STRENGTHS):
        lower, upper = _bounds(pooled, pooled.scores, pooled.held.realised - pooled.held.utilities, pooled[Tails], step)
        if pooled.nodes:
            lower = lower + _beyond_first_order(pooled, 0, step)
            upper = upper + _beyond_first_order(pooled, 1, step)
        leads = []
        for difference in (ours - valuer.drawing(rival) for rival in pooled.rivals):
            worst = (difference * np.where(difference > 0, lower, upper)).sum(0)
            leads.append(valuer.widened(pooled.average.interval(worst), difference))
        curve.append({"strength": strength} | {end: min(lead[end] for lead in leads) for end in ("estimate", "low")})
    crossings = _crossings(*([point[end] for point in curve] for end in ("estimate", "low")))
    effects = None if pooled.sample.arms.reference is None else _of_effects(pooled)
    return {**crossings, "curve": curve, "average_effect": effects}


def _of_effects(pooled: Pooled) -> dict[str, EffectBounds]:
    average = pooled.average
    base = pooled.base
    tails = pooled[OutcomeTails.unless_the_utility(pooled.goal)]
    unseen = pooled.outcome_unseen
    curves: dict[str, list[dict[str, float]]] = {name: [] for name in pooled.contrasts}
    for step, strength in enumerate(STRENGTHS):
        lower, upper = _bounds(pooled, pooled.outcome_scores, pooled.held.y - pooled.held.means, tails, step)
        for name, at in pooled.contrasts.items():
            least = average.interval(lower[at] - upper[base], unseen[at] + unseen[base])
            most = average.interval(upper[at] - lower[base], unseen[at] + unseen[base])
            ends = {"least": least["estimate"], "most": most["estimate"], "low": least["low"], "high": most["high"]}
            curves[name].append({"strength": strength} | ends)
    by_arm: dict[str, EffectBounds] = {}
    for name, curve in curves.items():
        effect = curve[0]["least"]
        nearest_zero = ("least", "low") if effect > 0 else ("most", "high")
        crossings = _crossings(*([np.sign(effect) * point[end] for point in curve] for end in nearest_zero))
        robustness = _robustness(pooled, pooled.contrasts[name], effect)
        by_arm[name] = {**crossings, "robustness_value": robustness, "curve": curve}
    return by_arm


def _bounds(pooled: Pooled, scores: np.ndarray, residuals: np.ndarray, tails: Tails, step: int) -> list[np.ndarray]:
    """Return AIPW scores of the lower and upper bounds on each arm's value, at the strength `STRENGTHS[step]`."""
    given = pooled.sample.given
    odds = pooled.inverse - given
    bounds = []
    for side in range(len(SIGNS)):
        shift = tails.predicted[:, side, 1, step]
        bounds.append(scores + ~given * shift + odds * (tails.tilted[side, step] - shift - residuals))
    return bounds


def _beyond_first_order(pooled: Pooled, side: int, step: int) -> np.ndarray:
    """Return the second-order correction to a risk-sensitive utility's sensitivity bound, as (arms, rows).

    Those who had the arm follow the model's distribution, and the rest follow the tilted one.
    """
    missed = []
    for nodes, propensity, tails in zip(pooled.nodes, pooled.propensities, pooled[Tails].predicted, strict=True):
        masses = shifted_masses(0)
        tilted = tilted_masses(masses, nodes.worst_first, STRENGTHS[step], SIGNS[side])
        change = nodes.change(propensity * masses + (1 - propensity) * tilted)
        missed.append(change - (1 - propensity) * tails[side, 1, step])
    return np.stack(missed)


def _crossings(estimates: list[float], limits: list[float]) -> Crossings:
    def crossing(values: list[float]) -> float | None:
        heights = np.minimum.accumulate(values)
        if heights[0] <= 0:
            return 1.0
        return None if heights[-1] > 0 else float(np.exp(np.interp(0, -heights, np.log(STRENGTHS))))

    return {"to_overturn": crossing(estimates), "to_lose_significance": crossing(limits)}


def _robustness(pooled: Pooled, arm: int, effect: float) -> float:
    """Return the robustness value: the share of residual variation that a confounder must explain to erase `effect`.

    The share is of both the outcome and the arm. Chernozhukov and others bound the bias by share * sqrt(noise *
    leverage / (1 - share)).
    """
    sample = pooled.sample
    pair = [arm, pooled.base]
    rows = np.isin(sample.arm, pair)
    noise = pooled.average[rows].mean(pooled.held.squares[rows])
    leverage = pooled.average.mean((1 / np.maximum(pooled.propensities[pair], pooled.floors[pair])).sum(0))
    ratio = effect**2 / max(noise * leverage, 1e-300)
    return float(2 * np.sqrt(ratio) / (np.sqrt(ratio + 4) + np.sqrt(ratio)))
