"""What an evaluation says of the study and of the model, apart from any effect or policy."""

from typing import Any, TypedDict

from ccn_tasks.evaluation.crossfit.measures import Forecasts
from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.estimates.confounding.trimming import groups_with
from ccn_tasks.evaluation.inference.calibration import Calibration, by_arm
from ccn_tasks.evaluation.policies.trees import Rule

COVERS = (
    "Each interval covers the average value of the fold policies, each learned without its own fold. A model fitted "
    "on all rows is a close relative of those policies, and usually a little better."
)


class Driver(TypedDict):
    covariate: str
    shift: float
    changed: float


def calibration(pooled: Pooled) -> Calibration:
    """Coverage, and the proper scores beside those of a baseline that ignores the covariates."""
    ours = pooled[Forecasts]
    baseline_crps, baseline_log_score = pooled.joined([fold.plain for fold in pooled.folds])
    scores = {"crps": ours.crps, "baseline_crps": baseline_crps, "crps_gain": baseline_crps - ours.crps}
    scores |= {"log_score": ours.log_score, "baseline_log_score": baseline_log_score}
    return by_arm(pooled.comparable, ours.pit, scores)


def model_error(pooled: Pooled) -> dict[str, float]:
    """How far each arm's predicted quantiles may be off, in standard deviations."""
    return dict(zip(pooled.sample.arms.names, pooled.model_errors, strict=True))


def unsupported_groups(pooled: Pooled) -> list[Rule]:
    """The kinds of people for whom the model mostly cannot speak."""
    return groups_with(pooled, ~pooled.held.supported, "unsupported")


def drivers(pooled: Pooled) -> list[Driver]:
    """Each covariate's permutation importance, with the greatest first."""
    rows = pooled.drivers.iterrows()
    return [{"covariate": name, "shift": row["shift"], "changed": row["changed"]} for name, row in rows]


def facts(pooled: Pooled) -> dict[str, Any]:
    """The sample's notes, the goal, and what the report calls things by."""
    sample = pooled.sample
    names = sample.arms.names
    reference = sample.arms.reference
    own = {
        "rows": len(sample),
        "units": pooled.average.units,
        "folds": len(pooled.folds),
        "treatment": sample.roles.treatment,
        "outcome": sample.roles.outcomes[0],
        "outcome_type": pooled.folds[0].outcome_types[0],
        "outcome_types": dict(zip(sample.roles.outcomes, pooled.folds[0].outcome_types, strict=True)),
        "received": sample.roles.received,
        "dose": sample.roles.dose,
        "better": "higher",
        "better_outcome": "lower" if pooled.lower_is_better else "higher",
        "weighs_risk": pooled.goal.weighs_risk,
        "reference": None if reference is None else names[reference],
        "open_to": dict(zip(names, map(pooled.average.share, pooled.held.open), strict=True)),
        "covariates": list(sample.covariates),
    }
    return sample.notes | pooled.goal.describe() | own
