"""What all figures share."""

import io
import textwrap
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

_STYLE: Any = {
    "text.parse_math": False,  # a user's "$" is a dollar sign
    "svg.fonttype": "none",  # the browser has fonts for every script
    "svg.hashsalt": "ccn",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "legend.frameon": False,
}
BLUE = "#1f77b4"
ORANGE = "#ff7f0e"
GREY = "#8a8f98"


def colour(arm: int) -> Any:
    """The colour of the arm at this position."""
    return matplotlib.colormaps["tab20"](2 * arm % 20 + arm // 10)


def short(name: object, width: int = 36) -> str:
    """A name that is fit for a label: printable, and cut to this width."""
    printable = "".join(c if c.isprintable() else " " for c in str(name))
    return printable if len(printable) <= width else textwrap.wrap(printable, width - 1)[0] + "…"


def panels(figure: Figure, count: int, columns: int = 4, height: float = 2.3) -> list[Any]:
    """Size the figure, and add this many axes in rows."""
    columns = min(count, columns)
    rows = -(-count // columns)
    figure.set_size_inches(9, rows * height)
    return [figure.add_subplot(rows, columns, at + 1) for at in range(count)]


def render(draw: Callable[[Figure], object], kind: str) -> bytes:
    """Draw on a new figure, and return it as an image of this `kind`: "svg" or "png"."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw(figure := Figure(layout="constrained"))
        # Left to savefig, the layout would cost a second drawing of the whole figure.
        ConstrainedLayoutEngine().execute(figure)
        figure.set_layout_engine(None)
        figure.savefig(buffer := io.BytesIO(), format=kind, dpi=130, metadata={"Date": None} if kind == "svg" else None)
    return buffer.getvalue()
