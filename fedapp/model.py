"""A trained model, which scores raw rows."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from threadpoolctl import threadpool_limits

from fedapp import files
from fedapp.arrays import Array
from fedapp.errors import FedappError
from fedapp.federation import run_folder
from fedapp.learning.layers import Layers
from fedapp.settings import Reading
from fedapp.tables.cells import COMPRESSED, WORKBOOKS, Cells, frame_cells, key, read_cells
from fedapp.tables.encoding import Encoder, recode
from fedapp.tables.export import csv_bytes
from fedapp.tables.reading import unlabelled_table
from fedapp.tables.schema import Schema
from fedapp.tables.table import Table

if TYPE_CHECKING:
    from fedapp.learning.mlp import MLP

BLOCK_ROWS = 20_000


@dataclass(frozen=True)
class Model:
    schema: Schema
    layers: Layers
    reading: Reading

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        schema, layers, settings = run_folder.load(Path(folder))
        return cls(schema, layers, settings.part(Reading))

    @property
    def classes(self) -> list[str]:
        return list(self.schema.classes)

    def predict_proba(self, rows: pd.DataFrame | str | Path) -> Array:
        """One row for each of `rows`, a DataFrame or a file, and one column for each class."""
        return self.score(self._cells(rows))

    def predict(self, rows: pd.DataFrame | str | Path) -> Array:
        predicted: Array = np.array(self.classes, object)[self.predict_proba(rows).argmax(axis=1)]
        return predicted

    def to_torch(self) -> "MLP":
        """A copy of the network as a torch module in evaluation mode. It takes encoded inputs."""
        from fedapp.learning.mlp import MLP

        return MLP(copy.copy(self.layers)).eval()

    def reading_with(self, **changes: Any) -> Self:
        """Lists of corrections add to the run's. Any other setting replaces it."""
        for name in changes.keys() & {"rename", "recode", "missing", "numeric"}:
            changes[name] = getattr(self.reading, name) + changes[name]
        return replace(self, reading=replace(self.reading, **changes))

    def score(self, cells: Cells) -> Array:
        table, _ = unlabelled_table(cells, self.reading, self.schema.kinds)
        return self._probabilities(table)

    def _probabilities(self, table: Table) -> Array:
        encoder = Encoder(self.schema)

        def block(rows: Array) -> Array:
            return np.exp(self.layers.log_probabilities(encoder.encode(table, rows)))

        if table.rows <= BLOCK_ROWS:
            return block(np.arange(table.rows))
        # NumPy works outside the interpreter's lock, and whole blocks keep the cores busiest.
        blocks = np.array_split(np.arange(table.rows), table.rows // BLOCK_ROWS + 1)
        with threadpool_limits(1), ThreadPoolExecutor(pa.cpu_count()) as pool:
            return np.concatenate(list(pool.map(block, blocks)))

    def _unseen(self, table: Table) -> dict[str, int]:
        texts, rows = {key(name): text for name, text in table.texts.items()}, np.arange(table.rows)
        counts = {
            category.name: int((recode(texts[key(category.name)], rows, category.values) < 0).sum())
            for category in self.schema.categories
        }
        return {name: count for name, count in counts.items() if count}

    def write_predictions(
        self, source: Path, target: Path, id_column: str = ""
    ) -> tuple[int, dict[str, int]]:
        """Returns the number of rows and, by column, how many have a value that the model lacks."""
        if target.suffix.lower() in WORKBOOKS | COMPRESSED | {".parquet", ".tsv"}:
            raise FedappError(
                f"Predictions are written as CSV, so {target} would mislead. End it in .csv."
            )
        cells = read_cells(source, self.reading)
        table, ids = unlabelled_table(cells, self.reading, self.schema.kinds, id_column)
        probabilities = self._probabilities(table)
        columns = {} if ids is None else {id_column: ids}
        columns["prediction"] = pa.array(self.classes).take(probabilities.argmax(axis=1))
        for name, column in zip(self.classes, probabilities.T.astype(np.float32), strict=True):
            columns[f"probability_{name}"] = column
        files.write(target, csv_bytes(columns))
        return table.rows, self._unseen(table)

    def _cells(self, rows: pd.DataFrame | str | Path) -> Cells:
        if isinstance(rows, pd.DataFrame):
            return frame_cells(rows, "The DataFrame")
        if not isinstance(rows, str | os.PathLike):
            raise FedappError("The model knows columns by name, so give it a DataFrame or a file.")
        return read_cells(Path(rows), self.reading)
