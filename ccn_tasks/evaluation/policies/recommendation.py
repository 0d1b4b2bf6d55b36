"""Which policy to recommend: the simplest that the evidence supports, with what it is worth and what it costs."""

from typing import TypedDict

import numpy as np

from ccn_tasks.data.study.dropped import NO_OVERLAP, POOR_OVERLAP
from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.inference.policy import along, best_rival
from ccn_tasks.intervals import SIGNIFICANT, Interval, is_positive, scaled


class Option(TypedDict):
    kind: str
    name: str | None
    gain: Interval
    over_current_practice: Interval
    spent: float | None
    assigned: dict[str, float]


class Recommendation(Option):
    clear: bool
    withheld: str | None  # why it is not clear
    targeting_helps: bool
    against: str | None
    people: int
    total: Interval
    options: list[Option]


def recommend(pooled: Pooled) -> Recommendation:
    """Return the policy to recommend: ours if it beats every untargeted one, else the best with a clear gain.

    Gains are over giving everyone the reference arm. They are over current practice if there is no reference, or if
    that is over the budget or itself the best. Every other policy is among the `options`, with its gain over the same.
    This is the evaluation's one decision: the verdict, the checks and the report only put it into words.
    """
    valuer = pooled.valuer
    beats_rivals = pooled.policy_values["advantage"]["low"] > 0
    names = pooled.sample.arms.names
    reference = pooled.sample.arms.reference
    rival = best_rival(valuer, pooled.rivals)
    within_budget = [each.arm for each in pooled.rivals if each.is_treat_all]
    if reference not in within_budget or (not beats_rivals and rival.is_treat_all and rival.arm == reference):
        reference = None
    against = None if reference is None else names[reference]

    def option(kind: str, name: str | None, policy: np.ndarray) -> Option:
        gain = over_practice = valuer.over_practice(policy, pooled.sample.arm, pooled.held.realised)
        if reference is not None:
            gain = valuer.interval(policy - valuer.giving(pooled.treat_all[reference]))
        return {
            "kind": kind,
            "name": name,
            "gain": gain,
            "over_current_practice": over_practice,
            "spent": (policy * pooled.held.costs).sum(0) @ pooled.sample.counts if pooled.goal.costs else None,
            "assigned": valuer.shares(policy, names),
        }

    personal = option("policy", None, valuer.giving(pooled.chosen))
    treat_all = [option("treat_all", name, valuer.giving(pooled.treat_all[at])) for at, name in enumerate(names)]
    at_random = [] if rival.is_treat_all else [option("at_random", names[rival.arm], valuer.drawing(rival))]
    rules = [option("rule", name, valuer.giving(arms)) for name, arms in pooled.rules.items()]

    affordable = [arm for arm in within_budget if arm != reference]
    allowed = [*at_random, *(treat_all[at] for at in affordable)]
    # The best of several owes some of its lead to luck.
    proven = [each for each in allowed if is_positive(each["gain"], len(names) - 1)]
    if beats_rivals and is_positive(personal["gain"]):
        proven = [personal]
    in_reach = [each for each in proven if each is personal or _is_in_reach(pooled, each)]
    best = max(in_reach or proven or [*allowed, personal], key=lambda each: each["gain"]["estimate"])
    fallback = None if reference is None else treat_all[reference]
    obstacles = _obstacles(pooled) | {
        "chance": not proven and not is_positive(personal["gain"]),
        "targeting": not proven,
        "reach": not in_reach,
        "cost": _has_unweighed_cost(pooled, best, fallback),
        "practice": best["over_current_practice"]["high"] < 0 and not pooled.policy_values["over_budget"],
    }
    withheld = next((reason for reason, applies in obstacles.items() if applies), None)
    if withheld == "targeting":
        best = personal
    people = round(pooled.sample.counts.sum())
    return {
        **best,
        "clear": withheld is None,
        "withheld": withheld,
        "targeting_helps": bool(beats_rivals and not any(_obstacles(pooled).values())),
        "against": against,
        "people": people,
        "total": scaled(best["gain"], people),
        "options": [personal, *at_random, *(each for at, each in enumerate(treat_all) if at != reference), *rules],
    }


def _obstacles(pooled: Pooled) -> dict[str, bool]:
    """Return, by name, whether each problem that rules out any recommendation applies, such as no overlap."""
    sample = pooled.sample
    own = pooled.design.identification.own_estimates(sample)
    return {
        "overlap": pooled.no_overlap >= NO_OVERLAP,
        "design": bool(sample.notes["design"]["disagreement"]),
        "earlier_trends": (own.get("earlier_trends") or {"p": 1})["p"] < SIGNIFICANT,
        "utility": sample.roles.cause is not None and not pooled.goal.has_utility,
    }


def _is_in_reach(pooled: Pooled, option: Option) -> bool:
    """Return whether nearly everyone had a real probability of the arm that this untargeted option gives them."""
    arms = pooled.treat_all[pooled.sample.arms.names.index(str(option["name"]))]
    return pooled.average.share(~along(pooled.reachable, arms)) <= POOR_OVERLAP


def _has_unweighed_cost(pooled: Pooled, best: Option, fallback: Option | None) -> bool:
    """Return whether `best` costs more than the reference arm, with no budget or cutoff to weigh that cost."""
    goal = pooled.goal
    if best["spent"] is None or goal.budget is not None or goal.cutoff is not None:
        return False
    return bool(best["spent"] > ((fallback and fallback["spent"]) or 0))
