"""The geometry of line charts, which the templates draw as inline SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT = 440, 300
LEFT, RIGHT, TOP, BOTTOM = 56, 425, 12, 252
# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999933")
MOST_POINTS = 300


@dataclass(frozen=True)
class Line:
    name: str
    points: Sequence[tuple[float, float]]
    is_reference: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    lines: Sequence[Line]
    x_ticks: Sequence[float] = ()  # given for counts that double, and then spaced evenly
    is_percent: bool = False

    def layout(self) -> dict[str, object] | None:
        lines = [line for line in self.lines if line.points]
        if not lines:
            return None
        xs, ys = np.array([point for line in lines for point in line.points], float).T
        x_ticks, y_ticks = (
            list(self.x_ticks) or ticks(xs.min(), xs.max()),
            ticks(ys.min(), ys.max()),
        )

        def across(x: float) -> float:
            places = np.linspace(LEFT, RIGHT, len(x_ticks)) if len(x_ticks) > 1 else [WIDTH / 2]
            return round(float(np.interp(x, x_ticks, places)), 1)

        def up(y: float) -> float:
            return round(float(np.interp(y, [y_ticks[0], y_ticks[-1]], [BOTTOM, TOP])), 1)

        def thinned(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
            kept = [*points[:-1][:: 1 + len(points) // MOST_POINTS], points[-1]]
            return [(across(x), up(y)) for x, y in kept]

        return {
            "x_ticks": [(across(x), f"{x:g}") for x in x_ticks],
            "y_ticks": [(up(y), f"{y * 100:g}%" if self.is_percent else f"{y:g}") for y in y_ticks],
            "lines": [
                (line, COLOURS[index % len(COLOURS)], thinned(line.points))
                for index, line in enumerate(lines)
            ],
        }


def ticks(low: float, high: float) -> list[float]:
    """Round numbers that span a range.

    >>> ticks(0.71, 0.86)
    [0.7, 0.75, 0.8, 0.85, 0.9]
    """
    rough = (high - low or abs(high) or 1) / 6
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * multiple for multiple in (1, 2, 5, 10) if power * multiple >= rough)
    first = math.floor(round(low / step, 9))
    last = max(math.ceil(round(high / step, 9)), first + 1)
    return [round(index * step, 12) for index in range(first, last + 1)]
