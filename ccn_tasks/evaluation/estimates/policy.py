"""Policy values by augmented inverse propensity weighting (AIPW), which is doubly robust."""

from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.data.study.sample import Sample
from ccn_tasks.evaluation.estimates.means import Averager
from ccn_tasks.regression.propensity import THIN

KNOWN_FLOOR = 0.005


def floors(sample: Sample) -> np.ndarray:
    """For each arm, the propensity below which a row's weight stops growing."""
    thin = THIN * np.bincount(sample.arm, sample.weight, len(sample.arms)) / sample.weight.sum()
    return thin if sample.propensity is None else np.minimum(thin, KNOWN_FLOOR)


def inverse_weights(sample: Sample, propensities: np.ndarray) -> np.ndarray:
    """The inverse propensity weights 1[arm = a] / e_a(x), capped, as (arms, rows) like the propensities."""
    given = sample.arm == np.arange(len(sample.arms))[:, None]
    return given / np.maximum(propensities, np.maximum(floors(sample), 1e-6)[:, None])


def aipw_scores(predicted: np.ndarray, realised: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    """For each arm and row, a score whose mean is the arm's value if either the model or the propensity is right."""
    return predicted + inverse * (realised - predicted)


def along(scores: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """From a table of (arms, rows), each row's entry for its `chosen` arm."""
    return scores[chosen, np.arange(len(chosen))]


def values(
    scores: np.ndarray, chosen: np.ndarray, realised: np.ndarray, names: list[str], average: Averager
) -> dict[str, Any]:
    """The value of the `chosen` arms, of each treat-all policy and of current practice, and their differences."""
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
        "assigned": {name: average.share(chosen == at) for at, name in enumerate(names)},
    }


def show(value: Any) -> str:
    """A value as a report prints it."""
    if value is None or value != value:
        return "unknown"
    if isinstance(value, pd.Timestamp):
        return str(value.date())
    if isinstance(value, float | np.floating):
        return f"{value:,.0f}" if 1000 <= abs(float(value)) < 1e15 else f"{value:.4g}"
    return str(value)
