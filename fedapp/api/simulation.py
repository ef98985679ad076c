"""`fedapp simulate` and `fedapp evaluate` as functions."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from fedapp.api.model import Model, load
from fedapp.engines import evaluation, simulation
from fedapp.errors import FedappError
from fedapp.runs.folder import load_metrics
from fedapp.settings import read_toml
from fedapp.tables.datasets import settings_for
from fedapp.tables.reading.cells import Cells, frame_cells

Source = str | os.PathLike[str]


def simulate(
    data: Source | Sequence[Source] | pd.DataFrame = (),
    *more: Source,
    config: str | Path | None = None,
    **settings: Any,
) -> Model:
    """Train a federation on this machine, write its run folder, and return its model.

    Parameters
    ----------
    data, more
        A named dataset, a file or DataFrame to split up, or one file for each site.
    config
        A TOML file of settings.
    settings
        Any flag of `fedapp simulate`, with underscores for hyphens. They override `config`.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     model = simulate("wdbc", clients=8, cycles=10, baselines=False, out=f"{folder}/run")
    ...     model.metrics["test"]["federated"]["auc"] > 0.95
    True
    """
    values, cells = _values(data, more, config, settings)
    return load(simulation.simulate(settings_for(values), lambda _: None, cells))


def evaluate(
    run: Source,
    data: Source | Sequence[Source] | pd.DataFrame,
    *more: Source,
    out: Source,
    **settings: Any,
) -> dict[str, Any]:
    """Score a stored model on labelled rows, write a report, and return its `metrics.json`.

    Parameters
    ----------
    run
        A run folder.
    data, more
        A DataFrame, or one file for each site.
    out
        The folder to write.
    settings
        Any flag of `fedapp evaluate` for files, with underscores for hyphens.
    """
    values, cells = _values(data, more, None, settings | {"start_from": run, "out": out})
    evaluation.evaluate(settings_for(values), lambda _: None, cells)
    return load_metrics(Path(out))


def _values(
    data: Any, more: Sequence[Source], config: str | Path | None, settings: dict[str, Any]
) -> tuple[dict[str, Any], Cells | None]:
    values = read_toml(config) if config else {}
    values |= {name.replace("_", "-"): value for name, value in settings.items()}
    cells = None
    if isinstance(data, pd.DataFrame):
        if more or values.get("engine", "local") != "local":
            raise FedappError("Give one DataFrame, with site_column if need be, on engine local.")
        cells = frame_cells(data, "The DataFrame")
        values["data"] = "DataFrame"
    elif sources := [*([data] if isinstance(data, str | os.PathLike) else data), *more]:
        values["data"] = sources
    return values, cells
