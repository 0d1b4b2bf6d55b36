"""The style, colours, layout and rendering that all the report's figures share."""

import io
import textwrap
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

_STYLE: Any = {
    "text.parse_math": False,  # a user's "$" is a dollar sign
    "svg.fonttype": "none",  # the browser has fonts for every script
    "svg.hashsalt": "ccn",
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "legend.frameon": False,
}
BLUE = "#1f77b4"
ORANGE = "#ff7f0e"
GREY = "#8a8f98"
WIDTH = 5.4  # inches. Any wider, and its text would be too small on a phone
FENCE = 2.0  # interquartile ranges beyond the quartiles


def colour(arm: int) -> Any:
    """Return the colour of the arm at this position."""
    return matplotlib.colormaps["tab20"](2 * arm % 20 + arm // 10)


def short(name: object, width: int = 36) -> str:
    """Return a name as a figure label: unprintable characters become spaces, and it is cut to `width`."""
    printable = "".join(c if c.isprintable() else " " for c in str(name))
    return printable if len(printable) <= width else textwrap.wrap(printable, width - 1)[0] + "…"


def panels(figure: Figure, count: int, columns: int = 2, height: float = 1.9, width: float = WIDTH) -> list[Any]:
    """Size the figure, add `count` axes to it in a grid, and return them."""
    columns = min(count, columns)
    rows = -(-count // columns)
    figure.set_size_inches(width, rows * height)
    return [figure.add_subplot(rows, columns, at + 1) for at in range(count)]


def bulk(values: np.ndarray, cdfs: np.ndarray) -> tuple[float, float]:
    """Return the range of outcomes to plot: the widest of the curves' Tukey fences. `cdfs` is (curves, values).

    The fences are of the outcomes other than the commonest, which may be most of them.
    """
    ends = []
    for cdf in cdfs:
        masses = np.diff(cdf, prepend=0)
        masses[commonest := masses.argmax()] = 0
        reached = np.searchsorted(masses.cumsum(), masses.sum() * np.array([0.005, 0.25, 0.75, 0.995]))
        least, lower, upper, most = values[np.minimum(reached, len(values) - 1)]
        reach = FENCE * (upper - lower) or np.inf
        ends += [max(least, lower - reach), min(most, upper + reach), values[commonest]]
    return (min(ends), max(ends)) if np.ptp(ends) else (values[0], values[-1])


def styled() -> AbstractContextManager[None]:
    """Return a context manager within which new figures have the report's style."""
    return matplotlib.rc_context(_STYLE)


def render(draw: Callable[[Figure], object], kind: str) -> bytes:
    """Draw on a new figure, and return it as an image of this `kind`: "svg" or "png"."""
    with styled(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw(figure := Figure(layout="constrained"))
        # Left to savefig, the layout would cost a second drawing of the whole figure.
        ConstrainedLayoutEngine().execute(figure)
        figure.set_layout_engine(None)
        figure.savefig(buffer := io.BytesIO(), format=kind, dpi=130, metadata={"Date": None} if kind == "svg" else None)
    return buffer.getvalue()
