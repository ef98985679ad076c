"""A study's runs as one tidy table, and as means over the seeds."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from fedapp.runs.progress import metric_name, metric_text
from fedapp.studies.grid import Trial
from fedapp.studies.workers import Outcome
from fedapp.tables.export import csv_bytes

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")
# These say what the problem is. The grid's other keys are choices, to be ranked for each problem.
PROBLEM = (
    "data",
    "label",
    "task",
    "time",
    "partition",
    "clients",
    "shards-per-client",
    "dirichlet-alpha",
    "dp-epsilon",
)
HIGHER_IS_BETTER = ("accuracy",)  # among the metrics that validation follows


@dataclass(frozen=True)
class Result:
    point: dict[str, Any]
    figures: dict[str, float | None]
    curve: list[float]  # of `followed`, by cycle
    error: str = ""
    followed: str = "loss"  # the task's first validation metric
    headline: str = "loss"  # the same on test rows or, if that is the loss, the task's headline

    @classmethod
    def of(cls, trial: Trial, outcome: Outcome) -> Self:
        flat = trial.settings.flat()
        point = {key: flat[key] for key in ("data", "partition", "clients", "strategy")}
        point |= trial.point | {"seed": flat["seed"]}
        if isinstance(outcome, str):
            return cls(point, {}, [], outcome)
        history, tested = outcome["history"], outcome["test"]
        keys = [key for key in tested["federated"] if key != "rows"]
        followed = list(history[0])[1] if history else "validation-loss"
        figures = {"cycles-run": len(history), "chosen-cycle": outcome["chosen-cycle"]}
        chosen = history[outcome["chosen-cycle"] - 1] if history else {}
        figures |= {key: value for key, value in chosen.items() if key != "cycle"}
        for way, prefix in (("federated", ""), ("pooled", "pooled-"), ("alone", "alone-")):
            figures |= {prefix + key: tested.get(way, {}).get(key) for key in keys}
        for name in ("auc", "true-positive-rate"):
            figures[f"audit-{name}"] = outcome["audit"] and outcome["audit"][name]["value"]
        best = max if followed.endswith(HIGHER_IS_BETTER) else min
        pooled = _curve(outcome["pooled-history"], followed)
        figures[f"pooled-best-{followed}"] = best(pooled, default=None)
        point |= {"clients": outcome["sites"]}
        same = followed.removeprefix("validation-")
        headline = same if same != "loss" else keys[0]
        return cls(point, figures, _curve(history, followed), "", followed, headline)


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
        if not (values := self.values(name)):
            return "-"
        parts = [statistics.fmean(values), *([statistics.stdev(values)] if values[1:] else [])]
        return " ± ".join(metric_text(name, part).removesuffix("%") for part in parts)

    def shortfall(self) -> tuple[float, float]:
        """On validation rows, with the loss to break ties. Less is better."""
        followed = self.runs[0].followed
        sign = -1 if followed.endswith(HIGHER_IS_BETTER) else 1
        return sign * (self.mean(followed) or 0), self.mean("validation-loss") or 0

    def columns(self) -> dict[str, str]:
        followed, headline = self.runs[0].followed, self.runs[0].headline
        return {
            followed: f"validation {metric_name(followed.removeprefix('validation-'))}",
            headline: f"test {metric_name(headline)}",
            f"pooled-{headline}": "pooled",
            f"alone-{headline}": "alone",
            **({"auc": "test AUC"} if "auc" in self.runs[0].figures else {}),
            "audit-auc": "audit AUC",
        }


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
    order of their validation scores."""
    every = cells(results)
    keys = [key for key in results[0].point if key != "seed"]
    keys = [k for k in keys if k == "strategy" or len({c.point[k] for c in every}) > 1]
    keys.sort(key=lambda key: key not in PROBLEM)
    columns = {key: title for cell in every for key, title in cell.columns().items()}
    rows = []
    for rivals in grouped(every, lambda c: tuple(c.point.get(key) for key in PROBLEM)).values():
        for rank, cell in enumerate(sorted(rivals, key=Cell.shortfall), 1):
            place = str(rank) if cell.values("validation-loss") else "-"
            figures = [place, str(len(cell.runs)), *map(cell.text, columns)]
            rows.append([*(str(cell.point[key]) for key in keys), *figures])
    return [*keys, "rank", "seeds", *columns.values()], rows, len(keys)


def tidy_csv(results: Sequence[Result]) -> memoryview:
    rows = [result.point | result.figures | {"error": result.error} for result in results]
    names = [
        name for name in dict.fromkeys(name for row in rows for name in row) if name != "error"
    ]
    columns = {name: [row.get(name) for row in rows] for name in [*names, "error"]}
    return csv_bytes(columns | {key: [str(row[key]) for row in rows] for key in results[0].point})


def _curve(history: list[dict[str, Any]], key: str) -> list[float]:
    return [step[key] for step in history if step[key] is not None]
