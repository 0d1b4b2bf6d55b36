"""How far an evaluation can be trusted, as a short list of passes and warnings."""

from collections.abc import Iterator
from typing import NamedTuple

from ccn_tasks.data.study.covariates import FREE_TEXT
from ccn_tasks.data.study.disagreeing import both_answers
from ccn_tasks.data.study.dropped import POOR_OVERLAP
from ccn_tasks.errors import listing, quote
from ccn_tasks.evaluation.report import roll_outs
from ccn_tasks.evaluation.report.blocks import ByKey, parts_of
from ccn_tasks.evaluation.report.names import Metrics, Names, joined
from ccn_tasks.evaluation.report.numbers import rough_percent, spell
from ccn_tasks.intervals import SIGNIFICANT, scaled

STATE_THE_DESIGN = "State the design"
OTHER_CAUSE = "Another cause rises"
BESIDE_THE_ACTION = (STATE_THE_DESIGN, OTHER_CAUSE)  # the warnings that the first printed line gives in full
FEW_UNSUPPORTED = 0.05
PLACES = {
    "coverage_50": "in its 50% intervals",
    "coverage_90": "in its 90% intervals",
    "below_median": "below its medians",
}


class Check(NamedTuple):
    """One passed check or warning. The page shows its `name`, and a warning's `text`. `details` has every `text`."""

    passed: bool
    name: str
    text: str


def checks(metrics: Metrics) -> list[Check]:
    """Return the results of every check that applies, with the warnings before the passes."""
    names = Names(metrics["study"])
    return sorted(parts_of(CHECKS, metrics, names), key=lambda check: check.passed)


def is_comparable(metrics: Metrics) -> bool:
    """Return whether there is a recommendation and it was not withheld for a lack of overlap between the arms."""
    return bool(metrics["recommendation"] and metrics["recommendation"]["withheld"] != "overlap")


def disagreement(metrics: Metrics) -> Metrics | None:
    """Return the within-cluster and observational effects if the design was guessed and they differ, else None.

    Where it can be, the estimate for the chosen design is replaced by the evaluation's own.
    """
    study = metrics["study"]
    found = study["design"]["disagreement"]
    if found and found["against"] == study["reference"] and found["arm"] in metrics["average_effect"]:
        return found | {metrics["design"]: metrics["average_effect"][found["arm"]]}
    return found


def cause(metrics: Metrics, names: Names) -> str:
    """Return a sentence, with a leading space, naming the covariates that cause poor overlap, or "" if none does."""
    causes = [f'"{names.column(name)}"' for name in metrics["overlap"]["causes"]]
    return f" Who got which arm follows {joined(causes)}." if causes else ""


def calibration_finding(calibration: Metrics) -> str:
    """Return a sentence that says whether the model is calibrated, with the coverage tests that failed.

    It quotes the failures over all rows if there are any, and otherwise those of the first arm that has one.
    """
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


def _design(metrics: Metrics, names: Names) -> Iterator[Check]:
    if found := disagreement(metrics):
        yield Check(False, STATE_THE_DESIGN, both_answers(found, names.averaged, names.quoted, spell) + ".")
    for words in metrics["study"].get("not_covered", ()):
        yield Check(False, "Some rows are not covered", f"{words}.")


def _earlier_trends(metrics: Metrics, names: Names) -> Iterator[Check]:
    if not metrics["earlier_trends"]:
        text = "No unit has two periods before its start, so the data cannot show whether earlier trends were parallel."
        yield Check(False, "Earlier trends are unknown", text)
    elif metrics["earlier_trends"]["p"] < SIGNIFICANT:
        yield Check(False, "Earlier trends differ", f"{roll_outs.trends(metrics, names)} The effects may be biased.")
    else:
        yield Check(True, "Earlier trends look parallel", roll_outs.trends(metrics, names))


def _other_causes(metrics: Metrics, names: Names) -> Iterator[Check]:
    """Warn if the recommended option gives an arm that clearly raises a competing cause, which no utility sees."""
    best = metrics["recommendation"]
    for label, cause in list(metrics["causes"].items())[1:] if best["clear"] else ():
        for arm, effect in (cause["incidence"][-1]["effects"] or {}).items():
            if best["assigned"].get(arm) and effect["low"] > 0:
                text = (
                    f"But {names.quoted(arm)} raises the incidence of {quote(label)} by {spell(scaled(effect, 100))} "
                    "percentage points. If that cause is a harm, subtract a price for it in that arm's utility."
                )
                yield Check(False, OTHER_CAUSE, text)


def _doubts(metrics: Metrics, names: Names) -> Iterator[Check]:
    if texts := [names.column(name) for name, why in metrics["study"]["unused"].items() if why == FREE_TEXT]:
        text = (
            f"Nothing was adjusted for the free text in {listing(texts)}. If it holds something that affected both "
            "the treatment and the outcome, turn that into a column of categories or numbers."
        )
        yield Check(False, "Free text was not used", text)
    yield from (Check(False, "Check the study", f"{doubt}.") for doubt in metrics["study"].get("doubts", ()))


def _overlap(metrics: Metrics, names: Names) -> Iterator[Check]:
    overlap = metrics["overlap"]
    if overlap["no_overlap"] <= POOR_OVERLAP:
        yield Check(
            True, "The arms can be compared", f"The arms overlap: {names.people} of each kind could have had each."
        )
        return
    text = f"{overlap['no_overlap']:.0%} of {names.people} had almost no chance of some arm.{cause(metrics, names)}"
    if is_comparable(metrics):
        text += " For them the estimates rest on the model alone, and the intervals are wider for that."
    yield Check(False, "Overlap is poor", text)


def _practice(metrics: Metrics, names: Names) -> Iterator[Check]:
    """Yield a warning if current practice does better than the best policy that was evaluated."""
    best = metrics["recommendation"]
    if best["withheld"] == "practice":
        lead = spell(scaled(best["over_current_practice"], -1))
        text = f"The arms as they were given beat the best option by {lead} per {names.person}."
        yield Check(False, "Current practice does better", text)


def _calibration(metrics: Metrics, names: Names) -> Iterator[Check]:
    passed = metrics["calibration"]["calibrated"]
    name = "Predictions hold on unseen rows" if passed else "Predictions are off"
    yield Check(passed, name, calibration_finding(metrics["calibration"]))


def _further_calibration(metrics: Metrics, names: Names) -> Iterator[Check]:
    for name, outcome in metrics["outcomes"].items():
        if name != metrics["study"]["outcome"] and not outcome["calibration"]["calibrated"]:
            text = f"Of {names.column(name)}: {calibration_finding(outcome['calibration'])}"
            yield Check(False, f"Predictions of {names.column(name)} are off", text)


def _gaps(metrics: Metrics, names: Names) -> Iterator[Check]:
    if missing := metrics["study"].get("missing"):
        counts = joined([f"{names.column(name)} in {count:,} rows" for name, count in missing.items()])
        text = (
            f"Some rows lack only some outcomes: {counts}. The rest are weighted to stand for them, which assumes that "
            "whether an outcome is missing depends on the arm and the covariates alone."
        )
        yield Check(False, "Some outcomes have gaps", text)


def _risk(metrics: Metrics, names: Names) -> Iterator[Check]:
    if metrics["study"]["weighs_risk"] and is_comparable(metrics):
        text = (
            f"The utility weighs each {names.person}'s own risk, which no one outcome shows. Its intervals allow for "
            "as much error in the model as the data reveal."
        )
        yield Check(False, "Values lean on the model", text)


def _follow_up(metrics: Metrics, names: Names) -> Iterator[Check]:
    if capped := metrics["survival"]["weights_capped"]:
        text = (
            f"For {capped:,} of the rows, few {names.people} like them were followed so long, and their weights were "
            "capped. Late times rest partly on the model alone. A shorter horizon avoids that."
        )
        yield Check(False, "Follow-up is thin", text)
    else:
        yield Check(
            True, "Follow-up is long enough", f"Enough {names.people} of each kind were followed to the horizon."
        )


def _support(metrics: Metrics, names: Names) -> Iterator[Check]:
    left_out = metrics["study"]["left_out"]
    unsupported = 1 - metrics["overlap"]["supported"]
    # Poor overlap has its own warning, which a pass here would contradict.
    passed = unsupported <= FEW_UNSUPPORTED and metrics["overlap"]["no_overlap"] <= POOR_OVERLAP
    has_all_rows = not (sum(left_out["no_outcome"].values()) or left_out["no_treatment"] or left_out["zero_weight"])
    has_all_rows &= "not_covered" not in metrics["study"]
    if unsupported > FEW_UNSUPPORTED or (unsupported and passed):
        text = (
            f"For {rough_percent(unsupported)} of {names.people}, some arm has no similar training rows. Their "
            "predictions are extrapolated."
        )
        yield Check(passed, f"The data support {rough_percent(1 - unsupported)} of the predictions", text)
    elif passed and has_all_rows:
        yield Check(True, "The data support every prediction", "Every row has similar training rows in each arm.")
    for key, why in (("no_treatment", "no arm"), ("zero_weight", "a weight of zero")):
        if left_out[key]:
            text = f"The results leave out the rows with {why}, of which there are {left_out[key]:,}."
            yield Check(False, "Rows were left out", text)


def _dropout(metrics: Metrics, names: Names) -> Iterator[Check]:
    study = metrics["study"]
    missing = study["left_out"]["no_outcome"]
    if not (lost := sum(missing.values())):
        return
    not_compared = study.get("not_compared", {})
    people = lost + study["rows"] + sum(not_compared.values())
    assigned = {
        arm: count + metrics["overlap"]["arms"][arm]["rows"] + not_compared.get(arm, 0)
        for arm, count in missing.items()
    }
    shares = ", ".join(f"{names.quoted(arm)} {count / assigned[arm]:.0%}" for arm, count in missing.items())
    text = (
        f"The outcome is missing for {lost:,} of {people:,} {names.people} (by arm: {shares}). The rest are "
        f"weighted to stand for them, which assumes that {names.people} with the same arm and covariates dropped out "
        "at random."
    )
    for arm, share in study.get("unheard", {}).items():
        if share >= 0.005:
            text += (
                f" For {share:.0%} of the {names.people} given {names.quoted(arm)}, next to nobody like them in that "
                "arm has an outcome, so no weight can stand for them."
            )
    yield Check(False, "Outcomes are missing", text)


CHECKS: ByKey[Check] = [
    ("design", _design),
    ("event_study", _earlier_trends),
    ("causes", _other_causes),
    ("study", _doubts),
    ("overlap", _overlap),
    ("recommendation", _practice),
    ("calibration", _calibration),
    ("outcomes", _further_calibration),
    ("study", _risk),
    ("survival", _follow_up),
    ("overlap", _support),
    ("overlap", _dropout),
    ("study", _gaps),
]
