"""Whether the arms are comparable: propensities, effective sample sizes and covariate balance."""

from typing import Any

import numpy as np

from ccn_tasks.data.study.encodings.encoding import Encoder
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.evaluation.estimates.means import Averager
from ccn_tasks.evaluation.estimates.policy import floors
from ccn_tasks.model.stacks.propensity import POOR, THIN

MOST_BALANCED = 40


def overlap(
    sample: Sample, propensities: np.ndarray, inverse: np.ndarray, supported: np.ndarray, average: Averager
) -> dict[str, Any]:
    """The `overlap` of metrics.json. `propensities` and their `inverse` weights are (arms, rows)."""
    weights = inverse * sample.weight
    arms = {}
    for at, name in enumerate(sample.arms.names):
        own = (sample.arm == at) & sample.near
        arms[name] = {
            "rows": int(own.sum()),
            "effective_rows": weights[at].sum() ** 2 / (weights[at] ** 2).sum(),
            "histogram": np.histogram(propensities[at, own], 20, (0, 1))[0],
            "histogram_of_others": np.histogram(propensities[at, ~own], 20, (0, 1))[0],
        }
    return {
        "propensity": "estimated" if sample.propensity is None else "known",
        "supported": 1 - _with_unheard(sample, ~supported, average),
        "no_overlap": _with_unheard(sample, np.any(~reachable(sample, propensities), axis=0), average),
        "weights_capped": int(((propensities < floors(sample)[:, None]) & (inverse > 0)).sum()),
        "arms": arms,
        "balance": _balance(sample, (inverse > 0) * sample.weight, weights),
    }


def reachable(sample: Sample, propensities: np.ndarray) -> np.ndarray:
    """Whether each row had a chance of each arm, as (arms, rows).

    An estimated propensity is slow to reach zero. So rows below the common support, where nobody got the arm, have no
    chance either, if they are enough for the rule of three to show that their chance is poor.
    """
    least = floors(sample)[:, None]
    within = propensities >= least
    if sample.propensity is not None:
        return within
    got = (sample.arm == np.arange(len(propensities))[:, None]) & sample.near
    below = propensities < np.where(got, propensities, np.inf).min(1, keepdims=True)
    units = np.array([[len(np.unique(sample.key[rows]))] for rows in below])
    return within & ~(below & (units * least * POOR / THIN >= 3))


def _with_unheard(sample: Sample, flags: np.ndarray, average: Averager) -> float:
    """The share of people who are flagged, or who dropped out and have nobody like them to stand for them."""
    unheard = np.array([sample.notes.get("unheard", {}).get(name, 0.0) for name in sample.arms.names])
    return 1.0 if flags.all() else average.mean(np.where(flags, 1.0, unheard[sample.arm]))


def _balance(sample: Sample, plain: np.ndarray, weighted: np.ndarray) -> list[dict[str, Any]]:
    """For the least balanced features, the widest gap between two arms' means, in standard deviations."""
    encoder = Encoder.learn(sample.covariates)
    x = encoder.features(sample.covariates)
    spread = np.sqrt(np.mean([x[row > 0].var(0) for row in plain], 0)) + 1e-9
    before, after = (
        np.ptp((w / w.sum(1, keepdims=True)).astype(np.float32) @ x, axis=0) / spread for w in (plain, weighted)
    )
    names = [name if level is None else f"{name} = {level or 'missing'}" for name, level in encoder.sources]
    worst = np.argsort(-np.maximum(before, after), kind="stable")[:MOST_BALANCED]
    return [{"covariate": names[at], "before": float(before[at]), "after": float(after[at])} for at in worst]
