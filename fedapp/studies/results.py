"""A study's runs as one tidy table, and as means over the seeds."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from fedapp.reports.console import METRICS
from fedapp.studies.grid import Trial
from fedapp.studies.workers import Outcome
from fedapp.tables.export import csv_bytes

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")
# These say what the problem is. The grid's other keys are choices, to be ranked for each problem.
PROBLEM = ("data", "partition", "clients", "shards-per-client", "dirichlet-alpha", "dp-epsilon")
COLUMNS = {
    "validation-accuracy": "validation",
    "accuracy": "test",
    "pooled-accuracy": "pooled",
    "alone-accuracy": "alone",
    "auc": "test AUC",
    "audit-auc": "audit AUC",
}


@dataclass(frozen=True)
class Result:
    point: dict[str, Any]
    figures: dict[str, float | None]
    curve: list[float]  # validation accuracy by cycle
    error: str = ""

    @classmethod
    def of(cls, trial: Trial, outcome: Outcome) -> Self:
        flat = trial.settings.flat()
        point = {key: flat[key] for key in ("data", "partition", "clients", "strategy")}
        point |= trial.point | {"seed": flat["seed"]}
        if isinstance(outcome, str):
            return cls(point, {}, [], outcome)
        history, pooled = outcome["history"], _accuracies(outcome["pooled-history"])
        figures = {"cycles-run": len(history), "chosen-cycle": outcome["chosen-cycle"]}
        figures |= {k: v for k, v in history[outcome["chosen-cycle"] - 1].items() if k != "cycle"}
        for way, prefix in (("federated", ""), ("pooled", "pooled-"), ("alone", "alone-")):
            figures |= {prefix + name: outcome["test"].get(way, {}).get(name) for name in METRICS}
        for name in ("auc", "true-positive-rate"):
            figures[f"audit-{name}"] = outcome["audit"] and outcome["audit"][name]["value"]
        figures["pooled-best-validation-accuracy"] = max(pooled, default=None)
        return cls(point | {"clients": outcome["sites"]}, figures, _accuracies(history))


@dataclass(frozen=True)
class Cell:
    """The finished runs that differ in their seed alone."""

    point: dict[str, Any]
    runs: list[Result]

    def values(self, name: str) -> list[float]:
        return [value for run in self.runs if (value := run.figures.get(name)) is not None]

    def mean(self, name: str) -> float | None:
        return statistics.fmean(values) if (values := self.values(name)) else None

    def text(self, name: str) -> str:
        """Mean ± standard deviation, with accuracies in per cent."""
        scale, digits = (100, 1) if name.endswith("accuracy") else (1, 3)
        if not (values := [value * scale for value in self.values(name)]):
            return "-"
        spread = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
        return f"{statistics.fmean(values):.{digits}f}{spread}"


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def cells(results: Iterable[Result]) -> list[Cell]:
    finished = (result for result in results if not result.error)
    groups = grouped(finished, lambda r: tuple((k, v) for k, v in r.point.items() if k != "seed"))
    return [Cell(dict(point), runs) for point, runs in groups.items()]


def ranking(results: Sequence[Result]) -> tuple[list[str], list[list[str]], int]:
    """A header, its rows, and how many columns are settings. Each problem's choices are in the
    order of their validation accuracy, and then their validation loss."""
    every = cells(results)
    keys = [key for key in results[0].point if key != "seed"]
    keys = [k for k in keys if k == "strategy" or len({c.point[k] for c in every}) > 1]
    keys.sort(key=lambda key: key not in PROBLEM)
    rows = []
    for rivals in grouped(every, lambda c: tuple(c.point.get(key) for key in PROBLEM)).values():
        rivals.sort(
            key=lambda c: (-(c.mean("validation-accuracy") or 0), c.mean("validation-loss") or 0)
        )
        for rank, cell in enumerate(rivals, 1):
            place = str(rank) if cell.values("validation-accuracy") else "-"
            figures = [place, str(len(cell.runs)), *map(cell.text, COLUMNS)]
            rows.append([*(str(cell.point[key]) for key in keys), *figures])
    return [*keys, "rank", "seeds", *COLUMNS.values()], rows, len(keys)


def tidy_csv(results: Sequence[Result]) -> memoryview:
    rows = [result.point | result.figures | {"error": result.error} for result in results]
    names = [
        name for name in dict.fromkeys(name for row in rows for name in row) if name != "error"
    ]
    columns = {name: [row.get(name) for row in rows] for name in [*names, "error"]}
    return csv_bytes(columns | {key: [str(row[key]) for row in rows] for key in results[0].point})


def _accuracies(history: list[dict[str, Any]]) -> list[float]:
    return [
        step["validation-accuracy"] for step in history if step["validation-accuracy"] is not None
    ]
