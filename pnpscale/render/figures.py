"""Each figure is saved as SVG, with its table beside it as CSV."""

import io
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from upath import UPath

from pnpscale.render.pictures import COLOURS
from pnpscale.system.storage import write_csv, write_whole

Columns = dict[str, list[Any]]
NOT_P, UNDECIDED, P = (np.array(colour) / 255 for colour in COLOURS.values())
INK, FAINT = "#1d2329", "#a8b0b8"
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "pnpscale",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def saved_figure(
    folder: UPath, name: str, table: Columns, draw: Callable[[Axes, Columns], None], size: tuple[float, float]
) -> Markup:
    """Save the figure and its table, and return the figure for a page."""
    with matplotlib.rc_context(STYLE):
        figure, file = Figure(size, layout="tight"), io.StringIO()
        draw(figure.add_subplot(), table)
        figure.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    svg = file.getvalue()
    write_whole(folder / f"{name}.svg", svg.encode())
    write_csv(folder / f"{name}.csv", table, zip(*table.values(), strict=True))
    return Markup(svg[svg.index("<svg") :])
