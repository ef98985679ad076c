"""`fedapp simulate` as a function."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from fedapp.api.model import Model, load
from fedapp.engines import simulation
from fedapp.errors import FedappError
from fedapp.settings import read_toml
from fedapp.tables.cells import frame_cells
from fedapp.tables.datasets import settings_for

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
    values = read_toml(config) if config else {}
    values |= {name.replace("_", "-"): value for name, value in settings.items()}
    cells = None
    if isinstance(data, pd.DataFrame):
        if more or values.get("engine", "local") != "local":
            raise FedappError("Give one DataFrame, with site_column if need be, on engine local.")
        cells, values["data"] = frame_cells(data, "The DataFrame"), "DataFrame"
    elif sources := [*([data] if isinstance(data, str | os.PathLike) else data), *more]:
        values["data"] = sources
    return load(simulation.simulate(settings_for(values), lambda _: None, cells))
