"""All that an evaluation estimates. Their results, under their keys, are metrics.json: see docs/evaluation.md.

To add one, write a function from `Pooled` to a typed result, and list it in `ESTIMANDS`. To show it, list a section
under its key in `report/findings.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ccn_tasks.data.study.sample import Sample
from ccn_tasks.decision.goal import Goal
from ccn_tasks.designs.design import Design
from ccn_tasks.designs.treatments import take_up
from ccn_tasks.evaluation.crossfit.measures import (
    Cdfs,
    Forecasts,
    Further,
    Measure,
    OutcomeTails,
    Risk,
    SeenCdf,
    Tails,
    UntakenCdfs,
    Values,
)
from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.estimates import compliers, effects, population, study, subgroups
from ccn_tasks.evaluation.estimates.causes import each_cause
from ccn_tasks.evaluation.estimates.confounding.overlap import overlap
from ccn_tasks.evaluation.estimates.confounding.sensitivity import sensitivity
from ccn_tasks.evaluation.estimates.dose_response import dose_response
from ccn_tasks.evaluation.estimates.outcomes import each_outcome
from ccn_tasks.evaluation.estimates.projection import project
from ccn_tasks.evaluation.estimates.survival import survival
from ccn_tasks.evaluation.inference.policy import PolicyValues
from ccn_tasks.evaluation.policies import budgets, simple_rules
from ccn_tasks.evaluation.policies.frontier import frontiers
from ccn_tasks.evaluation.policies.recommendation import recommend

Applies = Callable[[Sample, Goal], bool]
Need = type[Measure] | Callable[[Goal], type[Measure]]  # a function, where the kind depends on the goal


def _always(sample: Sample, goal: Goal) -> bool:
    return True


def _has_reference(sample: Sample, goal: Goal) -> bool:
    return goal.arms.reference is not None


def _has_several_outcomes(sample: Sample, goal: Goal) -> bool:
    return len(sample.outcomes) > 1


def _weighs_risk(sample: Sample, goal: Goal) -> bool:
    return goal.weighs_risk


def _is_taken_or_not(sample: Sample, goal: Goal) -> bool:
    return bool(sample.roles.received) and not take_up.is_amount(sample)


def _for_designs_with(name: str) -> Applies:
    return lambda sample, goal: name in Design.of(sample).estimands


@dataclass(frozen=True)
class Estimand:
    """A function that computes some keys of metrics.json, when it applies, and the measures that it needs.

    Its keys are null in a study to which it does not apply.
    """

    keys: Sequence[str]
    estimate: Callable[[Pooled], Mapping[str, object]]
    applies: Applies = _always
    needs: Sequence[Need] = ()  # the measures that each fold must compute

    @classmethod
    def named(cls, key: str, estimate: Callable[[Pooled], object], *details: Any, **more: Any) -> Self:
        """Return an estimand that stores the result of `estimate` under one `key`."""
        return cls([key], lambda pooled: {key: estimate(pooled)}, *details, **more)

    @classmethod
    def typed(
        cls, result: type, estimate: Callable[[Pooled], Mapping[str, object]], *details: Any, **more: Any
    ) -> Self:
        """Return an estimand whose keys are the fields of `result`, the `TypedDict` that `estimate` returns."""
        return cls(list(result.__annotations__), estimate, *details, **more)


ESTIMANDS = [
    Estimand.typed(PolicyValues, lambda pooled: pooled.policy_values, needs=[Values]),
    Estimand.named("recommendation", recommend),
    Estimand.named("model_error", study.model_error, _weighs_risk, [Forecasts, Risk]),
    Estimand.named("interval_covers", lambda pooled: study.COVERS),
    Estimand.named("rules", simple_rules.own_rules),
    Estimand.named("tree", simple_rules.policy_tree),
    Estimand.named("average_outcome", lambda pooled: effects.under_each_arm(pooled, pooled.outcome_valuers[0])),
    Estimand.named(
        "average_effect", lambda pooled: effects.on_average(pooled, pooled.outcome_valuers[0]), _has_reference
    ),
    Estimand.named("plain_effect", effects.plain_effect, _has_reference),
    Estimand.named("relative_effect", lambda pooled: effects.relative(pooled, 0), _has_reference),
    Estimand.named("effect_on_treated", effects.on_treated, _has_reference),
    Estimand.named("projection", project, _has_reference),
    Estimand.typed(population.DistributionEffects, population.distribution_effects, _has_reference, [Cdfs]),
    Estimand.typed(subgroups.Subgroups, subgroups.subgroups, _has_reference),
    Estimand.typed(compliers.Compliers, compliers.compliers, _for_designs_with("compliers")),
    Estimand.named("complier_quantile_effects", compliers.quantile_effects, _is_taken_or_not, [Cdfs, UntakenCdfs]),
    Estimand.named("dose_response", dose_response, _for_designs_with("dose_response"), [Cdfs]),
    Estimand.named("outcomes", each_outcome, _has_several_outcomes, [Forecasts, Further]),
    Estimand.named("frontiers", frontiers, _has_several_outcomes, [Further]),
    Estimand.named("heterogeneity", effects.heterogeneity),
    Estimand.named("distributions", population.distributions, needs=[Cdfs]),
    Estimand.named("survival", survival, _for_designs_with("survival"), [Cdfs, SeenCdf]),
    Estimand.named("causes", each_cause, _for_designs_with("causes"), [Cdfs, SeenCdf]),
    Estimand.named("calibration", study.calibration, needs=[Forecasts]),
    Estimand.named("overlap", overlap),
    Estimand.named("unsupported_groups", study.unsupported_groups),
    Estimand.named("sensitivity", sensitivity, needs=[Tails, OutcomeTails.unless_the_utility]),
    Estimand.named("drivers", study.drivers),
    Estimand.named("budget", budgets.budget),
]
DESIGNS_OWN = ("event_study", "earlier_trends")  # the keys that only `Identification.own_estimates` gives


def needed(sample: Sample, goal: Goal) -> list[type[Measure]]:
    """Return the kinds of measure that each fold must compute, for the estimands that apply."""
    needs = [need for estimand in ESTIMANDS if estimand.applies(sample, goal) for need in estimand.needs]
    return list(dict.fromkeys(need if isinstance(need, type) else need(goal) for need in needs))


def estimate_all(pooled: Pooled) -> dict[str, Any]:
    """Compute every estimand, and return all of metrics.json except the verdict."""
    metrics: dict[str, Any] = {}
    for estimand in ESTIMANDS:
        applies = pooled.folds and estimand.applies(pooled.seen, pooled.goal)
        metrics |= estimand.estimate(pooled) if applies else dict.fromkeys(estimand.keys)
    metrics |= dict.fromkeys(DESIGNS_OWN) | pooled.design.identification.own_estimates(pooled.seen)
    return metrics | {"design": pooled.seen.notes["design"]["name"], "study": study.facts(pooled)}
