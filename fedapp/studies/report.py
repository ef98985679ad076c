"""A study's `report.html`, with the paper's three kinds of figure."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fedapp.learning.tasks.base import Chart, Line
from fedapp.reports.pages import render
from fedapp.runs.progress import metric_name
from fedapp.studies.results import HIGHER_IS_BETTER, Cell, Result, cells, grouped, ranking

NEAR = 0.01  # to the baseline, in accuracy or else as a share of the baseline's error


def study_report(results: Sequence[Result], skipped: Sequence[str]) -> str:
    def panel(cell: Cell) -> str:
        rest = {k: v for k, v in cell.point.items() if k not in ("clients", "strategy")}
        return ", ".join(
            str(v) if k in ("data", "partition") else f"{k} {v}" for k, v in rest.items()
        )

    header, rows, settings = ranking(results)
    return render(
        "study",
        header=header,
        rows=rows,
        settings=settings,
        panels={
            title: list(_charts(members))
            for title, members in grouped(cells(results), panel).items()
        },
        failed=[result for result in results if result.error],
        skipped=skipped,
        runs=len(results),
    )


def _charts(members: list[Cell]) -> Iterator[Chart]:
    members = sorted(members, key=lambda cell: cell.point["clients"])
    counts = sorted({cell.point["clients"] for cell in members})
    strategies = grouped(members, lambda cell: str(cell.point["strategy"]))
    first = list({cell.point["clients"]: cell for cell in members}.values())

    def by_sites(name: str, group: list[Cell], value: Any, is_reference: bool = False) -> Line:
        points = [(cell.point["clients"], value(cell)) for cell in group]
        return Line(name, [(x, y) for x, y in points if y is not None], is_reference)

    headline, followed = members[0].runs[0].headline, members[0].runs[0].followed
    tested = f"test {metric_name(headline)}"
    is_percent = headline == "accuracy"
    lines = [
        by_sites(name, group, lambda c: c.mean(headline)) for name, group in strategies.items()
    ]
    lines.append(by_sites("pooled", first, lambda c: c.mean(f"pooled-{headline}"), True))
    lines.append(by_sites("each site alone", first, lambda c: c.mean(f"alone-{headline}"), True))
    yield Chart(f"By number of sites: {tested}", "sites", tested, lines, counts, is_percent)
    lines = [by_sites(name, group, _cycles_to_baseline) for name, group in strategies.items()]
    yield Chart(
        "Cycles to come close to pooled training (no mark: never)", "sites", "cycles", lines, counts
    )
    for name, group in strategies.items():
        lines = [
            Line(f"{c.point['clients']} sites", list(enumerate(_mean_curve(c), 1))) for c in group
        ]
        yield Chart(f"{name}, by cycle", "cycle", metric_name(followed), lines, (), is_percent)


def _mean_curve(cell: Cell) -> list[float]:
    """A run that stopped early stays at its last value."""
    curves = [run.curve for run in cell.runs if run.curve]
    length = max(map(len, curves), default=0)
    padded = [np.pad(curve, (0, length - len(curve)), "edge") for curve in curves]
    return list(np.mean(padded, axis=0)) if curves else []


def _cycles_to_baseline(cell: Cell) -> int | None:
    followed = cell.runs[0].followed
    if (best := cell.mean(f"pooled-best-{followed}")) is None:
        return None
    curve = np.array(_mean_curve(cell))
    is_near = (
        curve >= best - NEAR
        if followed.endswith(HIGHER_IS_BETTER)
        else curve <= best + NEAR * abs(best)
    )
    return int(is_near.argmax()) + 1 if is_near.any() else None
