"""A file's cells, by the reader for its format."""

from collections.abc import Mapping
from pathlib import Path

from fedapp.errors import FedappError
from fedapp.settings import Reading
from fedapp.tables.reading.cells import Cells
from fedapp.tables.reading.delimited import read_delimited
from fedapp.tables.reading.sources import COMPRESSED, source_of
from fedapp.tables.reading.totals import drop_totals
from fedapp.tables.reading.typed_files import PARQUET, STATISTICAL, read_parquet, read_statistical
from fedapp.tables.reading.workbooks import WORKBOOKS, read_workbook
from fedapp.tables.schema import Kind

NOT_CSV = {*WORKBOOKS, *COMPRESSED, *PARQUET, *STATISTICAL, ".tsv"}


def read_cells(path: Path, reading: Reading, kinds: Mapping[str, Kind] = {}) -> Cells:
    """`kinds` are those of a stored model's columns, which also tell the right sheet."""
    if not path.is_file():
        raise FedappError(f"There is no file {path}.")
    try:
        source = source_of(path, reading.sheet)
        if source.suffix in PARQUET:
            cells = read_parquet(source)
        elif source.suffix in STATISTICAL:
            cells = read_statistical(source, reading, kinds)
        elif source.suffix in WORKBOOKS:
            cells = read_workbook(source, reading, kinds)
        else:
            cells = read_delimited(source, reading)
    except (FedappError, MemoryError):
        raise
    except Exception as error:  # each format's library has failures of its own
        raise FedappError(
            f"{path} cannot be read as a table ({error}). Check that its ending fits its format, "
            "or save it as CSV."
        ) from None
    if not (cells.columns and len(cells.columns[0])):
        raise FedappError(f"{path} has a header but no rows.")
    drop_totals(cells)
    return cells
