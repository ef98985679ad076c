"""A trained model, which scores raw rows."""

import os
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from fedapp import files
from fedapp.arrays import Array
from fedapp.errors import FedappError, FedappWarning, suggestion
from fedapp.learning.blend import Blend
from fedapp.learning.cores import computing, spread
from fedapp.learning.tasks import task_of
from fedapp.runs import folder as run_folder
from fedapp.runs import storing
from fedapp.settings import Reading, Settings
from fedapp.tables.encoding import Encoder
from fedapp.tables.export import csv_bytes
from fedapp.tables.misfit import misfit_rows
from fedapp.tables.reading.cells import Cells, frame_cells
from fedapp.tables.reading.files import NOT_CSV, read_cells
from fedapp.tables.reading.tables import unlabelled_table
from fedapp.tables.schema import Schema
from fedapp.tables.spellings import key
from fedapp.tables.table import Table

BLOCK_ROWS = 20_000
NO_OFFSETS = (
    "A real site keeps its offset in its own copy of the run. There is none under differential "
    "privacy, or with a skewed partition."
)
NewRows = pd.DataFrame | str | Path


@dataclass(frozen=True)
class Model:
    """Its methods take a DataFrame or a file's path, and find the columns by their names."""

    blend: Blend
    weights: Array
    reading: Reading
    folder: Path | None = None
    offsets: dict[str, list[float]] = field(default_factory=dict)

    @property
    def schema(self) -> Schema:
        return self.blend.task.schema

    @property
    def classes(self) -> list[str]:
        return list(self.schema.classes)

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of the run's `metrics.json`."""
        assert self.folder
        return run_folder.load_metrics(self.folder)

    def predict(self, rows: NewRows) -> Array:
        """Each row's class, number or risk, as the task has it. The shape is [rows]."""
        columns = self.blend.task.columns(self.score(self._cells(rows)))
        return np.asarray(next(iter(columns.values())))

    def predict_proba(self, rows: NewRows) -> Array:
        """The chance of each of `classes`. The shape is [rows, classes]."""
        predictions = self.score(self._cells(rows))
        if "probabilities" not in predictions:
            raise FedappError(f"This model is for {self.schema.task}. Use predict_table.")
        return predictions["probabilities"]

    def predict_table(self, rows: NewRows) -> pd.DataFrame:
        """The columns that `fedapp predict` writes, under the DataFrame's own index."""
        index = rows.index if isinstance(rows, pd.DataFrame) else None
        return pd.DataFrame(self.blend.task.columns(self.score(self._cells(rows))), index)

    def to_torch(self) -> torch.nn.Module:
        """A copy of the model, from encoded inputs, [rows, inputs], to [rows, outputs]."""
        blend, weights = self.blend.used(self.weights)
        return blend.module(weights).eval()

    def at_site(self, site: str) -> Self:
        """The model as adapted to one of the sites that trained it."""
        offset = self.offsets.get(site) or {key(n): own for n, own in self.offsets.items()}.get(
            key(site)
        )
        if not offset:
            hint = suggestion(site, self.offsets) if self.offsets else NO_OFFSETS
            raise FedappError(f"This model has not been adapted to a site {site!r}. {hint}")
        weights = self.blend.shifted(self.weights, np.array(offset))
        return replace(self, weights=weights, offsets={})

    def with_threshold(self, risk: float | str) -> Self:
        """A model of two classes that predicts the positive one from this risk up."""
        if (settings := Settings(threshold=str(risk))).chooses_threshold:
            raise FedappError("A target needs validation rows. Here, give --threshold as a risk.")
        task = task_of(self.blend.task.with_rule(settings))
        return replace(
            self, blend=Blend(tuple(replace(own, task=task) for own in self.blend.learners))
        )

    def reading_with(self, **changes: Any) -> Self:
        """Lists of corrections add to the run's. Any other setting replaces it."""
        return replace(self, reading=self.reading.corrected(**changes))

    def score(self, cells: Cells) -> dict[str, Array]:
        table, _ = unlabelled_table(cells, self.reading, self.schema.kinds)
        for note in (*table.notes, *misfit_rows(table, self.schema)):
            warnings.warn(note, FedappWarning, stacklevel=3)
        return self._predictions(table)

    def write_predictions(
        self, source: Path, target: Path, id_column: str = ""
    ) -> tuple[int, list[str]]:
        """Returns the number of rows, and what their user should know."""
        if target.suffix.lower() in NOT_CSV:
            raise FedappError(
                f"Predictions are written as CSV, so {target} would mislead. End it in .csv."
            )
        cells = read_cells(source, self.reading, self.schema.kinds)
        table, ids = unlabelled_table(cells, self.reading, self.schema.kinds, id_column)
        columns = {} if ids is None else {id_column: ids}
        notes = [*table.notes, *misfit_rows(table, self.schema)]
        task = self.blend.task
        predictions = self._predictions(table)
        files.write(target, csv_bytes(columns | task.columns(predictions)))
        return table.rows, [*notes, *task.prediction_caveats(predictions)]

    def _predictions(self, table: Table) -> dict[str, Array]:
        encoder = Encoder(self.schema)
        blend = self.blend

        def block(rows: Array) -> dict[str, torch.Tensor]:
            return blend.task.predictions(blend.outputs(self.weights, encoder.encode(table, rows)))

        with computing():
            blocks = np.array_split(np.arange(table.rows), table.rows // BLOCK_ROWS + 1)
            parts = list(spread(block, blocks))
        return {name: np.concatenate([part[name].numpy() for part in parts]) for name in parts[0]}

    def _cells(self, rows: NewRows) -> Cells:
        if isinstance(rows, pd.DataFrame):
            return frame_cells(rows, "The DataFrame")
        if not isinstance(rows, str | os.PathLike):
            raise FedappError("The model knows columns by name, so give it a DataFrame or a file.")
        return read_cells(Path(rows), self.reading, self.schema.kinds)


def load(run: str | Path) -> Model:
    """The model in a run folder."""
    stored = storing.load(Path(run))
    folder = Path(run).absolute()
    return Model(
        stored.blend, stored.weights, stored.settings.part(Reading), folder, stored.offsets
    )
