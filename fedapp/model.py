"""A trained model, which scores raw rows."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from fedapp import files
from fedapp.arrays import Array
from fedapp.federation import run_folder
from fedapp.learning.layers import Layers
from fedapp.settings import Reading
from fedapp.tables.cells import Cells, frame_cells, read_cells
from fedapp.tables.encoding import Encoder
from fedapp.tables.export import csv_bytes
from fedapp.tables.reading import unlabelled_table
from fedapp.tables.schema import Schema

if TYPE_CHECKING:
    from fedapp.learning.mlp import MLP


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
        return self.score(self._cells(rows))[0]

    def predict(self, rows: pd.DataFrame | str | Path) -> Array:
        predicted: Array = np.array(self.classes, object)[self.predict_proba(rows).argmax(axis=1)]
        return predicted

    def to_torch(self) -> "MLP":
        """The network as a torch module in evaluation mode. It takes encoded inputs."""
        from fedapp.learning.mlp import MLP

        return MLP(self.layers).eval()

    def reading_with(self, **changes: Any) -> Self:
        return replace(self, reading=replace(self.reading, **changes))

    def score(self, cells: Cells, carried: str = "") -> tuple[Array, pa.ChunkedArray | None]:
        table, kept = unlabelled_table(cells, self.reading, self.schema.kinds, carried)
        features = Encoder(self.schema).encode(table, np.arange(table.rows))
        return np.exp(self.layers.log_probabilities(features)), kept

    def write_predictions(self, source: Path, target: Path, id_column: str = "") -> int:
        probabilities, ids = self.score(read_cells(source, self.reading), id_column)
        columns = {} if ids is None else {id_column: ids}
        columns["prediction"] = pa.array(self.classes).take(probabilities.argmax(axis=1))
        for name, column in zip(self.classes, probabilities.T.astype(np.float32), strict=True):
            columns[f"probability_{name}"] = column
        files.write(target, csv_bytes(columns))
        return len(probabilities)

    def _cells(self, rows: pd.DataFrame | str | Path) -> Cells:
        if isinstance(rows, pd.DataFrame):
            return frame_cells(rows, "The DataFrame")
        return read_cells(Path(rows), self.reading)
