"""The contents of metrics.json, which docs/evaluation.md describes."""

from collections.abc import Sequence
from typing import Any

from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.estimates import calibration, effects, policy, population
from ccn_tasks.evaluation.estimates.compliers import compliers
from ccn_tasks.evaluation.estimates.confounding import sensitivity, trimming
from ccn_tasks.evaluation.estimates.confounding.overlap import overlap
from ccn_tasks.evaluation.estimates.dose_response import dose_response
from ccn_tasks.evaluation.estimates.means import Averager
from ccn_tasks.evaluation.estimates.outcomes import each_outcome
from ccn_tasks.evaluation.estimates.projection import project
from ccn_tasks.evaluation.estimates.subgroups import subgroups
from ccn_tasks.evaluation.estimates.times.survival import survival
from ccn_tasks.evaluation.policies import budgets, simple_rules
from ccn_tasks.evaluation.policies.frontier import frontiers
from ccn_tasks.evaluation.policies.recommendation import recommend
from ccn_tasks.evaluation.report.verdict import verdict

COVERS = (
    "Each interval covers the average value of the fold policies, each learned without its own fold. A model fitted "
    "on all rows is a close relative of those policies, and usually a little better."
)
NEED_REFERENCE = (
    "average_effect",
    "effect_on_treated",
    "projection",
    "quantile_effects",
    "chance_effects",
    "subgroup_effects",
    "subgroup_tests",
)


def measure(pooled: Pooled, groups: Sequence[str]) -> dict[str, Any]:
    """Every metric, from the pooled folds. `groups` are the columns that the user named as subgroups."""
    sample = pooled.sample
    average = pooled.average
    names = sample.arms.names
    outcomes = population.Outcomes(sample, pooled.folds[0].grid)
    metrics = policy_values(pooled)
    metrics |= {
        "recommendation": recommend(pooled, beats_rivals=metrics["advantage"]["low"] > 0),
        "model_error": dict(zip(names, pooled.model_errors, strict=True)) if pooled.nodes else None,
        "interval_covers": COVERS,
        "rules": {name: simple_rules.beside_ours(pooled, arms) for name, arms in pooled.rules.items()},
        "tree": simple_rules.policy_tree(pooled),
        "average_outcome": effects.under_each_arm(pooled, pooled.outcome_valuer()),
        **_effects(pooled, outcomes, groups),
        **compliers(pooled, outcomes),
        "dose_response": dose_response(pooled, outcomes),
        "outcomes": each_outcome(pooled),
        "frontiers": frontiers(pooled),
        "heterogeneity": effects.heterogeneity(pooled),
        "distributions": population.distributions(pooled, outcomes),
        "survival": survival(pooled, outcomes),
        "calibration": _calibration(pooled),
        "overlap": overlap(sample, pooled.propensities, pooled.inverse, pooled.held.supported, average),
        "unsupported_groups": trimming.groups_with(pooled, ~pooled.held.supported, "unsupported"),
        "sensitivity": sensitivity.of_advantage(pooled),
        "drivers": [{"covariate": name, **row} for name, row in pooled.drivers.iterrows()],
        "budget": _budget(pooled),
        "study": _study(pooled),
    }
    metrics["overlap"] |= trimming.trimmed(pooled)
    metrics["sensitivity"]["average_effect"] = metrics["average_effect"] and sensitivity.of_effects(pooled)
    return {"verdict": verdict(metrics)} | metrics


def policy_values(pooled: Pooled) -> dict[str, Any]:
    """The values of our policy, the treat-all policies and current practice, and our advantage over each."""
    treat_all = dict(zip(pooled.sample.arms.names, pooled.treat_all, strict=True))
    practice = pooled.sample.arm, pooled.held.realised
    return policy.values(pooled.valuer, pooled.chosen, treat_all, pooled.rivals, practice)


def _effects(pooled: Pooled, outcomes: population.Outcomes, groups: Sequence[str]) -> dict[str, Any]:
    if pooled.sample.arms.reference is None:
        return dict.fromkeys(NEED_REFERENCE)
    return {
        "average_effect": effects.on_average(pooled, pooled.outcome_valuer()),
        "effect_on_treated": effects.on_treated(pooled),
        "projection": project(pooled, groups),
        **population.distribution_effects(pooled, outcomes),
        **subgroups(pooled, groups),
    }


def _calibration(pooled: Pooled) -> dict[str, Any]:
    held = pooled.held
    baseline_crps, baseline_log_score = pooled.joined([fold.plain for fold in pooled.folds])
    scores = {"crps": held.crps, "baseline_crps": baseline_crps, "crps_gain": baseline_crps - held.crps}
    scores |= {"log_score": held.log_score, "baseline_log_score": baseline_log_score}
    return calibration.by_arm(pooled.sample, held.pit, scores)


def _budget(pooled: Pooled) -> dict[str, Any] | None:
    """With no costs, every arm but the reference is taken to cost 1."""
    sample = pooled.sample
    goal = pooled.goal
    if not goal.costs and sample.arms.reference is None:
        return None
    if (curve := budgets.gain_curve(pooled)) is None:
        return None
    spent = policy.along(pooled.held.costs, pooled.chosen) @ sample.counts
    budget = curve | {"cap": goal.budget, "rows": round(sample.counts.sum()), "spent": spent, "spend": None}
    if any(cost.has_y for cost in goal.costs or ()):
        # A budget counts each row once, whatever its weight.
        unweighted = Averager.of(sample.counts, sample.key)
        budget["spend"] = unweighted.interval(sample.counts.sum() * policy.along(pooled.cost_scores, pooled.chosen))
    return budget


def _study(pooled: Pooled) -> dict[str, Any]:
    sample = pooled.sample
    names = sample.arms.names
    reference = sample.arms.reference
    facts = {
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
    return sample.notes | pooled.goal.describe() | facts
