"""Formats whose columns have names and types: Parquet, and those of Stata, SPSS and SAS."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa

from fedapp.errors import listed
from fedapp.settings import Reading
from fedapp.tables.limits import check_expansion, check_size
from fedapp.tables.reading.cells import Cells, frame_cells, text_or_numbers
from fedapp.tables.reading.columns import replacements
from fedapp.tables.reading.layout import distinct_names, is_blank
from fedapp.tables.reading.sources import Source
from fedapp.tables.schema import Kind
from fedapp.tables.spellings import key, value_key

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
        file = ParquetFile(content)
        parts = []
        text_bytes = 0
        check_size(source.path, file.metadata.num_rows, file.metadata.num_columns)
        for batch in file.iter_batches(batch_size=1 << 13):
            parts.append([text_or_numbers(column) for column in batch.columns])
            text_bytes += sum(part.nbytes for part in parts[-1] if pa.types.is_string(part.type))
            check_expansion(source.path, text_bytes)
    columns = [pa.chunked_array(column) for column in zip(*parts, strict=True)]
    return Cells(str(source.path), file.schema_arrow.names, columns)


def read_statistical(source: Source, reading: Reading, kinds: Mapping[str, Kind]) -> Cells:
    """Values that are declared missing are missing."""
    import pyreadstat

    read = getattr(pyreadstat, f"read_{STATISTICAL[source.suffix]}")
    with source.whole() as content:
        _, about = read(content, metadataonly=True)
        check_size(source.path, about.number_rows or 0, about.number_columns)
        content.seek(0)
        frame, about = read(content)
    notes = []
    wanted = {key(name): kind for name, kind in kinds.items()}
    wanted |= dict.fromkeys(map(key, reading.numeric), "number")
    names = distinct_names(Cells(str(source.path), list(frame), []), reading)
    for stored, name in zip(frame, names, strict=True):
        if labels := about.variable_value_labels.get(stored):
            recoded = replacements(reading, name)
            frame[stored], kept = _labelled(frame[stored], labels, recoded, wanted.get(key(name)))
            if kept:
                notes.append(
                    f"In {source.path}, {name!r} is read as numbers, though {listed(kept, 3)}. If "
                    f"that is no quantity, add --recode '{name}:VALUE='."
                )
    return replace(frame_cells(frame, str(source.path)), is_file=True, notes=notes)


def _labelled(
    values: pd.Series, labels: dict[Any, str], recoded: Container[str], kind: Kind | None
) -> tuple[pd.Series, list[str]]:
    """As its labels if most values have one, and else as a scale with a few labelled points,
    which are returned too. A value that the settings replace stays as it is stored."""
    codes = [code for code in values.dropna().unique() if value_key(str(code)) not in recoded]
    labels = {code: labels[code] for code in codes if code in labels}
    if kind == "category" or (kind != "number" and len(labels) > len(codes) / 2):
        return values.astype(object).replace(labels), []
    gone = {c: t for c, t in labels.items() if is_blank(t) or value_key(t) in recoded}
    kept = [f"{value_key(str(c))} means {t!r}" for c, t in labels.items() if c not in gone]
    return values.mask(values.isin(gone)), [] if kind else kept
