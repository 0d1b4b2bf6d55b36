"""The real studies, from file to scored cohort, with the average effect beside DoubleML's."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import sets
from ccn_tasks import load
from ccn_tasks.bundle.cohorts import score_file
from ccn_tasks.bundle.export import export
from ccn_tasks.data.encoding import Encoder
from ccn_tasks.data.sample import Sample
from ccn_tasks.decision.goal import Goal
from ccn_tasks.evaluation.cross_fitting import evaluate
from ccn_tasks.model.fitting import fit
from ccn_tasks.settings import Settings

CONTRAST = {"star": "small", "hillstrom": "Mens E-Mail"}


def measure(name: str, data: Path) -> dict[str, Any]:
    sample, settings = sets.study(name, data), Settings(device="cpu")
    found = evaluate(sample, Goal.of(sample.arms), settings).metrics
    arm, reference = sample.arms.index(CONTRAST.get(name, 1)), sample.arms.reference
    with tempfile.TemporaryDirectory() as folder:
        export(fit(sample, settings), folder)
        scored = score_file(load(folder), data / "studies" / sets.STUDIES[name][0], Path(folder, "scores.parquet"))
    return {
        "outcome": found["study"]["outcome_type"],
        "scored": scored["rows"],
        **{key: found["calibration"][key] for key in ("baseline_crps", "crps_gain", "coverage_90")},
        "effect": found["average_effect"][sample.arms.names[arm]],
        "difference": sample.y[sample.arm == arm].mean() - sample.y[sample.arm == reference].mean(),
        "doubleml": _doubleml(sample[np.isin(sample.arm, (arm, reference))], arm),
    }


def _doubleml(sample: Sample, arm: int) -> dict[str, float]:
    """The interactive regression model, with forests for the outcome and a logit for the arm. No clusters."""
    from doubleml import DoubleMLData, DoubleMLIRM
    from sklearn.ensemble import RandomForestRegressor
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import KFold

    encoder = Encoder.learn(sample.covariates)
    x = encoder.features(sample.covariates).astype(float)
    forest = RandomForestRegressor(100, min_samples_leaf=max(5, len(x) // 200), max_features=0.5, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        model = DoubleMLIRM(
            DoubleMLData.from_arrays(x, sample.y, (sample.arm == arm) * 1), forest, LogisticRegression(C=0.1)
        )
        model.set_sample_splitting(list(KFold(5, shuffle=True, random_state=0).split(x)))
        low, high = model.fit().confint().iloc[0]
    return {"estimate": model.coef[0], "low": low, "high": high}
