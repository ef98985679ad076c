"""What a site tells the server about its table, so that all can agree on one encoding."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from msgspec import Struct

from fedapp.arrays import Array
from fedapp.tables.distributions import Numbers, describe, grain
from fedapp.tables.lists import each_option
from fedapp.tables.reasons import Reason
from fedapp.tables.schema import DEFAULT_TASK, Kind
from fedapp.tables.splits import Split
from fedapp.tables.table import Table
from fedapp.tables.telltale import telltale_columns

_HALF_OCTAVES = 2.0 ** (np.arange(-24, 72) / 2)
GRID = np.concatenate([-_HALF_OCTAVES[::-1], [0], _HALF_OCTAVES])
PERIODS = 4.0 ** np.arange(15, -5, -1)
WAVE_HEIGHT = 0.5


class NoisedNumbers(Struct, frozen=True):
    """Under differential privacy, this takes the place of the numbers' statistics."""

    noise: float  # the standard deviation of each count
    counts: np.ndarray  # for each column, by nearest point of GRID, and last the missing values
    waves: list[tuple[float, float]] = []  # the outcome's sums of cosines and sines, by PERIODS


class Summary(Struct, frozen=True):
    """Test rows have no part in it, apart from their number."""

    training_rows: int
    validation_rows: int
    test_rows: int
    unlabelled_rows: int
    classes: dict[str, int]
    numbers: Numbers
    dates: list[str]
    categories: dict[str, dict[str, int]]  # the empty name counts missing values
    empty: list[str]
    identifiers: list[str]
    telltale: list[str]  # columns that all but give away the label
    noised: NoisedNumbers | None = None
    task: str = DEFAULT_TASK
    amount: str = ""  # the outcome's column among the numbers, if it has one
    unnamed_rows: int = 0  # whose class is too rare here
    grain: int = 1  # the counts are rounded down to multiples of this
    lists: list[str] = []  # categories whose counts are of options, several to a row
    reasons: dict[str, Reason] = {}  # of the identifiers
    units: dict[str, str] = {}  # of the numbers whose cells state one

    @property
    def columns(self) -> list[str]:
        """Those on offer, which identifiers are not."""
        numbers = [name for name in self.numbers.names if name != self.amount]
        return [*numbers, *self.categories, *self.empty]

    @property
    def kinds(self) -> dict[str, Kind]:
        """Of the columns that are not empty."""
        names: dict[Kind, Iterable[str]] = {
            "number": self.numbers.names,
            "date": self.dates,
            "category": self.categories,
            "identifier": self.identifiers,
        }
        return {name: kind for kind, own in names.items() for name in own}

    @property
    def rows(self) -> int:
        return self.training_rows + self.validation_rows


Summaries = Mapping[str, Summary]  # by site


def summarise(table: Table, split: Split, min_count: int) -> Summary:
    """Nothing in the result rests on fewer than `min_count` rows or, if they are known, persons.

    That holds for differences too: a few rows that would be left over are counted with the
    commonest value, and counts and averages are rounded. With a `min_count` of 1 all is exact.
    """
    rows = np.sort(np.concatenate([split.training, split.validation]))
    persons = _persons(table, rows)
    unlabelled = _unlabelled(table, rows, split)
    classes, unnamed = (
        ({}, 0) if table.labels is None else _frequent(table.labels, rows, persons, min_count)
    )

    def counts(name: str) -> dict[str, int]:
        if name not in table.lists:
            return _frequent(table.texts[name], rows, persons, min_count)[0]
        places, options = each_option(table.texts[name], rows)
        owners = places if persons is None else persons[places]
        return _frequent(options, np.arange(len(places)), owners, min_count)[0]

    return Summary(
        training_rows=len(split.training),
        validation_rows=len(split.validation),
        test_rows=len(split.test),
        unlabelled_rows=unlabelled if unlabelled >= min_count else 0,
        classes=classes,
        numbers=describe(table, rows, persons, min_count),
        dates=sorted(table.dates),
        categories={name: counts(name) for name in table.texts},
        lists=sorted(table.lists),
        reasons=table.identifiers,
        units=table.units,
        empty=list(table.empty),
        identifiers=list(table.identifiers),
        telltale=telltale_columns(table, rows),
        task=table.task,
        amount=table.amount,
        unnamed_rows=unnamed,
        grain=grain(min_count),
    )


def _unlabelled(table: Table, rows: Array, split: Split) -> int:
    if table.sites is not None:
        return table.unlabelled.get(table.sites[rows[0]], 0)
    # Of the sites that one table is split among, the one with its first row counts them.
    return table.unlabelled[""] * (0 in rows or 0 in split.test)


def _persons(table: Table, rows: Array) -> Array | None:
    """A number for each row's person. A row without an id is a person of its own."""
    if table.persons is None:
        return None
    codes = table.persons.codes[rows].astype(np.int64)
    return np.where(codes < 0, -1 - rows, codes)


def _frequent(
    column: pd.Categorical, rows: Array, persons: Array | None, min_count: int
) -> tuple[dict[str, int], int]:
    """The rounded counts of the values that may be named, and of the rows with other values."""
    codes = column.codes[rows].astype(np.int64) + 1
    names = ["", *column.categories.values]
    step = grain(min_count)
    owners = rows if persons is None else persons

    def support(codes: Array) -> Array:
        """Each code's rows, or its persons."""
        if persons is not None:
            codes = np.unique(persons * len(names) + codes) % len(names)
        return np.bincount(codes, minlength=len(names))

    # First at the finest level, and by rounded counts. Otherwise, trying one `min_count` after
    # another would tell the exact counts.
    for fewest in sorted({step, min_count}):
        is_named = support(codes) // step * step >= fewest
        is_other = ~is_named[codes]
        if is_named.any() and len(np.unique(owners[is_other])) // step * step < fewest:
            codes = np.where(is_other, np.argmax(support(codes) * is_named), codes)
    counts = np.bincount(codes, minlength=len(names))
    unnamed = int(counts[~is_named].sum())
    named = {names[code]: int(counts[code]) // step * step for code in np.flatnonzero(is_named)}
    return named, unnamed // step * step
