"""The report's sections for a study of several outcomes."""

from collections.abc import Iterator

from ccn_tasks.evaluation.report.blocks import Block, Cell, Picture, ReportTable, Text
from ccn_tasks.evaluation.report.names import Metrics, Names


def effects(metrics: Metrics, names: Names) -> Iterator[Block]:
    """Yield a table for each outcome after the first, with its mean under each arm and the average effects."""
    for name, outcome in list(metrics["outcomes"].items())[1:]:
        headings = ["Arm", f"Average {names.column(name)} if everyone got it"]
        rows = {arm: [names.arm(arm), mean] for arm, mean in outcome["average_outcome"].items()}
        if outcome["average_effect"]:
            headings.append("Average effect")
            for arm, row in rows.items():
                row.append(outcome["average_effect"].get(arm, "reference"))
        yield ReportTable(headings, list(rows.values()))


def trade_offs(metrics: Metrics, names: Names) -> Iterator[Block]:
    """Yield the report's sections on the trade-off frontier between the first outcome and each other outcome."""
    for outcome, frontier in metrics["frontiers"].items():
        first, second = map(names.mean_of, frontier["better"])
        distinct = {str(point["assigned"]): point for point in reversed(frontier["points"])}
        rows = [
            [Cell(_utility(point["weights"]), names.shares(point["assigned"])), *point["means"].values()]
            for point in reversed(distinct.values())
        ]
        better = " and ".join(f"a {side} {names.column(name)}" for name, side in frontier["better"].items())
        yield Text(f"How does {first} trade off against {second}?", "subheading")
        yield Picture("frontier", f"Average {second} against average {first}", (outcome,))
        yield ReportTable(["The best policy for this utility", f"Average {first}", f"Average {second}"], rows)
        yield Text(
            f"This takes {better} to be better. It follows the utility and the costs, and where they say nothing of "
            "an outcome, higher is better. The frontier keeps to eligibility, but to no budget.",
            "note",
        )


def _utility(weights: dict[str, float]) -> str:
    """Format a weighted sum of outcomes as a utility expression, such as "sales - 0.5 * cost"."""
    terms: list[str] = []
    for name, weight in weights.items():
        if weight:
            factor = "" if abs(weight) == 1 else f"{float(f'{abs(weight):.3g}'):g} * "
            sign = (" - " if weight < 0 else " + ") if terms else "-" * (weight < 0)
            terms.append(f"{sign}{factor}{name if name.isidentifier() else f'`{name}`'}")
    return "".join(terms)
