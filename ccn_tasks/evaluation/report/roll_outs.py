"""What the report says of a roll-out."""

from collections.abc import Iterator

from ccn_tasks.evaluation.report.blocks import Block, Picture, ReportTable, Text
from ccn_tasks.evaluation.report.names import Metrics, Names
from ccn_tasks.evaluation.report.numbers import spell, spell_p
from ccn_tasks.intervals import LEAST_UNITS

PICTURE = Picture("event_study", "The effect in each period before and after the start")
NO_POLICY = (
    f"Saying where to roll out next needs covariates, and at least {LEAST_UNITS} clusters that have started and "
    f"{LEAST_UNITS} that were waiting."
)


def section(metrics: Metrics, names: Names) -> Iterator[Block]:
    """Yield the report's section on the event study: the effect in each period before and after the start."""
    rows = [
        [after, point, {**point, **point["band"]}, f"{point['rows']:,}"]
        for after, point in metrics["event_study"].items()
    ]
    yield Text("How does the effect develop after the start?", "heading")
    if metrics["recommendation"]:  # otherwise it is the summary's picture
        yield PICTURE
    yield ReportTable(["Periods after the start", "Effect on the treated", "With its band", "Treated units"], rows)
    yield Text(
        "The band holds all the periods' effects at once with a chance of 95%. A period before the start is compared "
        "with the one before it, and its effect should be zero.",
        "note",
    )


def trends(metrics: Metrics, names: Names) -> str:
    """Return two sentences on how the treated units' trend differed from the waiting units' before their start."""
    earlier = metrics["earlier_trends"]
    return (
        f"Before their start, the units' {names.outcome} differed from that of waiting units by {spell(earlier)} a "
        f"period. A test of all the earlier periods gives {spell_p(earlier['p'])}."
    )
