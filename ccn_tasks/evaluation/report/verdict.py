"""The findings of an evaluation, in plain words."""

import math
from collections.abc import Iterator

from ccn_tasks.data.study.dropped import NO_OVERLAP
from ccn_tasks.decision.goal import NEEDS_UTILITY
from ccn_tasks.evaluation.report import compliance, roll_outs, times
from ccn_tasks.evaluation.report.blocks import ByKey, parts_of
from ccn_tasks.evaluation.report.checks import BESIDE_THE_ACTION, Check, cause, checks, is_comparable
from ccn_tasks.evaluation.report.names import Metrics, Names, joined
from ccn_tasks.evaluation.report.numbers import amount, rough_percent, spell, spell_p, spell_strength
from ccn_tasks.intervals import SIGNIFICANT, Interval, is_positive, scaled

_WITHHELD = {  # what to do, for each reason why nothing is recommended that has no figure in it
    "overlap": "Do not act on these data alone.",
    "design": "Say how the treatment was assigned before you act on these data.",
    "earlier_trends": "Do not act on these data alone: the units that started were already moving differently.",
    "utility": f"{NEEDS_UTILITY} Give one for a recommendation.",
    "practice": "Keep to current practice, which does better than the best option here.",
}


def verdict(metrics: Metrics) -> Metrics:
    """Return the verdict in words: what to do, which arm works, whether targeting helps, and which checks passed."""
    names = Names(metrics["study"])
    best = metrics["recommendation"]
    comparable = is_comparable(metrics)
    results = checks(metrics)
    action = _action(metrics, names)
    choice = _choice(metrics, names) if values_policies(metrics) else ""
    worth = _worth(metrics, names) if values_policies(metrics) else ""
    if best and not comparable:
        finding = f"These data cannot compare the arms: most {names.people} had next to no chance of one of them."
        finding += cause(metrics, names)
        points = [*_doses_in_reach(metrics, names), *_where_arms_overlap(metrics, names)]
    else:
        finding = _finding(metrics, names)
        points = parts_of(_POINTS, metrics, names)
    rules = list(_rules(metrics, names)) if values_policies(metrics) else []
    study = metrics["study"]
    reading = [study["design"]["assumption"], *study.get("meaning", ()), *_direction(names)]
    reading += [compliance.ASSUMPTIONS] if metrics["compliance"] else []
    reading += [f"{words}." for words in study.get("not_covered", ())]
    details = [action, worth, *points]
    details += [*_further(metrics, names), *confounding(metrics, names)] if comparable else []
    details += [check.text if check.passed else f"Warning: {check.text}" for check in results]
    lines = [
        " ".join([action, *(check.text for check in results if check.name in BESIDE_THE_ACTION)]),
        " ".join([finding, *points]),
        " ".join([worth, choice, *rules]).strip(),
        " ".join(reading),
        _tally(results),
    ]
    return {
        "headline": f"{finding} {choice}".strip(),
        "action": action,
        "finding": finding,
        "choice": choice,
        "points": points,
        "checks": [check._asdict() for check in results],
        "comparable": comparable,
        "beats_treat_all": bool(best and best["targeting_helps"]),
        "calibrated": metrics["calibration"] and metrics["calibration"]["calibrated"],
        "lines": list(filter(None, lines)),
        "details": [*filter(None, details), *terms(metrics, names)],
    }


def values_policies(metrics: Metrics) -> bool:
    """Return whether policy values are meaningful: they need a model, overlap, and with competing causes a utility."""
    return is_comparable(metrics) and not (metrics["causes"] and not metrics["study"]["has_utility"])


def is_yes_or_no(metrics: Metrics) -> bool:
    """Return whether the outcome is 0 or 1, so that its relative effect is a risk ratio."""
    return bool(metrics["distributions"]["outcomes"] == [0, 1])


def as_shown(relative: Interval, metrics: Metrics) -> Interval:
    """Convert a relative effect for display: to a risk ratio for a 0/1 outcome, or else to a lift in percent."""
    if not is_yes_or_no(metrics):
        return scaled(relative, 100)
    return relative | {"estimate": relative["estimate"] + 1, "low": relative["low"] + 1, "high": relative["high"] + 1}


def _tally(results: list[Check]) -> str:
    warnings = list(dict.fromkeys(check.name.lower() for check in results if not check.passed))
    passed = sum(check.passed for check in results)
    return f"Checks passed: {passed} of {len(results)}." + f" Warnings: {'; '.join(warnings)}." * bool(warnings)


def _direction(names: Names) -> Iterator[str]:
    if names.utilities == {"y"} and names.study["cause"] is None:
        yield f'A higher {names.outcome} is taken to be better. If lower is better, give the utility "-y".'


def terms(metrics: Metrics, names: Names) -> Iterator[str]:
    """Yield sentences on how to read the results: what the outcome means, which way is better, and the assumptions."""
    study = metrics["study"]
    yield from study.get("meaning", ())
    yield from _direction(names)
    if names.utilities != {"y"}:
        unless = " unless another outcome is named" if metrics["outcomes"] else ""
        effects = f"Effects are on {names.outcome}{unless}"
        yield f"A higher utility is taken to be better. {effects}, and values are in utility."
    yield from parts_of([("survival", times.terms), ("dose_response", _doses)], metrics, names)
    yield from [compliance.ASSUMPTIONS] if metrics["compliance"] else ()
    yield study["design"]["assumption"]
    yield "Ranges are 95% intervals."


def _doses(metrics: Metrics, names: Names) -> Iterator[str]:
    doses = joined([str(point["dose"]) for point in metrics["dose_response"]])
    yield (
        f"The arms are the doses {doses} of {names.treatment}. Where a row had another dose, the model moves its "
        "outcome to the nearest of these, in current practice too."
    )


def heterogeneity(metrics: Metrics, names: Names) -> str:
    """Return a sentence on whether there is evidence that the effect varies between people, with its p-value."""
    p = metrics["heterogeneity"]["p"]
    helps = metrics["recommendation"]["targeting_helps"]
    if helps and p >= SIGNIFICANT:
        return (
            "The policy gains by targeting, though a test of its ranking by the mean effect is inconclusive "
            f"({spell_p(p)})."
        )
    evidence = "There is evidence" if p < SIGNIFICANT else "There is no clear evidence"
    yet = " That is not shown to make targeting pay." * (p < SIGNIFICANT and not helps and values_policies(metrics))
    return (
        f"{evidence} that the effect differs between {names.people} in a way that the model can rank "
        f"({spell_p(p)}).{yet}"
    )


def confounding(metrics: Metrics, names: Names) -> list[str]:
    """Return a sentence for each claimed finding, on how strong a hidden confounder would have to be to erase it."""
    sensitivity = metrics["sensitivity"]
    effects = metrics["average_effect"]
    strengths = {}
    if effects and _is_clear(effects[arm := _leading(metrics)], len(effects)):
        strengths[f"the effect of {names.quoted(arm)}"] = sensitivity["average_effect"][arm]["to_overturn"]
    if metrics["recommendation"]["targeting_helps"]:
        strengths["the advantage"] = sensitivity["to_overturn"]
    return [
        f"To erase {what}, a hidden confounder would have to change the odds of an arm by a factor of "
        f"{spell_strength(strength)}."
        for what, strength in strengths.items()
    ]


def _action(metrics: Metrics, names: Names) -> str:
    best = metrics["recommendation"]
    if not best:
        has_failed = (metrics["earlier_trends"] or {"p": 1})["p"] < SIGNIFICANT
        return _WITHHELD["earlier_trends"] if has_failed else roll_outs.NO_POLICY
    within = f", within {names.budget}" if metrics["over_budget"] else ""
    option = names.policy(best["kind"], best["name"])
    match best["withheld"]:
        case None if best["kind"] == "treat_all":
            return f"Give {names.everyone(best['name'])}."
        case None:
            how = option if best["kind"] == "policy" else f"Choose {names.people} at random"
            return f"{how}{within}: give {names.shares(best['assigned'])}."
        case "chance":
            return f"Nothing is shown to do better than {names.baseline(best['against'])}{within}."
        case "targeting":
            return (
                f"Gather more data before you choose: our policy beats {names.baseline(best['against'])}{within}, but "
                f"{_closest(metrics, names)[0]} may do as well, and its own gain is not clear."
            )
        case "reach":
            return (
                f"Try {names.quoted(best['name'])} more widely before you give it out: some {names.people} had next to "
                "no chance of it, so its value for them rests on the model alone."
            )
        case "cost":
            return "Weigh the gain against the cost: give a budget or a cutoff, or put the cost in the utility."
    return _WITHHELD[best["withheld"]]


def _worth(metrics: Metrics, names: Names) -> str:
    best = metrics["recommendation"]
    option = "other option" if best["gain"]["estimate"] < 0 else "option"
    of = "" if best["clear"] else f" of the best {option} ({names.policy(best['kind'], best['name'])})"
    words = f"Over {names.baseline(best['against'])}, the {names.gain}{of} is {spell(best['gain'])} per {names.person}"
    if metrics["study"]["adds_up"]:
        words += f", and {spell(best['total'])} over the table's {best['people']:,} {names.people}"
    return f"{words}." if best["spent"] is None else f"{words}, before its cost of {amount(best['spent'])} in all."


def _finding(metrics: Metrics, names: Names) -> str:
    if metrics["event_study"]:
        ((arm, effect),) = metrics["effect_on_treated"].items()
        outcome = f"average {names.column(metrics['study']['outcome'])}"
        return f"Among the units that have started, {names.quoted(arm)} {_does(effect, 1, outcome)}."
    effects = metrics["average_effect"]
    outcome = f"average {names.averaged}"
    if not effects:
        means = metrics["average_outcome"]
        best, second = sorted(means, key=lambda arm: -means[arm]["estimate"])[:2]
        return (
            f"Average {names.averaged} is estimated to be highest under {names.quoted(best)}, at {spell(means[best])}, "
            f"and next under {names.quoted(second)}, at {spell(means[second])}."
        )
    arm = _leading(metrics)
    against = f"Against {names.quoted(metrics['study']['reference'])}"
    if len(effects) == 1 or _is_clear(effects[arm], len(effects)):
        return f"{against}, {names.quoted(arm)} {_does(effects[arm], len(effects), outcome)}."
    return (
        f"{against}, no arm has a clear effect on {outcome}, allowing for their number. "
        f"The most favourable estimate is {spell(effects[arm])}, for {names.quoted(arm)}."
    )


def _does(effect: Interval, arms: int, outcome: str) -> str:
    if not _is_clear(effect, arms):
        why = ", allowing for the number of arms" if effect["low"] > 0 or effect["high"] < 0 else ""
        return f"has no clear effect on {outcome}{why}: {spell(effect)}"
    if effect["estimate"] > 0:
        return f"raises {outcome} by {spell(effect)}"
    return f"lowers {outcome} by {spell(scaled(effect, -1))}"


def _leading(metrics: Metrics) -> str:
    """Return the arm to headline: that with the largest clear gain, else the largest clear harm, else the best."""
    effects = metrics["average_effect"]
    sign = -1 if metrics["study"]["better_outcome"] == "lower" else 1
    gains = {arm: sign * each["estimate"] for arm, each in effects.items() if _is_clear(each, len(effects))}
    if not gains:
        return max(effects, key=lambda arm: sign * effects[arm]["estimate"])
    return max(gains, key=lambda arm: (gains[arm] > 0, abs(gains[arm])))


def _is_clear(effect: Interval, arms: int) -> bool:
    return is_positive(effect, arms) or is_positive(scaled(effect, -1), arms)


def _choice(metrics: Metrics, names: Names) -> str:
    opening = f"Within {names.budget}, " if metrics["over_budget"] else ""
    best, lead = _rivals(metrics, names)[0]
    choosing = f"choosing {names.one_by_one}"
    if metrics["recommendation"]["targeting_helps"]:
        rival = "spending at random" if metrics["over_budget"] else "giving everyone the same arm"
        words = f"{choosing} beats {rival}."
    elif metrics["advantage"]["low"] > 0:
        words = f"whether {choosing} adds anything rests on the same doubt."
    elif lead["estimate"] == lead["se"] == 0:
        enough = " by enough to cover its cost" if names.budget else ""
        words = f"the policy is the same as {best}. No {names.person} is found to do better on another arm{enough}."
    elif _loses(lead):
        words = f"{best} beats this policy."
    else:
        words = f"there is no clear evidence that {choosing} beats {_closest(metrics, names)[0]}."
    return opening + words if opening else words[0].upper() + words[1:]


def _rivals(metrics: Metrics, names: Names) -> list[tuple[str, Interval]]:
    """Return each affordable untargeted policy's name and our advantage over it, with the strongest rival first."""
    rivals = [("spending at random", metrics["at_random"]["advantage"])] if metrics["at_random"] else []
    for arm, lead in metrics["advantage_over"].items():
        if arm not in metrics["over_budget"]:
            rivals.append((names.baseline(arm), lead))
    return sorted(rivals, key=lambda rival: rival[1]["estimate"])


def _closest(metrics: Metrics, names: Names) -> tuple[str, Interval]:
    """Return the strongest untargeted rival that our policy is not shown to beat, and our advantage over it.

    If it beats all those listed, return the strongest, or random spending in general if the overall advantage is
    unclear.
    """
    rivals = _rivals(metrics, names)
    if unbeaten := [rival for rival in rivals if rival[1]["low"] <= 0]:
        return unbeaten[0]
    return rivals[0] if metrics["advantage"]["low"] > 0 else ("every way of spending at random", metrics["advantage"])


def _loses(advantage: Interval) -> bool:
    """Return whether the advantage is clearly negative, even with its variance doubled.

    The doubling is needed because the arm that is best by luck is the one that each fold's policy misses by luck.
    """
    return advantage["estimate"] + math.sqrt(2) * (advantage["high"] - advantage["estimate"]) < 0


def _relative(metrics: Metrics, names: Names) -> Iterator[str]:
    arm = _leading(metrics)
    shown = spell(as_shown(metrics["relative_effect"][arm], metrics))
    if is_yes_or_no(metrics):
        yield f"The risk ratio is {shown}."
    else:
        yield f"The effect is {shown} percent of the average under {names.quoted(metrics['study']['reference'])}."


def _plain(metrics: Metrics, names: Names) -> Iterator[str]:
    """Yield a sentence with the unadjusted estimate, so that a reader sees how much the covariates changed it."""
    if metrics["study"]["covariates"]:
        arm = _leading(metrics) if metrics["average_effect"] else next(iter(metrics["plain_effect"]))
        effect = spell(metrics["plain_effect"][arm])
        yield f"With no covariates, the plain estimate of the effect of {names.quoted(arm)} is {effect}."


def _out_of_reach(metrics: Metrics, names: Names) -> Iterator[str]:
    """Yield a sentence on how few could have had the best single dose, if that is why it is not recommended."""
    best = metrics["recommendation"]
    for point in metrics["dose_response"]:
        if best["withheld"] == "reach" and best["name"] == str(point["dose"]):
            yield (
                f"Only {rough_percent(point['within_reach'])} of {names.people} could have had "
                f"{names.quoted(best['name'])}."
            )


def _further_outcomes(metrics: Metrics, names: Names) -> Iterator[str]:
    """Yield a sentence on how the recommended arm, or else the headline arm, affects the other outcomes."""
    study = metrics["study"]
    further = [name for name in study["outcome_types"] if name not in (study["outcome"], study["received"])]
    if further and metrics["average_effect"]:
        best = metrics["recommendation"]
        arm = best["name"] if best["clear"] and best["name"] in metrics["average_effect"] else _leading(metrics)
        effects = {names.column(name): metrics["outcomes"][name]["average_effect"] for name in further}
        does = [_does(by_arm[arm], len(by_arm), f"average {name}") for name, by_arm in effects.items()]
        yield f"Of the other outcomes, {names.quoted(arm)} {joined(does)}."


def _subgroups(metrics: Metrics, names: Names) -> Iterator[str]:
    """Yield a sentence for each named column whose subgroups differ, with the two groups that differ most."""
    for test in metrics["subgroup_tests"]:
        if not test["asked"] or test["p"] is None or test["p"] >= SIGNIFICANT:
            continue
        groups = [group for group in metrics["subgroup_effects"] if group["column"] == test["column"]]
        gaps = []
        for arm in metrics["average_effect"]:
            effects = sorted(((g["utility_effects"][arm], g["group"]) for g in groups), key=lambda e: e[0]["estimate"])
            gaps.append((effects[-1][0]["estimate"] - effects[0][0]["estimate"], arm, effects[-1], effects[0]))
        _, arm, *ends = max(gaps, key=lambda gap: gap[0])
        most, least = (f"{spell(effect)} where it is {group}" for effect, group in ends)
        yield (
            f"The effect differs by {names.column(test['column'])} ({spell_p(test['p'])}). The {names.gain} from "
            f"{names.quoted(arm)} is {most}, and {least}."
        )


def _further(metrics: Metrics, names: Names) -> Iterator[str]:
    """Yield sentences for the detailed verdict on what the report gives in tables: effects, advantages and rules."""
    effects = metrics["average_effect"]
    if not effects:
        yield "Effects need a reference arm. Name one with --reference to see them."
    elif len(effects) > 1:
        yield f"Average effects: {'; '.join(f'{names.quoted(arm)} {spell(each)}' for arm, each in effects.items())}."
    yield heterogeneity(metrics, names)
    if not values_policies(metrics):
        return
    rival, lead = _closest(metrics, names)
    yield (
        f"Per {names.person}, the policy's advantage over {rival} is {spell(lead)}, and over current practice "
        f"{spell(metrics['advantage_over_current_practice'])}."
    )
    yield from _rules(metrics, names)
    tree = metrics["tree"]
    if len(tree["rules"]) > 1:
        yield (
            f"The policy's advantage over a shallow tree is {spell(tree['value_given_up'])}. "
            f"As a rule, the tree is: {tree['expression']}"
        )


def _rules(metrics: Metrics, names: Names) -> Iterator[str]:
    for name, rule in metrics["rules"].items():
        yield (
            f"{names.policy('rule', name)} is worth {spell(rule['value'])} per {names.person}. "
            f"The policy's advantage over it is {spell(rule['advantage'])}."
        )


def _doses_in_reach(metrics: Metrics, names: Names) -> Iterator[str]:
    doses = [str(point["dose"]) for point in metrics["dose_response"] or () if point["within_reach"] > NO_OVERLAP]
    if len(doses) > 1:
        yield (
            f"Most {names.people} could have had each of the doses {joined(doses)}. Evaluate some of those, with "
            "--doses."
        )


def _where_arms_overlap(metrics: Metrics, names: Names) -> Iterator[str]:
    effects = metrics["overlap"]["trimmed_effects"]
    base = names.quoted(metrics["heterogeneity"]["against"])
    if not effects:
        yield (
            f"Too few {names.people} could have had both {base} and another arm to estimate an effect even among them."
        )
    for arm, effect in effects.items():
        groups = [names.conditions(rule) for rule in effect["groups"] if rule["if"]]
        who = f" (mostly where {', or '.join(groups)})" if groups else ""
        does = _does(effect, len(effects), f"average {names.averaged}")
        yield (
            f"Only among the {rough_percent(effect['share'])} of {names.people} who could have had either arm{who}: "
            f"against {base}, {names.quoted(arm)} {does}. This says nothing of the rest."
        )


_POINTS: ByKey[str] = [
    ("relative_effect", _relative),
    ("plain_effect", _plain),
    ("causes", times.cause_statements),
    ("dose_response", _out_of_reach),
    ("outcomes", _further_outcomes),
    ("compliance", compliance.statements),
    ("subgroup_tests", _subgroups),
]
