"""A file's cells under their headers, before any meaning is given to them."""

import csv
import io
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from fedapp.errors import FedappError, listed, suggestion
from fedapp.settings import Reading
from fedapp.tables.limits import LIMITS, check_expansion, check_limit, check_size
from fedapp.tables.sheets import check_extent

WORKBOOKS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
COMPRESSED = {".gz", ".bz2", ".xz", ".zip"}
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
HEAD_ROWS = 50
BLOCK_BYTES = 1 << 22


@dataclass
class Cells:
    """Columns of text, or of numbers where the format has types."""

    source: str
    names: list[str]
    columns: list[pa.ChunkedArray]
    delimiter: str = ""
    is_file: bool = True

    def append(self, name: str, column: pa.ChunkedArray) -> None:
        self.names.append(name)
        self.columns.append(column)


@lru_cache(maxsize=1 << 15)
def key(text: str) -> str:
    """What two spellings of a header or category have in common.

    >>> key(" Blood  Group ") == key("BLOOD GROUP")
    True
    """
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def stem(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() in COMPRESSED else path.stem


def read_cells(path: Path, reading: Reading) -> Cells:
    if not path.is_file():
        raise FedappError(f"There is no file {path}.")
    try:
        if path.suffix.lower() in WORKBOOKS:
            return _read_workbook(path, reading)
        if path.suffix.lower() in {".parquet", ".pq"}:
            return _read_parquet(path)
        return _read_delimited(path, reading)
    except (FedappError, MemoryError):
        raise
    except Exception as error:  # each format's library has failures of its own
        raise FedappError(
            f"{path} cannot be read as a table ({error}). Save it as CSV, Excel or Parquet."
        ) from None


def frame_cells(frame: pd.DataFrame, source: str) -> Cells:
    def column(values: pd.Series) -> pa.ChunkedArray:
        typed = values.dtype.kind in "iuf"
        return _plain(pa.chunked_array(pa.array(values if typed else values.astype("string"))))

    columns = [column(values) for _, values in frame.items()]
    return Cells(source, [str(name) for name in frame], columns, is_file=False)


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    return column if is_number else column.cast(pa.string())


def _read_parquet(path: Path) -> Cells:
    file = pa.parquet.ParquetFile(path)
    check_size(path, file.metadata.num_rows, file.metadata.num_columns)
    parts, text_bytes = [], 0
    for batch in file.iter_batches(batch_size=1 << 13):
        parts.append([_plain(column) for column in batch.columns])
        text_bytes += sum(part.nbytes for part in parts[-1] if pa.types.is_string(part.type))
        check_expansion(path, text_bytes)
    if not parts:
        raise FedappError(f"{path} has a header but no rows.")
    columns = [pa.chunked_array(column) for column in zip(*parts, strict=True)]
    return Cells(str(path), file.schema_arrow.names, columns)


def _read_workbook(path: Path, reading: Reading) -> Cells:
    from python_calamine import CalamineWorkbook

    check_extent(path)
    book = CalamineWorkbook.from_path(path)
    if reading.sheet and reading.sheet not in book.sheet_names:
        hint = suggestion(reading.sheet, book.sheet_names)
        raise FedappError(f"{path} has no sheet {reading.sheet!r}. {hint}")
    wanted = [reading.sheet] if reading.sheet else book.sheet_names
    sheets = {
        name: sheet
        for name in wanted
        if (sheet := book.get_sheet_by_name(name, load_merged_cells=False)).height
    }
    if len(sheets) > 1:
        raise FedappError(f"{path} has the sheets {listed(sheets)}. Choose one with --sheet.")
    rows = [
        row for sheet in sheets.values() for row in sheet.iter_rows() if row.count("") < len(row)
    ]
    names, start = _header(path, [[_text(c) for c in row] for row in rows[:HEAD_ROWS]], reading)
    check_size(path, len(rows), len(names))
    body = list(zip(*rows[start:], strict=True)) or [() for _ in names]
    return Cells(str(path), names, [_workbook_column(cells) for cells in body[: len(names)]])


def _text(cell: object) -> str:
    return f"{cell:.15g}" if isinstance(cell, float) else str(cell)


def _workbook_column(cells: Sequence[object]) -> pa.ChunkedArray:
    if all(type(cell) in (float, int) or cell == "" for cell in cells):
        return pa.chunked_array([[None if cell == "" else cell for cell in cells]], pa.float64())
    return pa.chunked_array([[_text(cell) for cell in cells]], pa.string())


def _header(path: Path, head: list[list[str]], reading: Reading) -> tuple[list[str], int]:
    """The column names and the first row of data. Titles fill too few cells to be the header."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in head]
    if not any(filled):
        raise FedappError(f"{path} is empty.")
    first = next(index for index, count in enumerate(filled) if count > max(filled) / 2)
    if not (given := list(reading.column_names)):
        return head[first], first + 1
    if len(set(map(key, given)) & set(map(key, head[first]))) > len(given) / 2:
        return head[first], first + 1  # this file has a header after all
    unlabelled = [
        name for name in given if key(name) not in (key(reading.label), key(reading.time))
    ]
    if len(head[first]) not in (len(given), len(unlabelled)):
        raise FedappError(
            f"{path} has {len(head[first])} columns, but column-names lists {len(given)}."
        )
    return (given if len(head[first]) == len(given) else unlabelled), first


def _opener(path: Path) -> Callable[[], IO[bytes]]:
    from fsspec.implementations.local import LocalFileSystem

    return lambda: LocalFileSystem().open(str(path), compression="infer")


def _blocks(path: Path, open_bytes: Callable[[], IO[bytes]]) -> Iterator[bytes]:
    """The file in runs of whole lines, so that one past a limit is never held in memory."""
    with open_bytes() as file:
        size, longest = 0, LIMITS["bytes in a line"]
        while block := file.read(BLOCK_BYTES):
            line = b"" if b"\r" in block and b"\n" not in block else file.readline(longest + 1)
            check_limit("bytes in a line", len(line), str(path), "Check that it is a table.")
            check_expansion(path, size := size + len(block) + len(line))
            yield block + line


def _survey(path: Path, open_bytes: Callable[[], IO[bytes]]) -> tuple[str, int]:
    """The encoding, and the number of line ends."""
    import chardet

    telling, line_ends = b"", 0
    for block in _blocks(path, open_bytes):
        if not telling and (b"\0" in block or not block.isascii()):  # an accent may come late
            telling = block
        check_size(path, (line_ends := line_ends + block.count(b"\n")) - HEAD_ROWS, 1)
    guess = (
        telling
        and chardet.detect(telling, max_bytes=len(telling), include_encodings=ENCODINGS)["encoding"]
    )
    return (guess or "ascii").replace("ascii", "utf-8"), line_ends  # Arrow's own, so no copy


def _read_delimited(path: Path, reading: Reading) -> Cells:
    import clevercsv

    open_bytes = _opener(path)
    encoding, line_ends = _survey(path, open_bytes)
    with io.TextIOWrapper(open_bytes(), encoding) as text:
        lines = [text.readline() for _ in range(HEAD_ROWS)]
    # Quotes and escapes are those of RFC 4180, so only the delimiter is left to detect.
    sample = "".join(line[:400].rstrip("\n") + "\n" for line in lines if line.strip())
    dialect = clevercsv.Detector().detect(sample, delimiters=[",", ";", "\t", "|"])
    delimiter = (dialect and dialect.delimiter) or ","
    names, start = _header(path, list(csv.reader(lines, delimiter=delimiter)), reading)
    check_size(path, line_ends - start, len(names))
    skipped = csv.reader(lines, delimiter=delimiter)
    for _ in range(start):
        next(skipped)
    ragged: list[pa.csv.InvalidRow] = []

    def note_ragged(row: pa.csv.InvalidRow) -> str:
        if row.text.strip(f' \t"{delimiter}'):
            ragged.append(row)
        return "error" if ragged else "skip"

    positions = [str(position) for position in range(len(names))]
    layout = pa.csv.ReadOptions(
        column_names=positions,
        skip_rows=skipped.line_num,
        encoding=encoding,
        block_size=max(1 << 22, len(names) << 13),
        use_threads=False,  # they save little, and Arrow would lose count of the lines
    )
    syntax = pa.csv.ParseOptions(
        delimiter=delimiter, newlines_in_values=True, invalid_row_handler=note_ragged
    )
    as_text = pa.csv.ConvertOptions(column_types=dict.fromkeys(positions, pa.string()))
    table = pa.table({})
    try:
        with open_bytes() as file:
            table = pa.csv.read_csv(file, layout, syntax, as_text)
    except pa.ArrowInvalid as error:
        if ragged:
            raise FedappError(
                f"Line {ragged[0].number} of {path} has {ragged[0].actual_columns} cells where "
                f"the header has {len(names)}. Mend or remove that line."
            ) from None
        if "Empty CSV" not in str(error):
            raise
    if not table.num_rows:
        raise FedappError(f"{path} has a header but no rows.")
    cells = Cells(str(path), names, table.columns, delimiter)
    if line_ends > skipped.line_num + table.num_rows:
        _check_quotes(cells)
    return cells


def _check_quotes(cells: Cells) -> None:
    """Two stray quotation marks make one cell of all the rows between them."""
    for name, column in zip(cells.names, cells.columns, strict=True):
        long = column.filter(pc.match_substring(column, "\n"))
        lines, marks = (
            pc.count_substring(long, part).to_numpy() for part in ("\n", cells.delimiter)
        )
        excess = marks - lines * (len(cells.names) - 1)
        if (
            len(cells.names) > 2
            and (are_rows := (excess == 0) | ((excess > 0) & (lines > 2))).any()
        ):
            start = long[int(are_rows.argmax())].as_py().splitlines()[0][:30]
            raise FedappError(
                f"In column {name!r} of {cells.source}, a quotation mark before {start!r} takes "
                "the next rows into one cell. Remove it."
            )


def distinct_names(cells: Cells, reading: Reading) -> list[str]:
    """The headers after renaming. A column without one is named by its position."""
    renames = {}
    for rule in reading.rename:
        old, equals, new = rule.partition("=")
        if not (equals and new.strip()):
            raise FedappError(f"Write the rename {rule!r} as OLD=NEW.")
        renames[key(old)] = new
    names = [
        " ".join(renames.get(key(name), name).split()) or f"unnamed: {position}"
        for position, name in enumerate(cells.names)
    ]
    if repeated := [name for name, count in Counter(map(key, names)).items() if count > 1]:
        raise FedappError(
            f"{cells.source} has several columns called {repeated[0]!r}. Rename them in the "
            "file or, if it has no header row, name its columns with --column-names."
        )
    return names
