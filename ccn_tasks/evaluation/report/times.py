"""What the report says of a time to an event."""

from collections.abc import Iterator

from ccn_tasks.errors import quote
from ccn_tasks.evaluation.report.blocks import Block, Picture, ReportTable, Text
from ccn_tasks.evaluation.report.names import Metrics, Names, joined
from ccn_tasks.evaluation.report.numbers import percent, spell
from ccn_tasks.intervals import scaled

_CURVES = {"estimate": "Doubly robust", "kaplan_meier": "Kaplan-Meier", "model": "The model"}


def section(metrics: Metrics, names: Names) -> Iterator[Block]:
    """Yield the report's table of each arm's survival at a few round times, unless there are competing causes."""
    if metrics["causes"]:
        return
    arms = metrics["survival"]["arms"]
    yield Text("Percent with no event yet, if everyone got the arm", "subheading")
    rows = [
        [f"{points[0]['time']:,.15g}", *(scaled(point, 100) for point in points)]
        for points in zip(*arms.values(), strict=True)
    ]
    yield ReportTable([names.outcome, *map(names.arm, arms)], rows)


def causes(metrics: Metrics, names: Names) -> Iterator[Block]:
    """Yield the report's section on each competing cause's cumulative incidence and time lost, under each arm."""
    yield Text("What does each arm do to each cause?", "heading")
    yield Picture("incidence", "The cumulative incidence of each cause under each arm")
    rows = []
    for label, cause in metrics["causes"].items():
        incidence = cause["incidence"][-1]
        for arm, lost in cause["time_lost"]["arms"].items():
            by_horizon = incidence["arms"][arm]
            effect = (incidence["effects"] or {}).get(arm)
            row = [label, names.arm(arm), scaled(by_horizon, 100), 100 * by_horizon["aalen_johansen"]]
            rows.append([*row, scaled(effect, 100) if effect else "", lost, lost["aalen_johansen"]])
    by = f"Percent by {metrics['survival']['horizon']:,.15g}"
    yield ReportTable(
        ["Cause", "Arm", by, "Aalen-Johansen", "Effect", "Time lost to it", "Aalen-Johansen"], rows, words=2
    )
    yield Text("Aalen and Johansen's estimates allow neither for confounding nor for who is censored.", "note")


def cause_statements(metrics: Metrics, names: Names) -> Iterator[str]:
    """Yield a verdict sentence for each arm, on its effect on the incidence of every competing cause."""
    for arm in metrics["average_effect"] or ():
        effects = {label: cause["incidence"][-1]["effects"][arm] for label, cause in metrics["causes"].items()}
        each = joined([f"{quote(label)} by {spell(scaled(effect, 100))}" for label, effect in effects.items()])
        by = f"{names.outcome} {metrics['survival']['horizon']:,.15g}"
        yield f"In percentage points by {by}, {names.quoted(arm)} changes the incidence of the cause {each}."


def methods(metrics: Metrics, names: Names) -> Iterator[Block]:
    """Yield a table that compares the doubly robust, Kaplan-Meier and model-only survival estimates."""
    if metrics["causes"]:
        return
    rows = [
        [names.arm(arm), f"{point['time']:,.15g}", *(percent(point[key]) for key in _CURVES)]
        for arm, points in metrics["survival"]["arms"].items()
        for point in points
    ]
    yield ReportTable(["Arm", f"No event by {names.outcome}", *_CURVES.values()], rows)
    yield Text("Kaplan-Meier's curve allows neither for confounding nor for who is censored.", "note")


def terms(metrics: Metrics, names: Names) -> Iterator[str]:
    """Yield sentences on how to read survival results: the restricted mean, censoring and any late entry."""
    follow_up = metrics["study"]["follow_up"]
    yield (
        f"{names.outcome} is a time to an event, and is censored in {follow_up['censored']:,} of "
        f"{metrics['study']['rows']:,} rows. Every mean is the restricted mean, of {names.averaged}, and nothing is "
        "said of later times. Censoring is taken to have nothing to do with the event, given the arm and the "
        "covariates."
    )
    if follow_up.get("late"):
        yield (
            f"Follow-up began late in {follow_up['late']:,} rows. The results are for everyone with no event by "
            f"{names.outcome} {follow_up['first_entry']:.6g}, with those who had the event before they could enter. "
            "Entry is taken to have nothing to do with the event, given the arm and the covariates."
        )
