"""What an evaluation says of the study and of the model, apart from any effect or policy."""

from typing import Any, TypedDict

import numpy as np

from ccn_tasks.data.study.sample import Sample
from ccn_tasks.evaluation.crossfit.measures import Forecasts
from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.estimates.confounding.trimming import groups_with
from ccn_tasks.evaluation.inference.calibration import Calibration, by_arm
from ccn_tasks.evaluation.policies.trees import Rule

OFTEN = 0.05  # the share of zeros above which an outcome counts as often zero
COVERS = (
    "Each interval covers the average value of the fold policies, each learned without its own fold. A model fitted "
    "on all rows is a close relative of those policies, and usually a little better."
)


class Driver(TypedDict):
    covariate: str
    shift: float
    changed: float


def calibration(pooled: Pooled) -> Calibration:
    """Return the coverage and proper scores on held-out rows, beside those of a baseline that ignores covariates."""
    ours = pooled[Forecasts]
    baseline_crps, baseline_log_score = pooled.joined([fold.plain for fold in pooled.folds])
    scores = {"crps": ours.crps, "baseline_crps": baseline_crps, "crps_gain": baseline_crps - ours.crps}
    scores |= {"log_score": ours.log_score, "baseline_log_score": baseline_log_score}
    return by_arm(pooled.comparable, ours.pit, scores)


def model_error(pooled: Pooled) -> dict[str, float]:
    """Return the estimated error of each arm's predicted quantiles, in standard deviations."""
    return dict(zip(pooled.sample.arms.names, pooled.model_errors, strict=True))


def unsupported_groups(pooled: Pooled) -> list[Rule]:
    """Return rules that describe the groups in which most people have no similar training rows in some arm."""
    return groups_with(pooled, ~pooled.held.supported, "unsupported")


def drivers(pooled: Pooled) -> list[Driver]:
    """Return each covariate's permutation importance, with the greatest first."""
    rows = pooled.drivers.iterrows()
    return [{"covariate": name, "shift": row["shift"], "changed": row["changed"]} for name, row in rows]


def facts(pooled: Pooled) -> dict[str, Any]:
    """Return the `study` entry of metrics.json: the sample's notes, sizes and column roles, and the goal."""
    sample = pooled.seen
    roles = sample.roles
    reference = sample.arms.reference
    own = {
        "rows": len(sample),
        "units": len(np.unique(sample.key)),
        "row": _row_noun(sample),
        "folds": len(pooled.folds),
        "treatment": roles.treatment,
        "outcome": roles.outcomes[0],
        "received": roles.received,
        "dose": roles.dose,
        "cause": roles.cause,
        "better": "higher",
        "has_utility": pooled.goal.has_utility,
        "weighs_risk": pooled.goal.weighs_risk,
        "reference": None if reference is None else sample.arms.names[reference],
        "covariates": list(sample.covariates),
    }
    if pooled.folds:
        own |= {
            "outcome_type": pooled.folds[0].outcome_types[0],
            "outcome_types": dict(zip(roles.outcomes, pooled.folds[0].outcome_types, strict=True)),
            "better_outcome": "lower" if pooled.lower_is_better else "higher",
            "adds_up": _adds_up(pooled),
            "open_to": dict(zip(sample.arms.names, map(pooled.average.share, pooled.held.open), strict=True)),
        }
    return sample.notes | pooled.goal.describe() | own


def _row_noun(sample: Sample) -> str:
    """Return the report's noun for a row: "unit" in a roll-out, "row" if rows may repeat a person, else "person"."""
    roles = sample.roles
    if roles.time:
        return "unit"
    is_repeated = len(np.unique(sample.key)) < len(sample) and not sample.notes.get("copies")
    return "row" if is_repeated and not (roles.id and roles.cluster) else "person"


def _adds_up(pooled: Pooled) -> bool:
    """Return whether a total of the utility over the rows is meaningful, as it is for money or a count of events.

    That is taken to be so if the arms have costs, or if the outcome is an amount that is often zero.
    """
    sample = pooled.seen
    if pooled.goal.weighs_risk or sample.horizon or sample.roles.outcomes[0] in sample.notes.get("scores", ()):
        return False
    return bool(pooled.goal.costs or (sample.y.min() == 0 and np.mean(sample.y == 0) > OFTEN))
