"""Excel and OpenDocument workbooks."""

import re
import zipfile
from collections.abc import Collection, Sequence
from datetime import timedelta
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from fedapp.errors import FedappError, listed, suggestion
from fedapp.settings import Reading
from fedapp.tables.limits import check_expansion, check_size
from fedapp.tables.reading.cells import Cells
from fedapp.tables.reading.layout import HEAD_ROWS, find_header
from fedapp.tables.reading.sources import Source
from fedapp.tables.spellings import key

WORKBOOKS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
LARGEST_SPARSE_SHEET = 16_000_000  # cells, which the library holds at 32 bytes each, filled or not
SPARSE = 20  # such a sheet has fewer than one filled cell in so many
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)(\d+)"[^>/]*>')


def read_workbook(source: Source, reading: Reading, wanted: Collection[str]) -> Cells:
    from python_calamine import CalamineWorkbook

    with source.whole() as content:
        _check_extent(source.path, content)
        content.seek(0)
        book = CalamineWorkbook.from_filelike(content)
    if reading.sheet and reading.sheet not in book.sheet_names and source.path.suffix != ".zip":
        hint = suggestion(reading.sheet, book.sheet_names)
        raise FedappError(f"{source.path} has no sheet {reading.sheet!r}. {hint}")
    names = [reading.sheet] if reading.sheet in book.sheet_names else book.sheet_names
    sheets = {
        name: _rows(book.get_sheet_by_name(name, load_merged_cells=source.suffix != ".ods"))
        for name in names
    }
    rows = sheets[_the_table(source.path, sheets, reading, wanted)]
    header = find_header(
        str(source.path), [[*map(_text, row)] for row in rows[:HEAD_ROWS]], reading
    )
    check_size(source.path, len(rows), len(header.names))
    columns = [_column(cells) for cells in zip(*rows[header.start :], strict=True)]
    notes = [header.note] if header.note else []
    return Cells(str(source.path), header.names, columns, notes=notes)


def _rows(sheet: Any) -> list[list[Any]]:
    """A cell that is merged downwards fills its rows. Empty rows are left out."""
    rows = sheet.to_python()
    top, left = sheet.start or (0, 0)
    for (first, column), (last, _) in sheet.merged_cell_ranges or ():
        covered = rows[first - top : last - top + 1] if first >= top else []
        for row in covered[1:] if covered and 0 <= column - left < len(covered[0]) else ():
            row[column - left] = covered[0][column - left]
    return [row for row in rows if row.count("") < len(row)]


def _the_table(
    path: Path, sheets: dict[str, list[list[Any]]], reading: Reading, wanted: Collection[str]
) -> str:
    """The sheet with the most wanted columns side by side in a row, as a codebook has not."""
    renamed = (rule.partition("=")[0] for rule in reading.rename)
    known = set(map(key, (reading.label, *wanted, *renamed))) - {""}

    def likeness(rows: list[list[Any]]) -> tuple[int, int]:
        head = [[key(_text(cell)) for cell in row] for row in rows[:HEAD_ROWS]]
        if not head:
            return -1, 0
        header = max(head, key=lambda row: len(row) - row.count(""))
        above = head[: head.index(header) + 2] if len(header) > 2 else head[:1]
        return max(len(known.intersection(row)) for row in above), min(len(header), len(rows), 2)

    scores = {name: likeness(rows) for name, rows in sheets.items()}
    best = [name for name, score in scores.items() if score == max(scores.values())]
    if best[1:] and sheets[best[0]]:
        raise FedappError(
            f"{path} has tables in the sheets {listed(best)}. Choose one with --sheet."
        )
    return best[0]


def _text(cell: object) -> str:
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(round(cell.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return f"{cell:.15g}" if isinstance(cell, float) else str(cell)


def _column(cells: Sequence[object]) -> pa.ChunkedArray:
    if all(type(cell) in (float, int) or cell == "" for cell in cells):
        return pa.chunked_array([[None if cell == "" else cell for cell in cells]], pa.float64())
    return pa.chunked_array([[_text(cell) for cell in cells]], pa.string())


def _check_extent(path: Path, content: IO[bytes]) -> None:
    """The library lays each sheet out in full, and one stray cell can stretch it over gigabytes."""
    if not zipfile.is_zipfile(content):
        return
    with zipfile.ZipFile(content) as archive:
        check_expansion(path, sum(part.file_size for part in archive.infolist()))
        for name in archive.namelist():
            if re.fullmatch(r"xl/worksheets/[^/]+\.xml", name):
                _check_sheet(path, archive, name)


def _check_sheet(path: Path, archive: zipfile.ZipFile, name: str) -> None:
    columns: set[bytes] = set()
    filled, last_row = 0, 0
    with archive.open(name) as sheet:
        while block := sheet.read(1 << 22):
            if cells := _FILLED_CELL.findall(block):
                columns.update(column for column, _ in cells)
                filled += len(cells)
                last_row = int(cells[-1][1])
    last_column = max(columns, key=_column_number, default=b"A")
    if last_row * _column_number(last_column) > max(LARGEST_SPARSE_SHEET, SPARSE * filled):
        raise FedappError(
            f"A sheet of {path} reaches to row {last_row} and column {last_column.decode()}, but "
            "is nearly empty. Delete the stray cells there, or save the table as CSV."
        )


def _column_number(letters: bytes) -> int:
    """
    >>> _column_number(b"A"), _column_number(b"AB")
    (1, 28)
    """
    return sum((letter - 64) * 26**place for place, letter in enumerate(reversed(letters)))
