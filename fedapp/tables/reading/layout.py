"""Finding the table among what people put around it: titles, bands and descriptions."""

import re
from collections import Counter
from dataclasses import dataclass

import pandas as pd

from fedapp.errors import FedappError
from fedapp.settings import Reading
from fedapp.tables.reading.cells import Cells
from fedapp.tables.spellings import MAYBE_MISSING, MISSING, key

HEAD_ROWS, MOST_HEADER_ROWS = 50, 4
Row = list[str]
NUMBER = re.compile(r"[-+(<>$€£]* ?\d[\d.,' ]*[-)%]?")
_QUALTRICS = '{"ImportId"'


@dataclass(frozen=True)
class Header:
    names: list[str]
    start: int  # the first row of data
    note: str = ""


def find_header(source: str, head: list[Row], reading: Reading) -> Header:
    """From a table's first rows. Titles fill too few cells to be the header."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in head]
    if not any(filled):
        raise FedappError(f"{source} is empty.")
    first = next(index for index, count in enumerate(filled) if count > max(filled) / 2)
    given = set(map(key, reading.column_names))
    if len(given & set(map(key, head[first]))) < len(given) / 2 + 0.5 * bool(given):
        return Header(_given_names(source, len(head[first]), reading), first)
    if reading.header_rows:
        return Header(head[first], first + reading.header_rows)
    numeric = _numeric_columns(head[first + MOST_HEADER_ROWS :])
    if len(head) > first + 1 and _completes(head[first], head[first + 1], numeric):
        first += 1
    is_banded = first > 0 and filled[first - 1] > 1
    names = _joined(head[first - 1], head[first]) if is_banded else head[first]
    below = head[first + 1 :]
    skipped = _descriptions(below, numeric, reading)
    note = (
        f"In {source}, {'the row' if skipped == 1 else f'{skipped} rows'} under the header seemed "
        "to describe the columns. If that is wrong, set --header-rows 1."
    )
    return Header(names, first + 1 + skipped, note * bool(skipped))


def _given_names(source: str, columns: int, reading: Reading) -> list[str]:
    """A file to score may lack the outcome."""
    given = list(reading.column_names)
    outcome = (key(reading.label), key(reading.time))
    for names in (given, [name for name in given if key(name) not in outcome]):
        if len(names) == columns:
            return names
    raise FedappError(f"{source} has {columns} columns, but --column-names lists {len(given)}.")


def is_blank(cell: str) -> bool:
    return key(cell) in MISSING or key(cell) in MAYBE_MISSING


def _numeric_columns(rows: list[Row]) -> list[int]:
    columns = zip(*(row for row in rows if any(row)), strict=False)
    filled = ([cell.strip() for cell in column if not is_blank(cell)] for column in columns)
    return [i for i, cells in enumerate(filled) if cells[2:] and all(map(NUMBER.fullmatch, cells))]


def _words_among_numbers(row: Row, numeric: list[int]) -> list[str]:
    """What a row has in the columns of numbers, unless any of that is a number."""
    cells = [row[index].strip() for index in numeric if index < len(row)]
    has_number = any(map(NUMBER.fullmatch, cells))
    return [] if has_number else [cell for cell in cells if not is_blank(cell)]


def _completes(upper: Row, lower: Row, numeric: list[int]) -> bool:
    """Whether the lower row names columns that a band in the upper one spans."""
    spanned = (i for i in numeric if 0 < i < len(upper) and upper[i].strip() in ("", upper[i - 1]))
    return bool(_words_among_numbers(lower, numeric) and _words_among_numbers(lower, [*spanned]))


def _joined(upper: Row, lower: Row) -> Row:
    """The lower row's names. The upper one fills its gaps, and tells its repeats apart.

    >>> _joined(["age", "before", "", "after", ""], ["", "sbp", "crp", "sbp", "hb"])
    ['age', 'before sbp', 'crp', 'after sbp', 'hb']
    """
    upper = (upper + [""] * len(lower))[: len(lower)]
    bands = pd.Series(upper).replace("", None).ffill().fillna("")
    counts = Counter(map(key, lower))
    return [
        (f"{band} {name}" if counts[key(name)] > 1 else name) if name.strip() else above
        for above, band, name in zip(upper, bands, lower, strict=True)
    ]


def _descriptions(below: list[Row], numeric: list[int], reading: Reading) -> int:
    """How many rows under the header hold units or a survey's questions."""
    for index, row in enumerate(below[: MOST_HEADER_ROWS - 1]):
        if row and row[0].startswith(_QUALTRICS):
            return index + 1
    for index, row in enumerate(below[: MOST_HEADER_ROWS - 1]):
        words = set(map(key, _words_among_numbers(row, numeric))) - set(map(key, reading.missing))
        recurs = any(
            key(cell) == key(other) and not is_blank(cell)
            for later in below[index + 1 :]
            for cell, other in zip(row, later, strict=False)
        )
        is_all = len(words) == len({key(cell) for cell in row if not is_blank(cell)})
        if not words or recurs or (len(words) < 2 and not is_all):
            return index
    return 0


def distinct_names(cells: Cells, reading: Reading) -> list[str]:
    """The headers after renaming. A column without one is named by its position, and a repeated
    one is numbered."""
    renames = {}
    for rule in reading.rename:
        old, equals, new = rule.partition("=")
        if not (equals and new.strip()):
            raise FedappError(f"Write the rename {rule!r} as OLD=NEW.")
        renames[key(old)] = new
    names = []
    seen = Counter[str]()
    for position, name in enumerate(cells.names):
        seen[key(name := name.strip() or f"unnamed: {position}")] += 1
        name += f" ({seen[key(name)]})" if seen[key(name)] > 1 else ""
        names.append(" ".join(renames.get(key(name), name).split()))
    outcome = [
        name for name in (reading.label, reading.time) if f"{key(name)} (2)" in map(key, names)
    ]
    if repeated := outcome + [name for name, n in Counter(map(key, names)).items() if n > 1]:
        raise FedappError(
            f"{cells.source} has several columns called {repeated[0]!r}. Name them apart, in the "
            f"file or with --rename '{repeated[0]} (2)=NEW'."
        )
    return names
