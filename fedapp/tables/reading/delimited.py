"""Text with a delimiter between its cells."""

import csv
import io
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedapp.errors import FedappError
from fedapp.settings import Reading
from fedapp.tables.limits import LIMITS, check_expansion, check_limit, check_size
from fedapp.tables.reading.cells import Cells
from fedapp.tables.reading.layout import HEAD_ROWS, Row, find_header
from fedapp.tables.reading.sources import Source

ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
DELIMITERS = ",;\t|"
BLOCK_BYTES = 1 << 22


def read_delimited(source: Source, reading: Reading) -> Cells:
    encoding, line_ends = _survey(source)
    with io.TextIOWrapper(source.open(), encoding) as text:
        lines = [text.readline() for _ in range(HEAD_ROWS)]
    delimiter = _delimiter(lines)
    rows = csv.reader(lines, delimiter=delimiter)
    head, last_lines = zip(*((row, rows.line_num) for row in rows), strict=True)
    header = find_header(str(source.path), list(head), reading)
    names = _fitted(header.names, [row for row in head[header.start : -1] if any(row)])
    check_size(source.path, line_ends - header.start, len(names))
    skipped = (0, *last_lines)[min(header.start, len(head))]
    table = _parse(source, encoding, delimiter, skipped, len(names))
    notes = [header.note] if header.note else []
    cells = Cells(str(source.path), names, table.columns, delimiter, notes=notes)
    if table.num_rows and line_ends > skipped + table.num_rows:
        _check_quotes(cells)
    return cells


def _delimiter(lines: list[str]) -> str:
    """Quotes and escapes are those of RFC 4180, so only this is left to detect. R writes spaces."""
    import clevercsv

    sample = "".join(
        line[:400].rstrip("\n").replace("\0", "") + "\n" for line in lines if line.strip()
    )
    is_from_r = sample.startswith('"') and '" "' in sample.partition("\n")[0]
    dialect = clevercsv.Detector().detect(sample, delimiters=[*DELIMITERS, *" " * is_from_r])
    return (dialect and dialect.delimiter) or ","


def _fitted(names: list[str], rows: list[Row]) -> list[str]:
    """A header may lack the empty cell that all rows end in, or have it alone. R gives its column
    of row names no header.

    >>> _fitted(["a"], [["1", ""]]), _fitted(["a"], [["1", "7"]]), _fitted(["a", ""], [["7"]])
    (['a', ''], ['', 'a'], ['a'])
    """
    widths = {len(row) for row in rows}
    if len(widths) != 1:
        return names
    extra = widths.pop() - len(names)
    if extra > 0 and not any(cell.strip() for row in rows for cell in row[-extra:]):
        return names + [""] * extra
    if extra == 1 and len({row[0] for row in rows}) == len(rows):
        return ["", *names]
    return names[:extra] if extra < 0 and not any(names[extra:]) else names


def _parse(source: Source, encoding: str, delimiter: str, skipped: int, width: int) -> pa.Table:
    ragged: list[pa.csv.InvalidRow] = []

    def note_ragged(row: pa.csv.InvalidRow) -> str:
        if row.text.strip(f' \t"{delimiter}'):
            ragged.append(row)
        return "error" if ragged else "skip"

    positions = [str(position) for position in range(width)]
    layout = pa.csv.ReadOptions(
        column_names=positions,
        skip_rows=skipped,
        encoding=encoding,
        block_size=max(1 << 22, width << 13),
        use_threads=False,  # they save little, and Arrow would lose count of the lines
    )
    syntax = pa.csv.ParseOptions(
        delimiter=delimiter, newlines_in_values=True, invalid_row_handler=note_ragged
    )
    as_text = pa.csv.ConvertOptions(column_types=dict.fromkeys(positions, pa.string()))
    try:
        with source.open() as file:
            return pa.csv.read_csv(file, layout, syntax, as_text)
    except pa.ArrowInvalid as error:
        if ragged:
            raise FedappError(
                f"Line {ragged[0].number} of {source.path} has {ragged[0].actual_columns} cells "
                f"where the header has {width}. Mend or remove that line."
            ) from None
        if "Empty CSV" not in str(error):
            raise
        return pa.table({})


def _blocks(source: Source) -> Iterator[bytes]:
    """The file in runs of whole lines, so that one past a limit is never held in memory."""
    with source.open() as file:
        size = 0
        longest = LIMITS["bytes in a line"]
        while block := file.read(BLOCK_BYTES):
            line = b"" if b"\r" in block and b"\n" not in block else file.readline(longest + 1)
            check_limit("bytes in a line", len(line), str(source.path), "Check that it is a table.")
            check_expansion(source.path, size := size + len(block) + len(line))
            yield block + line


def _survey(source: Source) -> tuple[str, int]:
    """The encoding, and the number of line ends."""
    import chardet

    telling, line_ends = b"", 0
    for block in _blocks(source):
        if not telling and (b"\0" in block or not block.isascii()):  # an accent may come late
            telling = block
        check_size(source.path, (line_ends := line_ends + block.count(b"\n")) - HEAD_ROWS, 1)
    guess = (
        telling
        and chardet.detect(telling, max_bytes=len(telling), include_encodings=ENCODINGS)["encoding"]
    )
    return (guess or "ascii").replace("ascii", "utf-8"), line_ends  # Arrow's own, so no copy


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
