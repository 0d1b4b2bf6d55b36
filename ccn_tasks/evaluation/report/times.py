"""What the report says of a time to an event."""

from collections.abc import Iterator

from ccn_tasks.evaluation.report.blocks import Block, Table, Text
from ccn_tasks.evaluation.report.names import Metrics, Names
from ccn_tasks.evaluation.report.numbers import percent
from ccn_tasks.intervals import scaled

_CURVES = {"estimate": "Doubly robust", "kaplan_meier": "Kaplan-Meier", "model": "The model"}


def section(metrics: Metrics, names: Names) -> Iterator[Block]:
    """Each arm's survival at a few round times."""
    arms = metrics["survival"]["arms"]
    yield Text("Percent with no event yet, if everyone got the arm", "subheading")
    rows = [
        [f"{points[0]['time']:,.15g}", *(scaled(point, 100) for point in points)]
        for points in zip(*arms.values(), strict=True)
    ]
    yield Table([names.outcome, *map(names.arm, arms)], rows)


def methods(metrics: Metrics, names: Names) -> Iterator[Block]:
    """The same, beside Kaplan-Meier's estimate and the model's own."""
    rows = [
        [names.arm(arm), f"{point['time']:,.15g}", *(percent(point[key]) for key in _CURVES)]
        for arm, points in metrics["survival"]["arms"].items()
        for point in points
    ]
    yield Table(["Arm", f"No event by {names.outcome}", *_CURVES.values()], rows)
    yield Text("Kaplan-Meier's curve allows neither for confounding nor for who is censored.", "note")


def terms(metrics: Metrics, names: Names) -> Iterator[str]:
    """How to read the numbers."""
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
