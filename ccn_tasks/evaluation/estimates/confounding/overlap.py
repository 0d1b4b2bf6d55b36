"""Whether the arms are comparable: propensities, effective sample sizes and covariate balance."""

from typing import TypedDict

import numpy as np

from ccn_tasks.data.study.encodings.encoding import Encoder
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.estimates.confounding.trimming import Trimming, trimmed

MOST_BALANCED = 40


class ArmOverlap(TypedDict):
    rows: int
    effective_rows: float
    histogram: np.ndarray
    histogram_of_others: np.ndarray


class Balance(TypedDict):
    covariate: str
    before: float
    after: float


class Overlap(Trimming):
    propensity: str
    supported: float
    no_overlap: float
    weights_capped: int
    arms: dict[str, ArmOverlap]
    balance: list[Balance]


def overlap(pooled: Pooled) -> Overlap:
    """Return the overlap diagnostics: propensity histograms, effective sample sizes, balance and trimmed effects."""
    sample = pooled.sample
    propensities = pooled.propensities
    weights = pooled.inverse * sample.weight
    arms: dict[str, ArmOverlap] = {}
    for at, (name, own) in enumerate(zip(sample.arms.names, sample.given, strict=True)):
        arms[name] = {
            "rows": int(own.sum()),
            "effective_rows": weights[at].sum() ** 2 / (weights[at] ** 2).sum(),
            "histogram": np.histogram(propensities[at, own], 20, (0, 1))[0],
            "histogram_of_others": np.histogram(propensities[at, ~own], 20, (0, 1))[0],
        }
    return {
        "propensity": "known" if pooled.design.identification.knows_propensities else "estimated",
        "supported": 1 - pooled.share_with_dropouts(~pooled.held.supported),
        "no_overlap": pooled.no_overlap,
        "weights_capped": int(((propensities < pooled.floors) & sample.given).sum()),
        "arms": arms,
        "balance": _balance(sample, sample.given * sample.weight, weights),
        **trimmed(pooled),
    }


def _balance(sample: Sample, plain: np.ndarray, weighted: np.ndarray) -> list[Balance]:
    """Return the largest standardised mean difference between arms, before and after weighting, worst first."""
    encoder = Encoder.learn(sample.covariates)
    x = encoder.features(sample.covariates)
    spread = np.sqrt(np.mean([x[row > 0].var(0) for row in plain], 0)) + 1e-9
    before, after = (
        np.ptp((w / w.sum(1, keepdims=True)).astype(np.float32) @ x, axis=0) / spread for w in (plain, weighted)
    )
    names = [name if level is None else f"{name} = {level or 'missing'}" for name, level in encoder.sources]
    worst = np.argsort(-np.maximum(before, after), kind="stable")[:MOST_BALANCED]
    return [{"covariate": names[at], "before": float(before[at]), "after": float(after[at])} for at in worst]
