"""Which policy to recommend: the simplest that the evidence supports, with what it is worth and what it costs."""

from typing import TypedDict

import numpy as np

from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.inference.policy import best_rival
from ccn_tasks.intervals import Interval, is_positive, scaled


class Option(TypedDict):
    kind: str
    name: str | None
    gain: Interval
    over_current_practice: Interval
    spent: float | None
    assigned: dict[str, float]


class Recommendation(Option):
    clear: bool
    against: str | None
    people: int
    total: Interval
    options: list[Option]


def recommend(pooled: Pooled) -> Recommendation:
    """Our policy if it beats all that ignore who people are, and otherwise the best of those whose gain is clear.

    Gains are over giving everyone the reference arm. They are over current practice if there is no reference, or if
    that is over the budget or itself the best. Every other policy is among the `options`, with its gain over the same.
    No gain is clear if it rests on a design that was guessed, where another gives a different answer.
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
    if is_positive(personal["gain"]):
        if beats_rivals:
            proven = [personal]
        elif (against or at_random) and not any(each["kind"] == "treat_all" for each in proven):
            proven.append(personal)  # a lottery is no simpler to run than a ranking
    best = max(proven or [*allowed, personal], key=lambda each: each["gain"]["estimate"])
    people = round(pooled.sample.counts.sum())
    return {
        **best,
        "clear": bool(proven) and not pooled.sample.notes["design"]["disagreement"],
        "against": against,
        "people": people,
        "total": scaled(best["gain"], people),
        "options": [personal, *at_random, *(each for at, each in enumerate(treat_all) if at != reference), *rules],
    }
