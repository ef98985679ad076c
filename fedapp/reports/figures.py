"""Charts as inline SVG, drawn by Matplotlib."""

import io
import warnings

from markupsafe import Markup

from fedapp.learning.tasks.base import Chart

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999933")
STYLE = {
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "fedapp",  # the same run gives the same file
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e7ebef",
    "axes.formatter.useoffset": False,
}


def svg(chart: Chart) -> Markup:
    """Nothing, for a chart without points."""
    from matplotlib import style, ticker
    from matplotlib.figure import Figure

    if not (lines := [line for line in chart.lines if len(line.points)]):
        return Markup()
    # The browser sets the text, so a letter that Matplotlib's own font lacks is no matter.
    with style.context(["default", STYLE]), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(4.6, 3.2))
        axes = figure.add_axes((0.15, 0.15, 0.82, 0.82))
        for index, line in enumerate(lines):
            axes.plot(
                *zip(*line.points, strict=True),
                label=line.name,
                color=COLOURS[(index if line.colour is None else line.colour) % len(COLOURS)],
                linestyle="--" if line.is_reference else "-",
                linewidth=1 if line.is_reference else 1.6,
                drawstyle="steps-post" if line.is_stepped else "default",
                marker="o" if len(line.points) <= (1 if line.is_reference else 12) else "",
                markersize=3.5,
            )
        axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
        if chart.x_ticks:
            axes.set_xscale("log")
            axes.set_xticks(chart.x_ticks, [f"{tick:g}" for tick in chart.x_ticks])
            axes.minorticks_off()
        if chart.is_percent:
            axes.yaxis.set_major_formatter(ticker.FuncFormatter(lambda y, _: f"{100 * y:.4g}%"))
        axes.legend(frameon=False)
        drawing = io.StringIO()
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(drawing, format="svg", metadata=unsigned)
    return Markup(drawing.getvalue()[drawing.getvalue().index("<svg") :])
