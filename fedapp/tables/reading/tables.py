"""From a file's cells to a table, for training or for prediction."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedapp.arrays import Array
from fedapp.errors import FedappError, listed, suggestion
from fedapp.settings import Reading
from fedapp.tables.copies import originals
from fedapp.tables.limits import check_limit
from fedapp.tables.reading.cells import Cells
from fedapp.tables.reading.columns import ColumnReader, Typed
from fedapp.tables.reading.identifiers import numbers_persons
from fedapp.tables.reading.layout import distinct_names
from fedapp.tables.reading.outcomes import Outcome, OutcomeColumns, ReadOutcome
from fedapp.tables.reading.text import to_categories
from fedapp.tables.schema import Kind
from fedapp.tables.spellings import FEW, key, options_in
from fedapp.tables.table import Table

LONG = 100_000


class Columns:
    """A file's columns by name. Each is handed out once, so that its text can be freed."""

    def __init__(self, cells: Cells, reading: Reading) -> None:
        self.source = cells.source
        self.rows = len(cells.columns[0]) if cells.columns else 0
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
    columns = Columns(cells, reading)
    reader = ColumnReader(cells, reading, {}, is_private)
    reader.required |= {key(name): kind for name, kind in kinds.items()}

    def names(column: str, setting: str) -> pd.Categorical:
        return to_categories(reader.clean(column, columns.get(column, setting)))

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
    keeps_together = reading.together and not is_private  # whose split must be blind to the rows
    id_column = reading.id_column
    notes = list(cells.notes)
    if keeps_together and not id_column and (id_column := _repeating_persons(columns, reader)):
        notes.append(
            f"In {cells.source}, {id_column!r} seems to number persons who have several rows. It "
            "is no predictor, and keeps each one's rows on one side of the splits. If that is "
            "wrong, name it in --categorical or --numeric."
        )
    persons = names(id_column, "--id-column") if id_column else None
    unused = {key(name) for name in (reading.label, id_column, site_column, *reading.drop)}
    wanted = (set(map(key, reading.columns)) or columns.cells.keys()) - unused
    wanted |= {key(outcome.amount)}
    aside = frozenset(map(key, also)) - wanted - {key(id_column)}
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
    table = replace(table, notes=(*notes, *_lost_dates(table, cells.source)))
    if table.amount and (least := table.amounts.min()) < outcome.least_amount:
        raise FedappError(
            f"Column {table.amount!r} of {cells.source} has {least:g}, but cannot be below "
            f"{outcome.least_amount:g}. Mend the file or, if that means 'unknown', add "
            f"--recode '{table.amount}:{least:g}='."
        )
    return _with_copies(table, cells.source) if keeps_together and persons is None else table


def _repeating_persons(columns: Columns, reader: ColumnReader) -> str:
    """The first column that numbers persons of whom some have several rows, if there is one."""
    reading = reader.reading
    predictors = {*reader.forced, *reader.required, key(reading.label)}
    for column, name in columns.names.items():
        if numbers_persons(name) and column not in predictors:
            ids = reader.clean(name, columns.cells[column]).drop_null()
            if FEW < len(ids.unique()) < len(ids):
                return name
    return ""


def _lost_dates(table: Table, source: str) -> Iterator[str]:
    """A spreadsheet's day numbers from 1982 to 2050. They predict as the dates would."""
    for name, values in zip(table.number_names, table.numbers, strict=True):
        known = (part[~np.isnan(part)] for part in (values[:FEW], values))  # the first is quick
        if name not in table.dates and all(
            len(v) > 9 and abs(v - 42_500).max() < 12_500 for v in known
        ):
            yield f"In {source}, {name!r} is read as numbers. If they are dates, format it so."


def _with_copies(table: Table, source: str) -> Table:
    if (found := originals(table)) is None:
        return table
    copies = int((found != np.arange(table.rows)).sum())
    note = f"In {source}, {copies:,} rows repeat another. Each stays on its side of the splits."
    return replace(
        table, originals=found, notes=table.notes + (note,) * (copies > table.rows / 100)
    )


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
    table = _features(columns, ColumnReader(cells, reading, known))
    return replace(table, notes=tuple(cells.notes)), kept


def _typed(columns: Columns, reader: ColumnReader) -> Iterator[tuple[str, Typed]]:
    """Long columns are typed a few at a time, and their text is freed at once."""
    is_long = columns.rows > LONG

    def type_one(column: str) -> tuple[str, Typed]:
        typed = reader.type(columns.names[column], columns.cells.pop(column))
        if is_long:
            pa.default_memory_pool().release_unused()
        return columns.names[column], typed

    with ThreadPoolExecutor(min(pa.cpu_count(), 4)) as pool:
        yield from (pool.map if is_long else map)(type_one, sorted(columns.cells))


def _features(columns: Columns, reader: ColumnReader) -> Table:
    numbers = np.empty((len(columns.cells), columns.rows))  # rows never written cost no memory
    number_names: list[str] = []
    found: dict[str, Typed] = {}
    for name, typed in _typed(columns, reader):
        if typed.kind in ("number", "date"):
            numbers[len(number_names)] = np.nan if typed.numbers is None else typed.numbers
            number_names.append(name)
        elif typed.categories is not None and not reader.known:
            values = typed.categories.categories
            count = len({*chain(*map(options_in, values))} if typed.is_list else values)
            check_limit("categories", count, reader.where(name), "Leave it out with --drop.")
        found[name] = replace(typed, numbers=None)
    for position, name in enumerate(number_names):
        if (undecided := found[name].undecided) is not None:
            numbers[position] = reader.marks.settle(reader.where(name), undecided)
    empty = (name for name, typed in found.items() if typed.kind == "empty")
    return Table(
        columns.rows,
        number_names,
        numbers[: len(number_names)],
        {name: typed.categories for name, typed in found.items() if typed.categories is not None},
        dates=frozenset(name for name, typed in found.items() if typed.kind == "date"),
        lists=frozenset(name for name, typed in found.items() if typed.is_list),
        units={name: typed.unit for name, typed in found.items() if typed.unit},
        empty=tuple(name for name in empty if not name.startswith("unnamed: ")),
        identifiers={name: typed.reason for name, typed in found.items() if typed.reason},
    )
