"""A study's `report.html`, with the paper's three kinds of figure."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fedapp.reports.charts import Chart, Line
from fedapp.reports.pages import render
from fedapp.studies.results import Cell, Result, cells, grouped, ranking

NEAR = 0.01  # a curve has reached the baseline when it comes this close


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

    lines = [
        by_sites(name, group, lambda c: c.mean("accuracy")) for name, group in strategies.items()
    ]
    lines.append(by_sites("pooled", first, lambda c: c.mean("pooled-accuracy"), True))
    lines.append(by_sites("each site alone", first, lambda c: c.mean("alone-accuracy"), True))
    yield Chart("Accuracy by number of sites", "sites", "test accuracy", lines, counts, True)
    lines = [by_sites(name, group, _cycles_to_baseline) for name, group in strategies.items()]
    title = "Cycles to come within a point of pooled training (no mark: never)"
    yield Chart(title, "sites", "cycles", lines, counts)
    for name, group in strategies.items():
        lines = [
            Line(f"{c.point['clients']} sites", list(enumerate(_mean_curve(c), 1))) for c in group
        ]
        yield Chart(
            f"{name}: accuracy by cycle", "cycle", "validation accuracy", lines, is_percent=True
        )


def _mean_curve(cell: Cell) -> list[float]:
    """A run that stopped early stays at its last value."""
    curves = [run.curve for run in cell.runs if run.curve]
    length = max(map(len, curves), default=0)
    padded = [np.pad(curve, (0, length - len(curve)), "edge") for curve in curves]
    return list(np.mean(padded, axis=0)) if curves else []


def _cycles_to_baseline(cell: Cell) -> int | None:
    baseline = cell.mean("pooled-best-validation-accuracy")
    curve = _mean_curve(cell) if baseline else []
    return next((c for c, value in enumerate(curve, 1) if value >= (baseline or 0) - NEAR), None)
