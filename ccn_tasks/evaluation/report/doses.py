"""What the report says of a treatment that is an amount."""

from collections.abc import Iterator

from ccn_tasks.evaluation.report.blocks import Block, Picture, ReportTable, Text
from ccn_tasks.evaluation.report.names import Metrics, Names
from ccn_tasks.evaluation.report.numbers import percent, spell_alike


def section(metrics: Metrics, names: Names) -> Iterator[Block]:
    """Yield the report's section on the dose-response curve, and on the policy against the best single dose."""
    points = metrics["dose_response"]
    rows = [[str(each["dose"]), each["mean"], f"{each['rows']:,}", percent(each["within_reach"])] for each in points]
    yield Text(f"What happens to {names.outcome} at each level of {names.treatment}?", "heading")
    yield Picture("dose_response", f"The mean and the quantiles of {names.outcome} at each dose")
    yield ReportTable(
        [names.treatment, f"Average {names.outcome} if everyone got it", "Rows near it", "Could have had it"], rows
    )
    yield Text(
        "The band holds the whole curve with a chance of 95%, and each range in the table holds its own dose. For "
        f"{names.people} who had next to no chance of a dose, the curve rests on the model alone, and the policy "
        "avoids it.",
        "note",
    )
    singles = {dose: value for dose, value in metrics["treat_all"].items() if dose not in metrics["over_budget"]}
    if singles and metrics["verdict"]["comparable"]:
        best = max(singles, key=lambda dose: singles[dose]["estimate"])
        within = f" within {names.budget}" if metrics["over_budget"] else ""
        single, personal = spell_alike([singles[best], metrics["policy_value"]])
        yield Text(
            f"The best single dose{within} is {best}, with an average {names.utility} of {single}. "
            f"Choosing {names.one_by_one} gives {personal}."
        )
