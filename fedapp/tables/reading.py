"""From a file's cells to a table, for training or for prediction."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedapp.arrays import Array
from fedapp.errors import FedappError, listed, suggestion
from fedapp.settings import Reading
from fedapp.tables import values
from fedapp.tables.cells import Cells, distinct_names, key
from fedapp.tables.columns import ColumnReader, Kind, Typed
from fedapp.tables.limits import check_limit
from fedapp.tables.outcomes import Outcome, OutcomeColumns, ReadOutcome
from fedapp.tables.table import Table

LONG = 100_000


class Columns:
    """A file's columns by name. Each is handed out once, so that its text can be freed."""

    def __init__(self, cells: Cells, reading: Reading) -> None:
        self.source, self.rows = cells.source, len(cells.columns[0]) if cells.columns else 0
        self.names = {key(name): name for name in distinct_names(cells, reading)}
        self.cells = dict(zip(self.names, cells.columns, strict=True))
        cells.columns.clear()

    def get(self, name: str, setting: str) -> pa.ChunkedArray:
        if key(name) not in self.cells:
            hint = suggestion(name, self.names.values())
            if sum(any(map(str.isalpha, header)) for header in self.names) <= len(self.names) / 2:
                hint = "If it has no header row, name its columns with --column-names."
            raise FedappError(f"{self.source} has no column {name!r} for {setting}. {hint}")
        return self.cells[key(name)]

    def filled(self) -> pa.ChunkedArray:
        """Which rows have anything in them."""
        found = pa.chunked_array([np.zeros(self.rows, bool)])
        for column in self.cells.values():
            has_text = pc.not_equal(pc.utf8_trim_whitespace(column.cast(pa.string())), "")
            if pc.all(found := pc.or_(found, has_text.fill_null(False))).as_py():
                break
        return found

    def keep_rows(self, kept: pa.ChunkedArray) -> None:
        if (rows := pc.sum(kept, min_count=0).as_py()) < self.rows:
            for name, column in self.cells.items():
                self.cells[name] = column.filter(kept)
            self.rows = rows


def labelled_table(
    cells: Cells,
    reading: Reading,
    read_outcome: ReadOutcome,
    site_column: str = "",
    is_private: bool = False,
    kinds: Mapping[str, Kind] = {},
    also: Collection[str] = (),
) -> Table:
    """`is_private` reads each row by itself, as differential privacy needs. `kinds` are those of
    a stored model's columns, and `also` names columns to keep even if they are dropped."""
    if not reading.label:
        raise FedappError(f"Say with --label which column of {cells.source} to predict.")
    columns, reader = Columns(cells, reading), ColumnReader(cells, reading, {}, is_private)
    reader.required |= {key(name): kind for name, kind in kinds.items()}

    def names(column: str, setting: str) -> pd.Categorical:
        return values.to_categories(reader.clean(column, columns.get(column, setting)))

    columns.keep_rows(columns.filled())
    outcome = read_outcome(OutcomeColumns(columns.get(reading.label, "--label"), reader))
    labelled = _labelled(outcome, columns, reader)
    sites = names(site_column, "--site-column") if site_column else None
    unlabelled = {"": int((~labelled).sum())}
    if sites is not None:
        unlabelled = Counter(sites[~labelled].add_categories([""]).fillna(""))
        sites = sites[labelled].remove_unused_categories()
        if nowhere := int((sites.codes < 0).sum()):
            raise FedappError(
                f"{nowhere} rows of {cells.source} have no {site_column!r}. Fill it in, or give "
                f"them a site with --recode '{site_column}:=other'."
            )
    columns.keep_rows(pa.chunked_array([labelled]))
    persons = names(reading.id_column, "--id-column") if reading.id_column else None
    unused = {key(name) for name in (reading.label, reading.id_column, site_column, *reading.drop)}
    wanted = (set(map(key, reading.columns)) or columns.cells.keys()) - unused
    wanted |= {key(outcome.amount)}
    aside = frozenset(map(key, also)) - wanted - {key(reading.id_column)}
    columns.cells = {name: cells for name, cells in columns.cells.items() if name in wanted | aside}
    table = replace(
        _features(columns, reader),
        headers=tuple(columns.names.values()),
        task=outcome.task,
        labels=None if outcome.classes is None else outcome.classes[labelled],
        amount=columns.names.get(key(outcome.amount), ""),
        unlabelled=dict(unlabelled),
        persons=persons,
        sites=sites,
        aside=aside,
    )
    if table.amount and (least := table.amounts.min()) < outcome.least_amount:
        raise FedappError(
            f"Column {table.amount!r} of {cells.source} has {least:g}, but cannot be below "
            f"{outcome.least_amount:g}. Mend the file or, if that means 'unknown', add "
            f"--recode '{table.amount}:{least:g}='."
        )
    return table


def _labelled(outcome: Outcome, columns: Columns, reader: ColumnReader) -> Array:
    """Which rows have all that the task predicts."""
    labelled = (
        np.ones(columns.rows, bool) if outcome.classes is None else outcome.classes.codes >= 0
    )
    if outcome.amount:
        labelled &= reader.require_numbers(outcome.amount, columns.get(outcome.amount, "--time"))
    if not labelled.any():
        both = f", or {outcome.amount!r} is," if reader.reading.time else ""
        raise FedappError(
            f"The label {reader.reading.label!r} of {columns.source} is empty{both} in every row."
        )
    return labelled


def check_named_columns(
    reading: Reading, tables: Iterable[Table], inherited: Reading | None = None
) -> None:
    """A misspelt `drop` must not leave the column in. One site having the column is enough, and
    what a stored run has named need not be there."""
    headers = {key(name): name for table in tables for name in table.headers}
    for setting in ("columns", "drop", "numeric", "categorical", "recode"):
        for entry in getattr(reading, setting):
            name = entry.partition(":")[0] if setting == "recode" else entry
            if key(name) not in headers and entry not in getattr(inherited, setting, ()):
                hint = suggestion(name, headers.values())
                raise FedappError(f"There is no column {name!r} for --{setting}. {hint}")


def unlabelled_table(
    cells: Cells, reading: Reading, kinds: Mapping[str, Kind], carried: str = ""
) -> tuple[Table, pa.ChunkedArray | None]:
    """The columns that a model needs, typed as in training, and one more as the file has it."""
    columns = Columns(cells, reading)
    if absent := [name for name in kinds if key(name) not in columns.cells]:
        raise FedappError(
            f"{cells.source} lacks columns that the model needs: {listed(map(repr, absent))}. "
            "Add them, empty if need be, or use --rename."
        )
    if cells.is_file:
        columns.keep_rows(columns.filled())
    kept = columns.get(carried, "--id-column") if carried else None
    known = {key(name): kind for name, kind in kinds.items()}
    columns.cells = {name: columns.cells[name] for name in known}
    return _features(columns, ColumnReader(cells, reading, known)), kept


def _typed(columns: Columns, reader: ColumnReader) -> Iterator[tuple[str, Typed]]:
    """Prediction types long columns a few at a time. Training would rather save the memory."""
    is_long = columns.rows > LONG

    def type_one(column: str) -> tuple[str, Typed]:
        typed = reader.type(columns.names[column], columns.cells.pop(column))
        if is_long:
            pa.default_memory_pool().release_unused()
        return columns.names[column], typed

    with ThreadPoolExecutor(min(pa.cpu_count(), 4)) as pool:
        yield from (pool.map if is_long and reader.known else map)(type_one, sorted(columns.cells))


def _features(columns: Columns, reader: ColumnReader) -> Table:
    numbers = np.empty((len(columns.cells), columns.rows))  # rows never written cost no memory
    number_names: list[str] = []
    texts, undecided, kinds = {}, {}, {}
    for name, typed in _typed(columns, reader):
        kinds[name] = typed.kind
        if typed.categories is not None:
            texts[name] = typed.categories
            where, remedy = f"Column {name!r} of {columns.source}", "Leave it out with --drop."
            if not reader.known:
                check_limit("categories", len(typed.categories.categories), where, remedy)
        elif typed.kind in ("number", "date"):
            if typed.numbers is None:
                undecided[len(number_names)] = typed.undecided
            else:
                numbers[len(number_names)] = typed.numbers
            number_names.append(name)
    for position, text in undecided.items():
        numbers[position] = reader.settle(number_names[position], text)

    def having(kind: Kind) -> tuple[str, ...]:
        return tuple(name for name in kinds if kinds[name] == kind)

    return Table(
        columns.rows,
        number_names,
        numbers[: len(number_names)],
        texts,
        dates=frozenset(having("date")),
        empty=tuple(name for name in having("empty") if not name.startswith("unnamed: ")),
        identifiers=having("identifier"),
    )
