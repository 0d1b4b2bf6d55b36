"""Doubly robust (AIPW) estimates of policy values and effects."""

from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.data.sample import Sample
from ccn_tasks.evaluation.estimates import Averager, Interval
from ccn_tasks.regression.propensity import THIN

QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9)
KNOWN_FLOOR = 0.005
MOST_GROUPS, LEAST_ROWS = 6, 20


def floors(sample: Sample) -> np.ndarray:
    """For each arm, the propensity below which a row's weight stops growing."""
    thin = THIN * np.bincount(sample.arm, sample.weight, len(sample.arms)) / sample.weight.sum()
    return thin if sample.propensity is None else np.minimum(thin, KNOWN_FLOOR)


def inverse_weights(sample: Sample, chances: np.ndarray) -> np.ndarray:
    """1[arm = a] / e_a(x) as (arms, rows), from chances of the same shape."""
    given = sample.arm == np.arange(len(sample.arms))[:, None]
    return given / np.maximum(chances, np.maximum(floors(sample), 1e-6)[:, None])


def robust_scores(predicted: np.ndarray, realised: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    """For each arm and row, a score whose mean is the arm's value if either the model or the propensity is right."""
    return predicted + inverse * (realised - predicted)


def along(scores: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    return scores[chosen, np.arange(len(chosen))]


def values(
    scores: np.ndarray, chosen: np.ndarray, realised: np.ndarray, names: list[str], average: Averager
) -> dict[str, Any]:
    ours = along(scores, chosen)
    leads = {name: average.interval(ours - row) for name, row in zip(names, scores, strict=True)}
    best = min(leads, key=lambda name: leads[name]["estimate"])
    # The best treat-all policy is itself uncertain, so the advantage's limits are the least over all of them.
    limits = {end: min(lead[end] for lead in leads.values()) for end in ("low", "high")}
    return {
        "policy_value": average.interval(ours),
        "advantage": leads[best] | limits | {"over": best},
        "treat_all": {name: average.interval(row) for name, row in zip(names, scores, strict=True)},
        "advantage_over": leads,
        "current_practice": average.interval(realised),
        "advantage_over_current_practice": average.interval(ours - realised),
        "assigned": {name: average.mean(chosen == at) for at, name in enumerate(names)},
    }


def effects(scores: np.ndarray, sample: Sample, reference: int, average: Averager) -> dict[str, Interval]:
    others = (at for at in range(len(scores)) if at != reference)
    return {sample.arms.names[at]: average.interval(scores[at] - scores[reference]) for at in others}


def subgroup_effects(
    scores: np.ndarray, sample: Sample, reference: int, column: pd.Series, average: Averager
) -> list[dict[str, Any]]:
    found = []
    for name, rows in _groups(column).items():
        if rows.sum() >= LEAST_ROWS and len(np.unique(sample.arm[rows])) == len(sample.arms):
            within = effects(scores[:, rows], sample, reference, average[rows])
            found.append({"column": column.name, "group": name, "rows": int(rows.sum()), "effects": within})
    return found


def quantile_effects(
    sample: Sample, reference: int, inverse: np.ndarray, cdfs: np.ndarray, grid: np.ndarray, average: Averager
) -> dict[str, dict[str, Interval]]:
    """Differences between quantiles of the arms' whole distributions, from doubly robust estimates of their CDFs."""
    order = np.argsort(sample.y)
    y, quantiles = sample.y[order], list[list[tuple]]()
    for weights, predicted in zip(inverse, cdfs, strict=True):
        weights = weights / average.mean(weights)
        correction = predicted @ (average.weight * (1 - weights))
        curve = np.maximum.accumulate((average.weight * weights)[order].cumsum() + np.interp(y, grid, correction))
        quantiles.append([])
        for level in QUANTILES:
            value = y[min(int(np.searchsorted(curve, level)), len(y) - 1)]
            near = predicted[np.abs(grid - value).argmin()]
            influence = near + weights * ((sample.y <= value) - near)
            # Woodruff's method: the CDF's interval, read back through the curve, gives the slope.
            reach = 2 * np.fmax(average.error(influence), 1e-9)
            low, high = y[np.minimum(np.searchsorted(curve, [level - reach, level + reach]), len(y) - 1)]
            quantiles[-1].append((value, influence * (high - low) / (2 * reach)))
    return {
        name: {
            str(level): average.around(float(own[0] - base[0]), average.error(own[1] - base[1]))
            for level, own, base in zip(QUANTILES, quantiles[at], quantiles[reference], strict=True)
        }
        for at, name in enumerate(sample.arms.names)
        if at != reference
    }


def _groups(column: pd.Series) -> dict[str, np.ndarray]:
    """The commonest values of a column, or its thirds."""
    if isinstance(column.dtype, pd.CategoricalDtype) or column.nunique() <= MOST_GROUPS:
        common = column.value_counts().index[:MOST_GROUPS].sort_values()
        groups = {show(value): (column == value).to_numpy() for value in common}
    else:
        low, high = column.quantile([1 / 3, 2 / 3], interpolation="lower")
        groups = {
            f"up to {show(low)}": (column <= low).to_numpy(),
            f"over {show(low)}, up to {show(high)}": ((column > low) & (column <= high)).to_numpy(),
            f"over {show(high)}": (column > high).to_numpy(),
        }
    return groups | {"missing": column.isna().to_numpy()}


def show(value: Any) -> str:
    if value is None or value != value:
        return "unknown"
    if isinstance(value, pd.Timestamp):
        return str(value.date())
    if isinstance(value, float | np.floating):
        return f"{value:,.0f}" if 1000 <= abs(float(value)) < 1e15 else f"{value:.4g}"
    return str(value)
