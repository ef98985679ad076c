"""A study file, and the runs that it stands for."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedapp.errors import FedappError
from fedapp.federation.server.strategy import check_strategy
from fedapp.settings import Settings, read_toml
from fedapp.tables.datasets import settings_for

MOST_RUNS = 100_000


@dataclass(frozen=True)
class Trial:
    point: dict[str, Any]  # its value for each key of the grid
    settings: Settings


def read_study(path: Path, flags: Mapping[str, Any]) -> list[Trial]:
    """From weakest to strongest: `config`, the top level, `when`, `grid`, and the flags."""
    shared = read_toml(path)
    grid, when = shared.pop("grid", {}), shared.pop("when", {})
    if not (isinstance(grid, dict) and all(isinstance(v, list) and v for v in grid.values())):
        raise FedappError(f"Each key under [grid] in {path} needs a list of values.")
    if not _is_nested(when, 3):
        raise FedappError(f"Write each exception in {path} as a table [when.SETTING.VALUE].")
    Settings.parse({key: "" for key in when if key != "config"})
    grid = {key: values for key, values in grid.items() if key not in flags}
    if math.prod(map(len, grid.values())) > MOST_RUNS:
        raise FedappError(f"{path} has more than {MOST_RUNS:,} runs, the limit. Divide it.")
    trials = {}
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        stated = shared | point | dict(flags)
        base = read_toml(path.parent / stated["config"]) if stated.get("config") else {}
        merged = base | shared
        for key, cases in when.items():
            merged |= cases.get(label((base | stated).get(key)), {})
        merged |= point | dict(flags)
        merged.setdefault("split-seed", merged.get("seed", 0))  # each seed is another split
        settings = settings_for({key: value for key, value in merged.items() if key != "config"})
        check_strategy(settings)
        if settings.start_from or settings.hold_out_each or settings.by:
            raise FedappError(
                "A study has no use for start-from, hold-out-each or by. Use `fedapp simulate`."
            )
        trials[settings] = Trial({key: label(value) for key, value in point.items()}, settings)
    return list(trials.values())


def label(value: Any) -> str:
    """A value as a study file spells it.

    >>> label([64, 32]), label(True)
    ('64,32', 'true')
    """
    if isinstance(value, list):
        return ",".join(map(label, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _is_nested(table: Any, depth: int) -> bool:
    return not depth or (
        isinstance(table, dict) and all(_is_nested(v, depth - 1) for v in table.values())
    )
