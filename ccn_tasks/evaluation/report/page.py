"""An evaluation's results, and the one HTML page that shows them."""

import base64
import html
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

import jinja2
import pandas as pd

from ccn_tasks import storage
from ccn_tasks.evaluation.report.blocks import Picture, parts_of
from ccn_tasks.evaluation.report.names import Names
from ccn_tasks.evaluation.report.verdict import verdict
from ccn_tasks.storage import Location


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """What `evaluate` returns. It prints as the verdict, and in a notebook shows as the report.

    `metrics` is metrics.json, which holds only aggregates. `people` are the few rows that the report draws. `scores`
    has each row's AIPW scores, and is never saved.
    """

    metrics: dict[str, Any]
    people: list[dict[str, Any]]
    scores: pd.DataFrame

    def __repr__(self) -> str:
        return "\n".join([self.metrics["verdict"]["headline"], *self.metrics["verdict"]["details"]])

    def _repr_html_(self) -> str:
        """In a frame, which keeps the report's styles and the notebook's apart."""
        style = "width: 100%; height: 48rem; border: 0"
        return f'<iframe title="Evaluation" sandbox="" style="{style}" srcdoc="{html.escape(self.html())}"></iframe>'

    def with_study(self, facts: dict[str, Any]) -> "Evaluation":
        """The same results with more under `study`, such as what `naming` gives, and the verdict worded anew."""
        metrics = self.metrics | {"study": self.metrics["study"] | facts}
        return replace(self, metrics=metrics | {"verdict": verdict(metrics)})

    def html(self) -> str:
        """The report, as one page that opens offline."""
        # Matplotlib is slow to import, and neither a fold's worker nor a caller who wants only metrics needs it.
        from ccn_tasks.evaluation.report import drawing, findings, methods, summary

        metrics: dict[str, Any] = self.metrics | {"people": self.people}
        names = Names(metrics["study"])
        said = metrics["verdict"]
        shown = findings.FINDINGS if said["comparable"] else findings.WITHOUT_OVERLAP
        folded = [*(methods.OF_FINDINGS if said["comparable"] else []), *methods.OF_DATA]

        def source(picture: Picture) -> str:
            svg = drawing.render(lambda figure: picture.draw(figure, metrics), "svg")
            return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()

        pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
        return pages.from_string(files(__package__).joinpath("report.html").read_text("utf-8")).render(
            title=names.title,
            verdict=said,
            is_sound=metrics["recommendation"]["clear"] and all(check["passed"] for check in said["checks"]),
            lead=summary.lead(metrics, names),
            tiles=summary.tiles(metrics, names),
            picture=summary.picture(metrics),
            points=summary.points(metrics),
            small_print=summary.small_print(metrics, names),
            findings=parts_of(shown, metrics, names),
            methods=[blocks for section in folded if (blocks := list(section(metrics, names)))],
            source=source,
        )

    def save(self, folder: Location, *, source: Location | None = None) -> None:
        """Write `metrics.json` and `report.html`, no more open to other accounts than the table `source`."""
        with storage.atomic_folder(folder, "metrics.json", source=source) as scratch:
            (scratch / "report.html").write_bytes(self.html().encode())
            (scratch / "metrics.json").write_bytes(storage.to_json(self.metrics).encode())
