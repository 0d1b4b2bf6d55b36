"""The real studies, from file to scored cohort, with the effects beside DoubleML's."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import sets
from ccn_tasks import load
from ccn_tasks.bundle.export import export
from ccn_tasks.cohorts.scoring import score_file
from ccn_tasks.data.study.encodings.encoding import Encoder
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.decision.goal import Goal
from ccn_tasks.evaluation.cross_fitting import evaluate
from ccn_tasks.evaluation.estimates import projection
from ccn_tasks.evaluation.report.numbers import spell, spell_p
from ccn_tasks.fitting.fit import fit
from ccn_tasks.settings import Settings

CONTRAST = {"star": "small", "hillstrom": "Mens E-Mail"}
# One term of each projection is shown. It is named as a subgroup, which makes sure of its place.
PROJECTED = {"star": "experiencek", "nsw": "age", "hillstrom": "recency", "nhefs": "age", "thornton": "distvct"}


def measure(name: str, data: Path) -> dict[str, Any]:
    sample, settings = sets.study(name, data), Settings(device="cpu")
    found = evaluate(sample, Goal.of(sample.arms), settings, [PROJECTED[name]]).metrics
    arm, reference = sample.arms.index(CONTRAST.get(name, 1)), sample.arms.reference
    with tempfile.TemporaryDirectory() as folder:
        export(fit(sample, settings), folder)
        scored = score_file(load(folder), data / "studies" / sets.STUDIES[name][0], Path(folder, "scores.parquet"))
    label = sample.arms.names[arm]
    terms = found["projection"][label]
    term = PROJECTED[name]
    return {
        "outcome": found["study"]["outcome_type"],
        "scored": scored["rows"],
        **{key: found["calibration"][key] for key in ("baseline_crps", "crps_gain", "coverage_90")},
        "difference": float(sample.y[sample.arm == arm].mean() - sample.y[sample.arm == reference].mean()),
        "heterogeneity": found["heterogeneity"]["p"],
        "term": term,
        "ours": {
            "average effect": found["average_effect"][label],
            "effect on the treated": found["effect_on_treated"][label],
            "projection": terms[term],
            "robustness value": found["sensitivity"]["average_effect"][label]["robustness_value"],
        },
        "doubleml": _doubleml(sample[np.isin(sample.arm, (arm, reference))], arm, list(terms), term),
    }


def table(results: dict[str, dict[str, Any]]) -> str:
    """From what `measure` returned for each study. A column for each."""
    columns = {name: _column(found) for name, found in results.items()}
    lines = [["", *columns], ["---"] * (len(columns) + 1)]
    lines += [[row, *(column[row] for column in columns.values())] for row in next(iter(columns.values()), ())]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _column(found: dict[str, Any]) -> dict[str, str]:
    gain, base, covered = found["crps_gain"], found["baseline_crps"]["estimate"], found["coverage_90"]
    cells = {
        "rows scored": f"{found['scored']:,}",
        "CRPS gain over the baseline": f"{gain['estimate'] / base:.2%} ± {gain['se'] / base:.2%}",
        "in the 90% interval": f"{covered['estimate']:.1%} ± {covered['se']:.1%}",
        "difference in means": f"{found['difference']:.4g}",
    }
    for quantity in found["ours"]:
        for side, title in (("ours", quantity), ("doubleml", f"{quantity}, DoubleML")):
            value = found[side][quantity]
            cells[title] = spell(value) if isinstance(value, dict) else f"{value:.1%}"
    return cells | {"the projection's term": found["term"], "heterogeneity": spell_p(found["heterogeneity"])}


def _doubleml(sample: Sample, arm: int, terms: list[str], term: str) -> dict[str, Any]:
    """The interactive regression model, with forests for the outcome and a logit for the arm, on two arms' rows.

    It is given no clusters and no weights.
    """
    from doubleml import DoubleMLData, DoubleMLIRM
    from sklearn.ensemble import RandomForestRegressor
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import KFold

    x = Encoder.learn(sample.covariates).features(sample.covariates).astype(float)
    data = DoubleMLData.from_arrays(x, sample.y, (sample.arm == arm) * 1)
    forest = RandomForestRegressor(100, min_samples_leaf=max(5, len(x) // 200), max_features=0.5, random_state=0)
    every = dict(each for _, column in sample.covariates.items() for each in projection.terms_of(column))
    basis = pd.DataFrame({name: every[name] for name in terms if name in every}).assign(intercept=1.0)

    def model(score: str) -> Any:
        unfitted = DoubleMLIRM(data, forest, LogisticRegression(C=0.1), score=score)
        return unfitted.set_sample_splitting(list(KFold(5, shuffle=True, random_state=0).split(x)))

    def interval(row: pd.Series) -> dict[str, float]:
        return {"estimate": float(row["coef"]), "low": float(row.iloc[-2]), "high": float(row.iloc[-1])}

    with warnings.catch_warnings(action="ignore"):
        average = model("ATE").fit()
        same = {"d": {name: values[:, :, 0] for name, values in average.predictions.items()}}
        return {
            "average effect": interval(average.summary.iloc[0]),
            "effect on the treated": interval(model("ATTE").fit(external_predictions=same).summary.iloc[0]),
            "projection": interval(average.cate(basis).summary.loc[term]),
            "robustness value": float(average.sensitivity_analysis().sensitivity_params["rv"][0]),
        }
