"""An evaluation's results, and the one HTML page that shows them."""

import base64
import html
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import pandas as pd

from ccn_tasks import storage
from ccn_tasks.decision.policy import check_names
from ccn_tasks.evaluation.report.blocks import Picture, parts_of
from ccn_tasks.evaluation.report.names import Names
from ccn_tasks.evaluation.report.verdict import values_policies, verdict
from ccn_tasks.storage import Location

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Figures that the report may leave out, each with the key of the metrics that it needs.
_ALSO_DRAWN = {"effects": "average_effect", "advantages": "advantage", "drivers": "drivers", "spending": "budget"}
_COLUMNS = ["estimate", "low", "high", "se"]
_SUMMARISED = (
    *("average_effect", "relative_effect", "plain_effect", "effect_on_treated", "event_study", "compliance"),
    *("complier_effect", "average_outcome", "quantile_effects", "policy_value", "advantage", "treat_all"),
    *("current_practice", "advantage_over", "advantage_over_current_practice"),
)


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """What `evaluate` returns. It prints as a verdict of five lines, and in a notebook shows as the report.

    `metrics` is metrics.json, which holds only aggregates. `people` are the few rows that the report draws. `scores`
    has each row's AIPW scores, and is never saved.
    """

    metrics: dict[str, Any]
    people: list[dict[str, Any]]
    scores: pd.DataFrame

    def __repr__(self) -> str:
        return "\n".join(self.metrics["verdict"]["lines"])

    def details(self) -> str:
        """Return the whole verdict as text, with every check and assumption."""
        return "\n".join([self.metrics["verdict"]["headline"], *self.metrics["verdict"]["details"]])

    def summary(self) -> pd.DataFrame:
        """Return a table of the main estimates, with the columns `estimate`, `low`, `high` and `se`.

        The index has each one's place in `metrics`, such as "average_effect.drug".
        """
        found = {key: self.metrics[key] for key in _SUMMARISED}
        for name, outcome in list((self.metrics["outcomes"] or {}).items())[1:]:
            found |= {f"outcomes.{name}.{key}": outcome[key] for key in _SUMMARISED if key in outcome}
        for label, cause in (self.metrics["causes"] or {}).items():
            found[f"causes.{label}.time_lost"] = cause["time_lost"]
        rows = dict(pair for key, result in found.items() for pair in _intervals(key, result))
        return pd.DataFrame.from_dict(rows, orient="index")[_COLUMNS].astype(float)

    def plot(self, name: str | None = None) -> "Axes":
        """Draw one of the report's figures on a new pyplot figure, and return its first axes.

        The default is the picture at the top of the report. docs/evaluation.md lists the names, and so does the error
        for one that this evaluation lacks. A figure's other panels are in `axes.figure.axes`.
        """
        from matplotlib import pyplot

        from ccn_tasks.evaluation.report import drawing

        page = self._page()
        blocks = [page["picture"], *page["findings"], *(block for section in page["methods"] for block in section)]
        pictures = {block.name: block for block in reversed(blocks) if isinstance(block, Picture)}
        pictures |= {each: Picture(each, "") for each, key in _ALSO_DRAWN.items() if self.metrics[key]}
        name = name or page["picture"].name
        check_names([name], sorted(pictures), "figure")
        with drawing.styled():
            self._draw(pictures[name], figure := pyplot.figure(layout="constrained"))
        return figure.axes[0]

    def _repr_html_(self) -> str:
        """Return the report in an iframe for a notebook, which keeps the report's styles and the notebook's apart."""
        style = "width: 100%; height: 48rem; border: 0"
        return f'<iframe title="Evaluation" sandbox="" style="{style}" srcdoc="{html.escape(self.html())}"></iframe>'

    def with_study(self, facts: dict[str, Any]) -> "Evaluation":
        """Return a copy with `facts`, such as labels, merged into `metrics["study"]`, and its verdict reworded."""
        metrics = self.metrics | {"study": self.metrics["study"] | facts}
        return replace(self, metrics=metrics | {"verdict": verdict(metrics)})

    def html(self) -> str:
        """Return the report as one self-contained HTML page."""
        # Matplotlib is slow to import, and neither a fold's worker nor a caller who wants only metrics needs it.
        import jinja2

        from ccn_tasks.evaluation.report import drawing

        def source(picture: Picture) -> str:
            svg = drawing.render(partial(self._draw, picture), "svg")
            return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()

        pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
        template = pages.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
        return template.render(self._page(), source=source)

    def _page(self) -> dict[str, Any]:
        """Return the variables that the report's template needs."""
        from ccn_tasks.evaluation.report import findings, methods, summary

        metrics: dict[str, Any] = self.metrics | {"people": self.people}
        names = Names(metrics["study"])
        said = metrics["verdict"]
        best = metrics["recommendation"]
        shown = findings.WITHOUT_OVERLAP
        folded = methods.OF_DATA if best else []
        if said["comparable"]:
            shown = findings.FINDINGS if values_policies(metrics) else findings.WITHOUT_UTILITY
            folded = [*methods.OF_FINDINGS, *folded]
        return {
            "title": names.title,
            "verdict": said,
            "is_sound": best and best["clear"] and all(check["passed"] for check in said["checks"]),
            "lead": summary.lead(metrics, names),
            "tiles": summary.tiles(metrics, names),
            "picture": summary.picture(metrics),
            "points": summary.points(metrics),
            "small_print": summary.small_print(metrics, names),
            "findings": parts_of(shown, metrics, names),
            "methods": [blocks for section in folded if (blocks := list(section(metrics, names)))],
        }

    def _draw(self, picture: Picture, figure: "Figure") -> None:
        from ccn_tasks.evaluation.report import figures

        getattr(figures, picture.name)(figure, self.metrics | {"people": self.people}, *picture.arguments)

    def save(self, folder: Location, *, source: Location | None = None) -> None:
        """Write `metrics.json` and `report.html` to `folder`, with permissions no wider than the file `source` has."""
        with storage.atomic_folder(folder, "metrics.json", source=source) as scratch:
            (scratch / "report.html").write_bytes(self.html().encode())
            (scratch / "metrics.json").write_bytes(storage.to_json(self.metrics).encode())


def _intervals(key: str, result: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each estimate nested in `result`, with its dotted path, which starts with `key`."""
    if isinstance(result, dict) and "estimate" in result:
        yield key, result
    elif isinstance(result, dict):
        for name, inner in result.items():
            yield from _intervals(f"{key}.{name}", inner)
