"""A file's cells under their headers, before any meaning is given to them."""

from dataclasses import dataclass, field

import pandas as pd
import pyarrow as pa


@dataclass
class Cells:
    """Columns of text, or of numbers where the format has types."""

    source: str
    names: list[str]
    columns: list[pa.ChunkedArray]
    delimiter: str = ""
    is_file: bool = True
    notes: list[str] = field(default_factory=list)  # on how it was read; they stay at the site

    def append(self, name: str, column: pa.ChunkedArray) -> None:
        self.names.append(name)
        self.columns.append(column)


def frame_cells(frame: pd.DataFrame, source: str) -> Cells:
    def column(values: pd.Series) -> pa.ChunkedArray:
        typed = values.dtype.kind in "iuf"
        return text_or_numbers(
            pa.chunked_array(pa.array(values if typed else values.astype("string")))
        )

    columns = [column(values) for _, values in frame.items()]
    return Cells(source, [str(name) for name in frame], columns, is_file=False)


def text_or_numbers(column: pa.ChunkedArray) -> pa.ChunkedArray:
    is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    return column if is_number else column.cast(pa.string())
