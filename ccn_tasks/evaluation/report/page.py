"""An evaluation's results, and the one HTML page that shows them."""

import base64
import html
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from typing import Any

import jinja2
import pandas as pd

from ccn_tasks import storage
from ccn_tasks.evaluation.estimates.policy import show
from ccn_tasks.evaluation.report.verdict import spell, spell_p, spell_strength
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

    def html(self) -> str:
        """The report, as one page that opens offline."""
        # Matplotlib is slow to import, and neither a fold's worker nor a caller who wants only metrics needs it.
        from ccn_tasks.evaluation.report import figures
        from ccn_tasks.evaluation.report.drawing import render

        shown = self.metrics | {"people": self.people}

        def picture(name: str) -> str:
            svg = render(partial(getattr(figures, name), metrics=shown), "svg")
            return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()

        pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
        pages.filters.update(spell=spell, show=show, percent="{:.1%}".format, count="{:,.0f}".format)
        pages.filters.update(p=spell_p, strength=spell_strength)
        template = pages.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
        return template.render(shown, picture=picture)

    def save(self, folder: Location, *, source: Location | None = None) -> None:
        """Write `metrics.json` and `report.html`, no more open to other accounts than the table `source`."""
        with storage.atomic_folder(folder, "metrics.json", source=source) as scratch:
            (scratch / "report.html").write_bytes(self.html().encode())
            (scratch / "metrics.json").write_bytes(storage.to_json(self.metrics).encode())
