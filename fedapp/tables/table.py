"""A table whose columns have their types."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from fedapp.arrays import Array
from fedapp.tables.reasons import Reason
from fedapp.tables.spellings import key, value_key

BLOCK_CELLS = 1 << 20


@dataclass(frozen=True)
class Table:
    """Sites share one table by holding row numbers, so it is never copied."""

    rows: int
    number_names: list[str]
    numbers: Array  # float64, one row for each column; NaN is missing
    texts: dict[str, pd.Categorical] = field(default_factory=dict)
    dates: frozenset[str] = frozenset()
    units: dict[str, str] = field(default_factory=dict)  # where the cells state them
    empty: tuple[str, ...] = ()
    lists: frozenset[str] = frozenset()  # texts whose cells list options
    identifiers: dict[str, Reason] = field(default_factory=dict)
    headers: tuple[str, ...] = ()  # all that the file has
    task: str = ""
    labels: pd.Categorical | None = None  # if the outcome has classes
    amount: str = ""  # if it has a number, that column among the others; it is never an input
    unlabelled: dict[str, int] = field(default_factory=dict)  # rows, by site or else under ""
    persons: pd.Categorical | None = None
    originals: Array | None = None  # of each row, where some are copies of others
    sites: pd.Categorical | None = None
    notes: tuple[str, ...] = ()  # on how it was read, for whoever has the file
    aside: frozenset[str] = frozenset()  # keys of columns that only break the results down

    @property
    def amounts(self) -> Array:
        amounts: Array = self.numbers[self.number_names.index(self.amount)]
        return amounts

    @cached_property
    def digest(self) -> bytes:
        """Changes with any cell that is used, and not with the form of the file."""
        numbers = {
            key(name): row for name, row in zip(self.number_names, self.numbers, strict=True)
        }
        texts = {key(name): text for name, text in self.texts.items()}
        for name in self.aside:
            numbers.pop(name, None)
            texts.pop(name, None)
        digest = hashlib.sha256(repr([*numbers, *texts]).encode())
        for row in numbers.values():
            digest.update(np.ascontiguousarray(row).data)
        for column in (*texts.values(), self.labels, self.persons, self.sites):
            if column is not None:
                digest.update(repr([*map(value_key, column.categories)]).encode())
                digest.update(np.ascontiguousarray(column.codes).data)
        return digest.digest()

    def number_blocks(self, columns: Array, rows: Array) -> Iterator[tuple[slice, Array]]:
        """Some of the numbers, a few columns at a time, so that temporaries stay small."""
        step = max(1, BLOCK_CELLS // max(1, len(rows)))
        for start in range(0, len(columns), step):
            span = slice(start, start + step)
            yield span, self.numbers[np.ix_(columns[span], rows)]
