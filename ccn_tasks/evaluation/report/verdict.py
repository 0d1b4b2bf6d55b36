"""The findings of an evaluation, in plain words."""

import math
from collections.abc import Iterator
from typing import Any

from scipy.special import ndtri

from ccn_tasks.data.study.follow_up import spelt
from ccn_tasks.errors import listing, quote
from ccn_tasks.evaluation.estimates.means import SIGNIFICANT, Interval
from ccn_tasks.evaluation.estimates.policy import show
from ccn_tasks.evaluation.estimates.tails import STRENGTHS

# Shares of people for whom some arm is out of reach.
POOR_OVERLAP = 0.05
NO_OVERLAP = 0.5
PLACES = {
    "coverage_50": "in its 50% intervals",
    "coverage_90": "in its 90% intervals",
    "below_median": "below its medians",
}

Metrics = dict[str, Any]


def spell(interval: Interval) -> str:
    """An estimate and its interval, to the digits that the interval's width can bear."""
    ends = [interval[end] for end in ("estimate", "low", "high")]
    width = math.nan if None in ends else ends[2] - ends[1]
    if width == 0:
        return show(ends[0])
    if not 1e-6 < width < 1e12:
        return "{} ({} to {})".format(*map(show, ends))
    digits = max(0, 2 - math.floor(math.log10(width * 3)))
    return "{} ({} to {})".format(*(f"{end:z,.{digits}f}" for end in ends))


def spell_p(p: float) -> str:
    """A p-value, to three places."""
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def verdict(metrics: Metrics) -> dict[str, Any]:
    """First which arm works, then whether choosing person by person adds to it, then how far to trust both."""
    identified = metrics["overlap"]["no_overlap"] < NO_OVERLAP
    claimed = bool(identified and metrics["advantage"]["low"] > 0)
    finding = "These data cannot compare the arms: most people had next to no chance of one of them."
    choice = ""
    if identified:
        finding = _finding(metrics)
        choice = _choice(metrics)
    details = [
        _direction(metrics["study"]),
        *_follow_up(metrics),
        *_effects(metrics),
        *_policies(metrics),
        *_trust(metrics),
        *_reach(metrics),
    ]
    if identified:
        details += _confounding(metrics, claimed)
    return {
        "headline": f"{finding} {choice}".strip(),
        "finding": finding,
        "choice": choice,
        "beats_treat_all": claimed,
        "calibrated": metrics["calibration"]["calibrated"],
        "details": details,
    }


def _finding(metrics: Metrics) -> str:
    outcome = metrics["study"]["outcome"]
    effects = metrics["average_effect"]
    if metrics["survival"]:
        outcome += f" up to {spelt(metrics['survival']['horizon'])}"
    if not effects:
        means = metrics["average_outcome"]
        best, second = sorted(means, key=lambda name: -means[name]["estimate"])[:2]
        return (
            f"Average {outcome} is estimated to be highest under {_arm(metrics, best)}, at {spell(means[best])}, "
            f"and next under {quote(second)}, at {spell(means[second])}."
        )
    name = _leading(metrics)
    effect = effects[name]
    against = quote(metrics["study"]["reference"])
    if _is_clear(effect, len(effects)):
        size = effect if effect["estimate"] > 0 else _negated(effect)
        verb = "raises" if effect["estimate"] > 0 else "lowers"
        return f"Against {against}, {_arm(metrics, name)} {verb} average {outcome} by {spell(size)}."
    if len(effects) == 1:
        return f"Against {against}, {_arm(metrics, name)} has no clear effect on average {outcome}: {spell(effect)}."
    return (
        f"Against {against}, no arm has a clear effect on average {outcome}, allowing for their number. "
        f"The highest estimate is {spell(effect)}, for {quote(name)}."
    )


def _arm(metrics: Metrics, name: str) -> str:
    """An arm such as "1" or "True" says nothing without its column."""
    is_bare = name in ("True", "False") or not any(letter.isalpha() for letter in name)
    return f"{metrics['study']['treatment']} {quote(name)}" if is_bare else quote(name)


def _leading(metrics: Metrics) -> str:
    """The largest clear gain, or else the largest clear harm, or else the highest estimate."""
    effects = metrics["average_effect"]
    sign = -1 if metrics["study"]["better_outcome"] == "lower" else 1
    gains = {name: sign * each["estimate"] for name, each in effects.items() if _is_clear(each, len(effects))}
    if not gains:
        return max(effects, key=lambda name: effects[name]["estimate"])
    return max(gains, key=lambda name: (gains[name] > 0, abs(gains[name])))


def _is_clear(effect: Interval, arms: int) -> bool:
    """Whether the interval leaves out zero once it is widened for the number of arms, by Bonferroni's rule."""
    widening = ndtri(SIGNIFICANT / 2 / arms) / ndtri(SIGNIFICANT / 2)
    return bool(abs(effect["estimate"]) > widening * (effect["high"] - effect["estimate"]))


def _negated(interval: Interval) -> Interval:
    return {"estimate": -interval["estimate"], "low": -interval["high"], "high": -interval["low"]}


def _everyone(metrics: Metrics, arm: str) -> str:
    return f"everyone {'eligible ' if metrics['study']['open_to'][arm] < 1 else ''}{quote(arm)}"


def _loses(advantage: Interval) -> bool:
    """With the variance doubled: the arm that is best by luck is the one that each fold's policy misses by luck."""
    return advantage["estimate"] + math.sqrt(2) * (advantage["high"] - advantage["estimate"]) < 0


def _choice(metrics: Metrics) -> str:
    best = metrics["advantage"]["over"]
    study = metrics["study"]
    advantage = metrics["advantage_over"][best]
    if metrics["advantage"]["low"] > 0:
        return "Choosing person by person beats giving everyone the same arm."
    if advantage["estimate"] == advantage["se"] == 0:
        return f"The policy gives {_everyone(metrics, best)}. It finds nobody who would do better on another arm."
    if _loses(advantage):
        capped = (study["budget"] is not None or bool(study.get("cutoff"))) and best != study["reference"]
        return f"Giving {_everyone(metrics, best)} beats this policy{', if the budget can stretch to it' * capped}."
    return (
        f"There is no clear evidence that choosing person by person beats giving {_everyone(metrics, _rival(metrics))}."
    )


def _rival(metrics: Metrics) -> str:
    """The best single arm, unless the policy is shown to beat that and not another, whose value is less certain."""
    leads = metrics["advantage_over"]
    best = metrics["advantage"]["over"]
    closest = min(leads, key=lambda name: leads[name]["low"])
    return closest if leads[best]["low"] > 0 >= leads[closest]["low"] else best


def _direction(study: Metrics) -> str:
    if set(study["utility"].values()) == {"y"}:
        return f'A higher {study["outcome"]} is taken to be better. If lower is better, give the utility "-y".'
    return f"A higher utility is taken to be better. Effects are on {study['outcome']}, and values are in utility."


def _follow_up(metrics: Metrics) -> Iterator[str]:
    study = metrics["study"]
    yield from (f"{doubt}." for doubt in study.get("doubts", ()))
    if not metrics["survival"]:
        return
    horizon = spelt(metrics["survival"]["horizon"])
    capped = metrics["survival"]["weights_capped"]
    yield (
        f"{study['outcome']} is a time to an event, and is censored in {study['follow_up']['censored']:,} of "
        f"{study['rows']:,} rows. Every mean is the restricted mean, of the time up to {horizon}, and nothing is said "
        "of later times. Censoring is taken to have nothing to do with the event, given the arm and the covariates."
    )
    if capped:
        yield (
            f"For {capped:,} of the rows, few people like them were followed so long, and their weights were capped. "
            "Late times rest partly on the model alone. A shorter horizon avoids that."
        )


def _effects(metrics: Metrics) -> Iterator[str]:
    effects = metrics["average_effect"]
    if not effects:
        yield "Effects need a reference arm. Name one with --reference to see them."
    elif len(effects) > 1:
        yield f"Average effects: {'; '.join(f'{quote(name)} {spell(each)}' for name, each in effects.items())}."
    p = metrics["heterogeneity"]["p"]
    evidence = "There is evidence" if p < SIGNIFICANT else "There is no clear evidence"
    yield f"{evidence} that the effect differs between people in a way that the model can rank ({spell_p(p)})."


def _policies(metrics: Metrics) -> Iterator[str]:
    rival = _rival(metrics)
    tree = metrics["tree"]
    yield (
        f"Per person, the policy's advantage over giving {_everyone(metrics, rival)} is "
        f"{spell(metrics['advantage_over'][rival])}, and over current practice "
        f"{spell(metrics['advantage_over_current_practice'])}. Ranges are 95% intervals."
    )
    for name, rule in metrics["rules"].items():
        yield (
            f"The rule {quote(name)} is worth {spell(rule['value'])} per person. "
            f"The policy's advantage over it is {spell(rule['advantage'])}."
        )
    if len(tree["rules"]) > 1:
        yield (
            f"The policy's advantage over a shallow tree is {spell(tree['value_given_up'])}. "
            f"As a rule, the tree is: {tree['expression']}"
        )


def _trust(metrics: Metrics) -> Iterator[str]:
    overlap = metrics["overlap"]
    if metrics["study"]["weighs_risk"]:
        yield (
            "The utility weighs each person's own risk, which no one outcome shows. So its values lean on the model's "
            "distributions, even in a randomised study."
        )
    yield calibration_finding(metrics["calibration"])
    if overlap["no_overlap"] > POOR_OVERLAP:
        yield (
            f"Overlap is poor: {overlap['no_overlap']:.0%} of people had almost no chance of some arm, and "
            f"{overlap['weights_capped']:,} weights were capped. For them the estimates rest on the model alone, so "
            "the intervals may be too narrow."
        )


def calibration_finding(calibration: Metrics) -> str:
    """Quotes the tests that failed: over all rows if any did there, and otherwise in the first arm that has one."""
    if calibration["calibrated"]:
        return f"The model is calibrated on rows that it did not see: {_tested(calibration, 'coverage_90')}."
    off = [name for name, arm in calibration["arms"].items() if arm["failed"]]
    rows = calibration
    where = "over all arms"
    if not calibration["failed"]:
        rows = calibration["arms"][off[0]]
        where = f"in {quote(off[0])}"
    tests = ", and ".join(_tested(rows, test) for test in rows["failed"])
    arms = f" for {listing(off)}" if off else ""
    return f"The model is not calibrated{arms}: {where}, {tests}. Distrust its distributions."


def _tested(rows: Metrics, test: str) -> str:
    share = rows[test]["estimate"]
    if test == "surplus_events":
        side = "above" if share > 0 else "below"
        return f"the share with an event by the horizon was {100 * abs(share):.1f} points {side} the model's"
    return f"{share:.1%} of outcomes fell {PLACES[test]}"


def _reach(metrics: Metrics) -> Iterator[str]:
    """For whom the findings hold, counting the rows that never reached the evaluation."""
    study = metrics["study"]
    unsupported = 1 - metrics["overlap"]["supported"]
    left_out = study["left_out"]
    lost = sum(left_out["no_outcome"].values())
    if unsupported:
        share = f"{unsupported:.1%}" if unsupported >= 0.001 else "a tiny share"
        yield f"It cannot speak for {share} of people, whose like it has not seen in every arm."
    elif not (lost or left_out["no_treatment"] or left_out["zero_weight"]):
        yield "It can speak for everyone in the table."
    if lost:
        shares = ", ".join(
            f"{quote(name)} {count / (count + metrics['overlap']['arms'][name]['rows']):.0%}"
            for name, count in left_out["no_outcome"].items()
        )
        yield (
            f"The outcome is missing for {lost:,} of {lost + study['rows']:,} people (by arm: {shares}). The rest are "
            "weighted to stand for them, by arm and covariates. That assumes that, given those, dropping out has "
            "nothing to do with the outcome, which the data cannot check."
        )
    for name, share in study.get("unheard", {}).items():
        if share >= 0.005:
            yield (
                f"For {share:.0%} of the people given {quote(name)}, next to nobody like them in that arm has an "
                "outcome, so no weight can stand for them."
            )
    for key, why in (("no_treatment", "no arm"), ("zero_weight", "a weight of zero")):
        if left_out[key]:
            yield f"It does not speak for the rows with {why}, of which there are {left_out[key]:,}."


def _confounding(metrics: Metrics, claimed: bool) -> list[str]:
    sensitivity = metrics["sensitivity"]
    effects = metrics["average_effect"]
    strengths = {}
    if effects and _is_clear(effects[name := _leading(metrics)], len(effects)):
        strengths[f"the effect of {quote(name)}"] = sensitivity["average_effect"][name]["to_overturn"]
    if claimed:
        strengths["the advantage"] = sensitivity["to_overturn"]
    return [
        f"To erase {what}, a hidden confounder would have to change the odds of an arm by a factor of "
        f"{spell_strength(strength)}."
        for what, strength in strengths.items()
    ]


def spell_strength(strength: float | None) -> str:
    """A confounder's strength. None stands for more than the greatest that was tried."""
    return f"{strength:.2f}" if strength else f"more than {STRENGTHS[-1]:g}"
