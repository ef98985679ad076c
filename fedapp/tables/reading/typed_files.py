"""Formats whose columns have names and types: Parquet, and those of Stata, SPSS and SAS."""

from dataclasses import replace

import pyarrow as pa

from fedapp.tables.limits import check_expansion, check_size
from fedapp.tables.reading.cells import Cells, frame_cells, text_or_numbers
from fedapp.tables.reading.sources import Source

PARQUET = {".parquet", ".pq"}
STATISTICAL = {
    ".dta": "dta",
    ".sav": "sav",
    ".zsav": "sav",
    ".sas7bdat": "sas7bdat",
    ".xpt": "xport",
}


def read_parquet(source: Source) -> Cells:
    from pyarrow.parquet import ParquetFile

    with source.whole() as content:
        file, parts, text_bytes = ParquetFile(content), [], 0
        check_size(source.path, file.metadata.num_rows, file.metadata.num_columns)
        for batch in file.iter_batches(batch_size=1 << 13):
            parts.append([text_or_numbers(column) for column in batch.columns])
            text_bytes += sum(part.nbytes for part in parts[-1] if pa.types.is_string(part.type))
            check_expansion(source.path, text_bytes)
    columns = [pa.chunked_array(column) for column in zip(*parts, strict=True)]
    return Cells(str(source.path), file.schema_arrow.names, columns)


def read_statistical(source: Source) -> Cells:
    """A value with a label is read as that label. Those that are declared missing are missing."""
    import pyreadstat

    read = getattr(pyreadstat, f"read_{STATISTICAL[source.suffix]}")
    with source.whole() as content:
        _, about = read(content, metadataonly=True)
        check_size(source.path, about.number_rows or 0, about.number_columns)
        content.seek(0)
        frame, about = read(content)
    for name, labels in about.variable_value_labels.items():
        if frame[name].isin(labels).any():
            frame[name] = frame[name].astype(object).replace(labels)
    return replace(frame_cells(frame, str(source.path)), is_file=True)
