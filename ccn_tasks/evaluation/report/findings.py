"""The sections that follow the summary. `FINDINGS` lists each with the key of the estimand that it shows."""

from collections.abc import Iterator, Mapping

from ccn_tasks.evaluation.report import compliance, doses, figures, roll_outs, several_outcomes, times
from ccn_tasks.evaluation.report.blocks import Block, ByKey, Cell, Picture, ReportTable, Text
from ccn_tasks.evaluation.report.names import Metrics, Names
from ccn_tasks.evaluation.report.numbers import amount, percent, spell, spell_p
from ccn_tasks.evaluation.report.verdict import as_shown, heterogeneity, is_yes_or_no
from ccn_tasks.intervals import SIGNIFICANT, Interval, scaled

UNREACHED = "past the follow-up"
_EFFECTS = {
    "average_effect": "Average effect",
    "effect_on_treated": "Effect on those who got it",
    "plain_effect": "Plain estimate, with no covariates",
}


def _arms(metrics: Metrics, names: Names) -> Iterator[Block]:
    yield Text(f"What does each {'dose' if metrics['dose_response'] else 'arm'} do?", "heading")
    effects = metrics["average_effect"]
    headings = ["Arm", f"Average {names.averaged} if everyone got it"]
    rows = {arm: [names.arm(arm), mean] for arm, mean in metrics["average_outcome"].items()}
    if effects:
        headings += list(_EFFECTS.values())
        for arm, row in rows.items():
            row += [metrics[key][arm] for key in _EFFECTS] if arm in effects else ["reference", "", ""]
    if relative := metrics["relative_effect"]:
        headings.append("Risk ratio" if is_yes_or_no(metrics) else "Lift, in percent")
        for arm, row in rows.items():
            row.append(as_shown(relative[arm], metrics) if arm in relative else "")
    if effects and len(effects) > 1:
        yield Picture("effects", "Each arm's average effect")
    yield ReportTable(headings, list(rows.values()))


def _policies(metrics: Metrics, names: Names) -> Iterator[Block]:
    def row(policy: str, value: Interval, lead: Interval | str, assigned: Mapping[str, float]) -> list:
        return [Cell(policy, names.shares(assigned)), value, lead]

    rows = [row(names.policy("policy"), metrics["policy_value"], "", metrics["assigned"])]
    if at_random := metrics["at_random"]:
        rows.append(row(names.policy("at_random"), at_random["value"], at_random["advantage"], at_random["assigned"]))
    for arm, value in metrics["treat_all"].items():
        name = Cell(names.policy("treat_all", arm), "over the budget" * (arm in metrics["over_budget"]))
        rows.append([name, value, metrics["advantage_over"][arm]])
    for name, rule in metrics["rules"].items():
        spends = "" if rule["spent"] is None else f", which spends {amount(rule['spent'])}"
        rows.append(row(names.policy("rule", name) + spends, rule["value"], rule["advantage"], rule["assigned"]))
    rows.append([names.policy("practice"), metrics["current_practice"], metrics["advantage_over_current_practice"]])
    yield Text(f"Does choosing {names.one_by_one} add to it?", "heading")
    yield ReportTable(["Policy", f"Average {names.utility}", f"Choosing {names.one_by_one} adds"], rows)


def _tree(metrics: Metrics, names: Names) -> Iterator[Block]:
    tree = metrics["tree"]
    if len(tree["rules"]) == 1:
        return
    rows = []
    for rule in tree["rules"]:
        eligible = f"to the {percent(rule['eligible'])} who are eligible" if rule["eligible"] < 1 else ""
        rows.append([names.conditions(rule), Cell(names.arm(rule["then"]), eligible), percent(rule["share"])])
    yield Text("A rule that fits on a line", "subheading")
    yield ReportTable(["If", "Give", f"Share of {names.people}"], rows, words=2)
    yield Text(
        f"This rule agrees with our policy for {percent(tree['agreement'])} of {names.people}. Choosing "
        f"{names.one_by_one} adds {spell(tree['value_given_up'])} to rules like it, on rows that neither saw. For "
        "--rule, it is written:"
    )
    yield Text(tree["expression"], "code")


def _spending(metrics: Metrics, names: Names) -> Iterator[Block]:
    budget = metrics["budget"]
    if not metrics["study"]["cost"]:
        return
    beats = "beats" if budget["beats_chance"] else "is not shown to beat"
    words = f"Over all budgets, the policy's ranking {beats} spending at random ({spell_p(budget['p_value'])})."
    if budget["beats_chance"] != metrics["recommendation"]["targeting_helps"]:
        shown = "not shown to add anything" if budget["beats_chance"] else "shown to add something"
        words += f" At the spending that was asked about, which the recommendation is for, it is {shown}."
    if budget["cap"] is not None:
        words += (
            f" It {'expects to spend' if budget['spend'] else 'spends'} {amount(budget['spent'])} of {names.budget}."
        )
    if budget["spend"]:
        words += f" Judged by the outcomes that were seen, it would spend {spell(budget['spend'])}."
    yield Text("What does more spending buy?", "subheading")
    yield Text(words)
    yield Picture("spending", "Gain against spend")


def _differences(metrics: Metrics, names: Names) -> Iterator[Block]:
    yield Text(f"Does the effect differ between {names.people}?", "heading")
    yield Text(heterogeneity(metrics, names))
    if not shows_subgroups(metrics):
        return
    for test in metrics["subgroup_tests"]:
        if groups := [group for group in metrics["subgroup_effects"] if group["column"] == test["column"]]:
            tested = "" if test["p"] is None else f" A test that the groups differ gives {spell_p(test['p'])}."
            yield Text(f"Subgroups by {names.column(test['column'])}", "subheading")
            yield Text(f"Each arm's effect on {names.utility}.{tested}")
            headings = ["Group", *map(names.arm, metrics["average_effect"]), "Rows", "Our policy's commonest arm"]
            yield ReportTable(headings, [_subgroup(group, names) for group in groups])
    note = "Groups too small to judge are left out."
    if not metrics["subgroup_tests"][0]["asked"]:
        note += " These columns are the top drivers. The tests allow for that choice, and the intervals do not."
    yield Text(note, "note")


def _subgroup(group: Metrics, names: Names) -> list:
    arm, share = max(group["assigned"].items(), key=lambda each: each[1])
    rows = Cell(f"{group['rows']:,}", f"{min(group['rows_by_arm'].values()):,} or more an arm")
    return [group["group"], *group["utility_effects"].values(), rows, Cell(names.arm(arm), percent(share))]


def shows_subgroups(metrics: Metrics) -> bool:
    """Return whether the report shows subgroups: it does if the user named some, or if the effect clearly varies."""
    tests = metrics["subgroup_tests"]
    return bool(tests and (tests[0]["asked"] or metrics["heterogeneity"]["p"] < SIGNIFICANT))


def _outcomes(metrics: Metrics, names: Names) -> Iterator[Block]:
    every = metrics["distributions"]
    has_two_values = len(every["outcomes"]) <= 2
    worst = "highest" if metrics["study"]["better_outcome"] == "lower" else "lowest"
    headings = ["Policy", f"Mean {names.averaged}"]
    headings += [] if has_two_values else ["Quantile 0.1", "Median", "Quantile 0.9", f"Mean of the {worst} tenth"]
    rows = []
    for kind, name, outcomes in figures.policies(every):
        quantiles = (outcomes["quantiles"].get(level, UNREACHED) for level in ("0.1", "0.5", "0.9"))
        row = [names.policy(kind, name), outcomes["mean"], *quantiles, outcomes["cvar"].get("0.1", UNREACHED)]
        rows.append(row[: len(headings)])
    yield Text("What outcomes does each policy lead to?", "heading")
    if not has_two_values:
        yield Picture("distributions", "The outcome's distribution under each policy")
    yield ReportTable(headings, rows)
    yield Text(f"{names.outcome} has two values, so its mean tells all." if has_two_values else every["of"], "note")


def _distribution_effects(metrics: Metrics, names: Names) -> Iterator[Block]:
    quantiles = metrics["quantile_effects"]
    if len(metrics["distributions"]["outcomes"]) <= 2:
        return
    arms = list(map(names.arm, quantiles))
    note = "These compare the arms' whole distributions, and are not quantiles of individual effects."
    yield Text(f"Effects on the distribution of {names.outcome}", "subheading")
    if levels := sorted({level for effects in quantiles.values() for level in effects}):
        rows = [[level, *(effects.get(level, "") for effects in quantiles.values())] for level in levels]
        yield ReportTable(["At the quantile", *arms], rows)
    if metrics["survival"] or min(map(len, quantiles.values())) < len(metrics["distributions"]["policy"]["quantiles"]):
        rows = [
            [cuts[0]["above"], *(scaled(cut, 100) for cut in cuts)]
            for cuts in zip(*metrics["chance_effects"].values(), strict=True)
        ]
        yield ReportTable([f"On the percent of {names.people} above", *arms], rows)
        why = "its interval runs past the follow-up" if metrics["survival"] else "many rows share its value"
        note += f" A quantile is left out where {why}."
    yield Text(note, "note")


FINDINGS: ByKey[Block] = [
    ("dose_response", doses.section),
    ("event_study", roll_outs.section),
    ("average_outcome", _arms),
    ("survival", times.section),
    ("causes", times.causes),
    ("outcomes", several_outcomes.effects),
    ("compliance", compliance.section),
    ("policy_value", _policies),
    ("frontiers", several_outcomes.trade_offs),
    ("tree", _tree),
    ("budget", _spending),
    ("heterogeneity", _differences),
    ("distributions", _outcomes),
    ("quantile_effects", _distribution_effects),
]
WITHOUT_OVERLAP = FINDINGS[:2]  # what can be shown though the arms cannot be compared
WITHOUT_UTILITY = [each for each in FINDINGS if each[0] not in ("policy_value", "tree", "budget", "frontiers")]
