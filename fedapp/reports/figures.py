"""Charts and forest plots as inline SVG, drawn by Matplotlib."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from markupsafe import Markup

from fedapp.learning.estimates import Estimate
from fedapp.learning.tasks.base import Chart

if TYPE_CHECKING:
    from matplotlib.axes import Axes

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
WIDTH, ROW_HEIGHT, LONGEST_LABEL = 4.6, 0.2, 22  # inches, and letters
MOST_LABELS = 40


@dataclass(frozen=True)
class Forest:
    title: str
    x_label: str
    rows: Sequence[tuple[str, Estimate]]
    mean: Estimate | None = None
    reference: float | None = None


def svg(figure: Chart | Forest) -> Markup:
    """Nothing, for one without points."""
    drawing = io.StringIO()
    if isinstance(figure, Chart) and any(len(line.points) for line in figure.lines):
        with _axes(drawing, 3.2, left=0.15) as axes:
            _draw_chart(axes, figure)
    elif isinstance(figure, Forest) and figure.rows:
        with _axes(drawing, 1 + ROW_HEIGHT * min(len(figure.rows), MOST_LABELS), 0.33) as axes:
            _draw_forest(axes, figure)
    _, start, rest = drawing.getvalue().partition("<svg")
    return Markup(start + rest)


@contextmanager
def _axes(drawing: io.StringIO, height: float, left: float) -> Iterator["Axes"]:
    from matplotlib import style
    from matplotlib.figure import Figure

    # The browser sets the text, so a letter that Matplotlib's own font lacks is no matter.
    with style.context(["default", STYLE]), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(WIDTH, height))
        yield figure.add_axes((left, 0.48 / height, 0.97 - left, 1 - 0.58 / height))
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(drawing, format="svg", metadata=unsigned)


def _draw_chart(axes: "Axes", chart: Chart) -> None:
    from matplotlib import ticker

    for index, line in enumerate(line for line in chart.lines if len(line.points)):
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


def _draw_forest(axes: "Axes", forest: Forest) -> None:
    """Very many rows are sorted and drawn without their names, so that they fit on a page."""
    is_crowded = len(forest.rows) > MOST_LABELS
    rows = sorted(forest.rows, key=lambda row: -row[1].value) if is_crowded else forest.rows
    step = max(len(rows) / MOST_LABELS, 1)
    labels = dict[float, str]()

    def draw(places: Sequence[float], parts: Sequence[Estimate], colour: str, marker: str) -> None:
        lows = [own.value if own.low is None else own.low for own in parts]
        highs = [own.value if own.high is None else own.high for own in parts]
        axes.hlines(places, lows, highs, colour, linewidth=1.2 / step**0.5)
        values = [own.value for own in parts]
        axes.plot(values, places, marker, color=colour, markersize=4.5 / step**0.5)

    draw(range(len(rows)), [estimate for _, estimate in rows], COLOURS[0], "o")
    if is_crowded:
        labels[len(rows) / 2] = f"{len(rows)} sites, in order"
    else:
        labels |= {place: _shortened(name) for place, (name, _) in enumerate(rows)}
    last = len(rows) - 1 + step * bool(forest.mean)
    if forest.mean:
        draw([last], [forest.mean], COLOURS[1], "D")
        labels[last] = "mean over the sites"
    if forest.reference is not None:
        axes.axvline(forest.reference, color="#55626f", linestyle="--", linewidth=1)
    axes.set_yticks(list(labels), list(labels.values()))
    axes.set(xlabel=forest.x_label, ylim=(last + 0.6 * step, -0.6 * step))
    axes.locator_params("x", nbins=5)


def _shortened(name: str) -> str:
    return name if len(name) <= LONGEST_LABEL else f"{name[: LONGEST_LABEL - 1]}…"
