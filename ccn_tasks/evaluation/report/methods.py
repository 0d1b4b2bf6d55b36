"""The collapsible sections on methods at the foot of the report. Each starts with the heading that labels it."""

from collections.abc import Iterator

from ccn_tasks.evaluation.report import times
from ccn_tasks.evaluation.report.blocks import Block, Picture, ReportTable, Section, Text, parts_of
from ccn_tasks.evaluation.report.checks import calibration_finding, cause
from ccn_tasks.evaluation.report.findings import shows_subgroups
from ccn_tasks.evaluation.report.names import Metrics, Names
from ccn_tasks.evaluation.report.numbers import percent, spell_p, spell_strength


def _estimates(metrics: Metrics, names: Names) -> Iterator[Block]:
    folds = metrics["study"]["folds"]
    yield Text("How were the values estimated?", "heading")
    yield Text(f"They are doubly robust estimates{f' from {folds} folds' * (folds > 1)}. {metrics['interval_covers']}")
    if metrics["model_error"]:
        errors = ", ".join(f"{error:.2f} under {names.quoted(arm)}" for arm, error in metrics["model_error"].items())
        yield Text(f"The utility's intervals allow for the model to be off by this many standard deviations: {errors}.")
    yield from parts_of([("survival", times.methods)], metrics, names)


def _sensitivity(metrics: Metrics, names: Names) -> Iterator[Block]:
    def row(finding: str, bounds: Metrics, robustness: str) -> list[str]:
        return [finding, *(spell_strength(bounds[key]) for key in ("to_overturn", "to_lose_significance")), robustness]

    sensitivity = metrics["sensitivity"]
    claimed = metrics["verdict"]["beats_treat_all"]
    rows = [
        row(f"The effect of {names.quoted(arm)}", bounds, percent(bounds["robustness_value"]))
        for arm, bounds in (sensitivity["average_effect"] or {}).items()
        if bounds["to_lose_significance"] != 1
    ]
    rows += [row("The policy's advantage", sensitivity, "")] * claimed
    if not rows:
        return
    yield Text("Could a hidden confounder overturn it?", "heading")
    yield Text("A confounder's strength is how many times it changes someone's odds of an arm. In a trial it is 1.")
    yield ReportTable(
        ["Finding", "Strength that erases it", "Strength that puts it in doubt", "Robustness value"], rows
    )
    yield Text(
        "The robustness value is the share of what is unexplained, in both the outcome and the arm, that a confounder "
        "would have to explain to erase the effect.",
        "note",
    )
    if claimed:
        yield Picture("sensitivity", "Worst-case advantage against the strength of a hidden confounder")


def _variation(metrics: Metrics, names: Names) -> Iterator[Block]:
    heterogeneity = metrics["heterogeneity"]
    rows = [[names.arm(arm), rate, spell_p(rate["p"])] for arm, rate in heterogeneity["rate"].items()]
    yield Text("What does the effect vary with?", "heading")
    yield ReportTable([f"Against {names.arm(heterogeneity['against'])}", "RATE", "One-sided test"], rows)
    yield Text(
        "The rank-weighted average effect (RATE) is how far the effect among those whom the model ranks highest "
        "exceeds the average effect. It is zero if the effect is the same for all.",
        "note",
    )
    if shows_subgroups(metrics):
        arms = metrics["projection"]
        rows = [[names.column(term), *(terms[term] for terms in arms.values())] for term in next(iter(arms.values()))]
        yield Text("The best linear projection of the effect", "subheading")
        yield ReportTable(["Term", *map(names.arm, arms)], rows)
        yield Text(
            f"The change in the effect on {names.averaged} for one unit of each term, with the others held fixed. "
            "Dates are in days, and a category is set against its column's others.",
            "note",
        )
    if metrics["drivers"][0]["shift"] and max(metrics["assigned"].values()) < 1:
        yield Text("What drives the policy?", "subheading")
        yield Text(f"What happens when one covariate is shuffled between {names.people}:")
        yield Picture("drivers", "The covariates that drive the decision")


def _people(metrics: Metrics, names: Names) -> Iterator[Block]:
    if not metrics["people"]:
        return
    rows = []
    for person in metrics["people"]:
        benefit = " to ".join(dict.fromkeys(map(percent, person["benefit"])))
        rows.append(
            [str(person["row"]), names.arm(person["best"]), names.arm(person["second"]), person["gain"], benefit]
        )
    yield Text(f"What does it predict for a few {names.people}?", "heading")
    yield Picture("people", f"The distributions of four {names.people} under each arm")
    yield ReportTable(["Row", "Best arm", "Runner-up", "Expected gain", "Chance of doing better on it"], rows, words=3)
    yield Text("Nobody is seen under two arms, so the data only bound that chance.", "note")


def _calibration(metrics: Metrics, names: Names) -> Iterator[Block]:
    arms = metrics["calibration"]["arms"]
    scores = ("crps", "baseline_crps", "log_score", "baseline_log_score")
    rows = [
        [names.arm(name), *(percent(arm[key]["estimate"]) for key in ("coverage_50", "coverage_90"))]
        + [arm[key]["estimate"] for key in scores]
        for name, arm in arms.items()
    ]
    yield Text("Is the model calibrated?", "heading")
    yield Text(calibration_finding(metrics["calibration"]))
    yield Picture("pit", "PIT histograms by arm")
    yield ReportTable(
        ["Arm", "In the 50% interval", "In the 90%", "CRPS", "Its baseline", "Log score", "Its baseline"], rows
    )
    yield Text(
        "If it is calibrated, most bars end in the grey band. A lower CRPS and a higher log score are better. The "
        "baseline is the arm's plain distribution, which ignores the covariates.",
        "note",
    )


def _overlap(metrics: Metrics, names: Names) -> Iterator[Block]:
    overlap = metrics["overlap"]
    lost = metrics["study"]["left_out"]["no_outcome"]
    words = (
        f"The training rows support predictions for {percent(overlap['supported'])} of the {names.people} with an arm."
    )
    for rule in metrics["unsupported_groups"]:
        words += f" They mostly do not where {names.conditions(rule)}." if rule["if"] else ""
    words += f" The propensities are {overlap['propensity']}. Weights that were capped: {overlap['weights_capped']:,}."
    rows = [
        [names.arm(name), f"{arm['rows']:,}", f"{arm['effective_rows']:,.0f}", f"{lost[name]:,}"]
        for name, arm in overlap["arms"].items()
    ]
    yield Text("Where do the arms overlap?", "heading")
    yield Text(words + cause(metrics, names))
    if metrics["verdict"]["comparable"]:  # otherwise it is the summary's picture
        yield Picture("propensities", "Propensity histograms by arm")
    yield ReportTable(["Arm", "Rows", "Effective rows after weighting", "Rows with no outcome"], rows)
    yield Picture("balance", "Covariate balance before and after weighting")


def _study(metrics: Metrics, names: Names) -> Iterator[Block]:
    study = metrics["study"]
    rows = [["Treatment", study["treatment"]]]
    rows += [["Outcome", f"{name}: {kind}"] for name, kind in study["outcome_types"].items()]
    by_arm = []
    for arm, words in study["utility"].items():
        if study["cost"]:
            words += f", at a cost of {study['cost'][arm]}"
        if study["open_to"][arm] < 1:
            words += (
                f", open to {percent(study['open_to'][arm])} of {names.people}: {' and '.join(study['eligible'][arm])}"
            )
        by_arm.append([f"Utility of {names.quoted(arm)}", words])
    rows += by_arm if len({words for _, words in by_arm}) > 1 else [["Utility", by_arm[0][1]]]
    rows += [[names.policy("rule", name), study["rule"][name]] for name in metrics["rules"]]
    rows.append(["Design", study["design"]["assumption"]])
    rows.append(["Covariates", ", ".join(study["covariates"])])
    if study["unused"]:
        rows.append(["Not used", ", ".join(f"{name} ({why})" for name, why in study["unused"].items())])
    rows.append(["Rows", f"{study['rows']:,}, in {study['units']:,} independent units"])
    yield Text("What was studied?", "heading")
    yield ReportTable([], rows, words=2)


# The first are about effects and policies, so they are left out where the arms cannot be compared.
OF_FINDINGS: list[Section] = [_estimates, _sensitivity, _variation, _people]
OF_DATA: list[Section] = [_calibration, _overlap, _study]
