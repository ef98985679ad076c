"""How much a workbook would take to read, before its library lays each sheet out in full."""

import re
import zipfile
from pathlib import Path

from fedapp.errors import FedappError
from fedapp.tables.limits import check_expansion

LARGEST_SPARSE_SHEET = 16_000_000  # cells, which the library holds at 32 bytes each, filled or not
SPARSE = 20  # such a sheet has fewer than one filled cell in so many
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)(\d+)"[^>/]*>')


def check_extent(path: Path) -> None:
    """One stray cell can stretch a small sheet over gigabytes. Only the zipped formats can."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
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
