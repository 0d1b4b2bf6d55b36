"""What the report says of an offer that not everyone takes up."""

from collections.abc import Iterator

from ccn_tasks.evaluation.report.blocks import Block, ReportTable, Text
from ccn_tasks.evaluation.report.names import Metrics, Names
from ccn_tasks.evaluation.report.numbers import spell
from ccn_tasks.intervals import scaled

ASSUMPTIONS = (
    "The effect on compliers assumes that the offer is as good as random under the design, that it changes the "
    "outcome only through take-up (exclusion), and that it moves nobody's take-up the opposite way (monotonicity). It "
    "says nothing of people whom the offer does not move. Every other effect here is that of the offer."
)


def statements(metrics: Metrics, names: Names) -> Iterator[str]:
    """Yield a verdict sentence for each arm, on its change in take-up and its effect on compliers."""
    received = names.column(metrics["study"]["received"])
    for arm, effect in metrics["complier_effect"].items():
        change = metrics["compliance"][arm]
        by = spell(change) if _is_amount(metrics) else f"{spell(scaled(change, 100))} points"
        moves = f"Take-up ({received}) differs by {by} under {names.quoted(arm)}"
        taking = "each unit of it" if _is_amount(metrics) else "taking it"
        if effect["bounded"]:
            yield f"{moves}. Among these compliers, {taking} changes average {names.averaged} by {spell(effect)}."
        else:
            yield f"{moves}. That may be chance, so the effect on compliers could be anything."


def _is_amount(metrics: Metrics) -> bool:
    return metrics["complier_quantile_effects"] is None


def section(metrics: Metrics, names: Names) -> Iterator[Block]:
    """Yield the report's section on compliers: the effects on each outcome's mean, and on the first's quantiles."""
    compliance = metrics["compliance"]
    arms = list(map(names.arm, compliance))
    yield Text("What does taking it do, for those whom the offer moves?", "heading")
    unit, factor = ("", 1) if _is_amount(metrics) else (", in points", 100)
    yield ReportTable(
        ["", *arms], [[f"Change in take-up{unit}", *(scaled(each, factor) for each in compliance.values())]]
    )
    heading = "Effect on compliers" + ", for each unit" * _is_amount(metrics)
    for name, outcome in metrics["outcomes"].items():
        if effects := outcome["complier_effect"]:
            cells = (effect if effect["bounded"] else "could be anything" for effect in effects.values())
            yield ReportTable([heading, *arms], [[f"Average {names.mean_of(name)}", *cells]])
    quantiles = (metrics["complier_quantile_effects"] or {}).values()
    if levels := sorted({level for effects in quantiles for level in effects}):
        rows = [[level, *(effects.get(level, "") for effects in quantiles)] for level in levels]
        yield ReportTable([f"On this quantile of {names.outcome}", *arms], rows)
    yield Text(f"{ASSUMPTIONS} The intervals hold even if the offer moves few people.", "note")
