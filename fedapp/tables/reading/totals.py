"""Rows of totals under a table, and of subtotals within it."""

import math
import re

import pyarrow as pa
import pyarrow.compute as pc

from fedapp.tables.reading.cells import Cells
from fedapp.tables.reading.layout import HEAD_ROWS, NUMBER, Row, is_blank
from fedapp.tables.spellings import key

MOST_TOTALS = 3
_TOTAL = r"(grand |sub)?(totals?|sum|summe|gesamt(summe|ergebnis)?|ergebnis|mean|average):?"


def drop_totals(cells: Cells) -> None:
    """A last row is one if it is headed like one, or if it has gaps and a column's sum."""
    for _ in range(MOST_TOTALS):
        if (last := _last_filled_row(cells)) < 3 or not _is_total(cells, last):
            break
        cells.columns[:] = [column.slice(0, last) for column in cells.columns]
        cells.notes.append(f"The last row of {cells.source} holds totals, and is left out.")
    last = _last_filled_row(cells)
    if last >= 3 and (is_subtotal := _subtotals(cells, last)) is not None:
        cells.columns[:] = [column.filter(pc.invert(is_subtotal)) for column in cells.columns]
        cells.notes.append(f"The rows of subtotals in {cells.source} are left out.")


def _subtotals(cells: Cells, last: int) -> pa.ChunkedArray | None:
    """Which rows are headed like the last one, if that is as "North Total" under "North", or as
    "Subtotal" with gaps beside it."""
    row = _row(cells, last)
    above = _row(cells, last - 1)
    words = [i for i, cell in enumerate(row) if not (is_blank(cell) or NUMBER.fullmatch(cell))]
    if len(words) != 1:
        return None
    column = cells.columns[words[0]]
    cell = key(row[words[0]])
    group = key(above[words[0]])
    if cell == "subtotal" and not all(row):
        form = cell
    elif re.fullmatch(f"{re.escape(group)} {_TOTAL}|{_TOTAL} {re.escape(group)}", cell):
        form = f".+ {cell.split()[-1]}" if cell.startswith(group) else f"{cell.split()[0]} .+"
    else:
        return None
    is_alike = pc.match_substring_regex(column, f"^ *{form} *$", ignore_case=True).fill_null(False)
    alike = column.filter(is_alike)  # a group has one total, and a kind of surgery many rows
    return is_alike if form == cell or len(alike.unique()) == len(alike) else None


def _row(cells: Cells, index: int) -> Row:
    values = (column[index].as_py() for column in cells.columns)
    return ["" if value is None else str(value).strip() for value in values]


def _last_filled_row(cells: Cells) -> int:
    rows = len(cells.columns[0])
    return next((i for i in reversed(range(rows)[-HEAD_ROWS:]) if any(_row(cells, i))), -1)


def _is_total(cells: Cells, last: int) -> bool:
    row = _row(cells, last)
    words = [i for i, cell in enumerate(row) if not (is_blank(cell) or _is_float(cell))]
    if words:
        column = cells.columns[words[0]].slice(0, last)
        word = row[words[0]]
        is_unique = not pc.any(pc.equal(pc.utf8_lower(column), word.lower())).as_py()
        others_are_numbers = all(NUMBER.fullmatch(row[index]) for index in words[1:])
        return bool(re.fullmatch(_TOTAL, key(word)) and is_unique and others_are_numbers)
    pairs = zip(cells.columns, row, strict=True)
    return not all(row) and any(
        _is_sum(c.slice(0, last), float(v)) for c, v in pairs if _is_float(v)
    )


def _is_float(cell: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(\.\d+)?([eE][-+]?\d+)?", cell))


def _is_sum(column: pa.ChunkedArray, total: float) -> bool:
    """Of more than a few rows, or it could be chance."""
    text = column.cast(pa.string())
    numbers = text.filter(pc.match_substring_regex(text, r"^-?[\d.]+$")).cast(pa.float64())
    is_far = len(numbers) > 5 and abs(total) > 4 * pc.max(pc.abs(numbers)).as_py()
    return is_far and math.isclose(pc.sum(numbers).as_py(), total, rel_tol=1e-6)
