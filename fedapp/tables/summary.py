"""What a site tells the server about its table, so that all can agree on one encoding."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from msgspec import Struct

from fedapp.arrays import Array
from fedapp.tables.splits import Split
from fedapp.tables.table import Table
from fedapp.tables.telltale import telltale_columns

MOST_GROUPS = 96
_HALF_OCTAVES = 2.0 ** (np.arange(-24, 72) / 2)
GRID = np.concatenate([-_HALF_OCTAVES[::-1], [0], _HALF_OCTAVES])


class Numbers(Struct, frozen=True):
    """Statistics of the numeric columns, one entry or row for each."""

    names: list[str]
    count: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    # The shape of the distribution, as the means and sizes of groups of neighbouring values.
    group_means: np.ndarray
    group_sizes: np.ndarray


class NoisedNumbers(Struct, frozen=True):
    """Under differential privacy, this takes the place of the numbers' statistics."""

    noise: float  # the standard deviation of each count
    counts: np.ndarray  # for each column, by nearest point of GRID, and last the missing values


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

    @property
    def columns(self) -> list[str]:
        """Those on offer, which identifiers are not."""
        return [*self.numbers.names, *self.categories, *self.empty]

    @property
    def rows(self) -> int:
        return self.training_rows + self.validation_rows


Summaries = Mapping[str, Summary]  # by site


def summarise(table: Table, split: Split, min_count: int) -> Summary:
    """Nothing in the result rests on fewer than `min_count` rows or, if they are known, persons."""
    rows = np.sort(np.concatenate([split.training, split.validation]))
    persons = _persons(table, rows)
    return Summary(
        training_rows=len(split.training),
        validation_rows=len(split.validation),
        test_rows=len(split.test),
        unlabelled_rows=_unlabelled(table, rows, split),
        classes=_frequent(table.labels, rows, persons, min_count),
        numbers=_numbers(table, rows, persons, min_count),
        dates=sorted(table.dates),
        categories={
            name: _frequent(text, rows, persons, min_count) for name, text in table.texts.items()
        },
        empty=list(table.empty),
        identifiers=list(table.identifiers),
        telltale=telltale_columns(table, rows),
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
) -> dict[str, int]:
    codes, names = column.codes[rows].astype(np.int64) + 1, ["", *column.categories.values]
    counts = support = np.bincount(codes)
    if persons is not None:
        support = np.bincount(np.unique(persons * len(names) + codes) % len(names))
    return {names[code]: int(counts[code]) for code in np.flatnonzero(support >= min_count)}


def _numbers(table: Table, rows: Array, persons: Array | None, min_count: int) -> Numbers:
    columns = len(table.number_names)
    groups = int(np.clip(len(rows) // min_count, 1, MOST_GROUPS))
    count, mean, variance = np.zeros(columns, np.int64), np.zeros(columns), np.zeros(columns)
    means, sizes = np.zeros((columns, groups + 1)), np.zeros((columns, groups + 1), np.int32)
    for span, block in table.number_blocks(np.arange(columns), rows):
        filled = (~np.isnan(block)).sum(axis=1)
        if persons is not None:
            block = pd.DataFrame(block.T).groupby(persons).first().to_numpy().T.copy()
        block.sort(axis=1)
        present = (~np.isnan(block)).sum(axis=1, keepdims=True)
        _rein_in(block, present, min_count)
        median = np.nan_to_num(np.take_along_axis(block, np.maximum(present - 1, 0) // 2, axis=1))
        offsets = np.nan_to_num(block - median, copy=False)
        others = np.count_nonzero(offsets, axis=1, keepdims=True)
        # Where nearly all rows share one value, even a mean would give away the few that differ.
        offsets *= (others >= min_count) | (present - others < min_count)
        present *= present >= min_count
        offsets *= present > 0
        shift = offsets.sum(axis=1, keepdims=True) / np.maximum(present, 1)
        squares = np.square(offsets).sum(axis=1, keepdims=True) / np.maximum(present, 1)
        count[span] = filled * (present[:, 0] > 0)
        mean[span] = ((median + shift) * (present > 0))[:, 0]
        variance[span] = np.maximum(squares - shift**2, 0)[:, 0]
        centres, sizes[span] = _groups(offsets, present, groups, min_count)
        means[span] = (median + centres) * (sizes[span] > 0)
    means, sizes = _merge_ties(means, sizes)
    return Numbers(table.number_names, count, mean, variance, means, sizes)


def _rein_in(block: Array, present: Array, min_count: int) -> None:
    """Clip sorted values that lie far beyond all but a few, as a mean would give them away."""
    ends = np.hstack([np.full_like(present, min_count - 1), present - min_count])
    low, high = np.take_along_axis(block, ends.clip(0, block.shape[1] - 1), axis=1).T[..., None]
    reach = np.where(present >= 2 * min_count, 3 * (high - low), np.inf)
    np.clip(block, np.fmax(low - reach, -np.inf), np.fmin(high + reach, np.inf), out=block)


def _groups(offsets: Array, present: Array, most: int, min_count: int) -> tuple[Array, Array]:
    """Cut sorted values into equal groups. A median that many rows share, such as the zero of a
    column that is mostly zero, is a group of its own, so that the others describe the rest."""
    below = (offsets < 0).sum(axis=1, keepdims=True)
    ties = present - np.count_nonzero(offsets, axis=1, keepdims=True)
    ties *= ties >= min_count
    rest = present - ties
    groups = np.clip(rest // min_count, 1, most)
    ends = np.minimum(np.arange(most + 1), groups) * rest // groups
    totals = np.cumsum(np.pad(offsets, ((0, 0), (1, 0))), axis=1)
    sums = np.diff(np.take_along_axis(totals, ends + ties * (ends > below), axis=1))
    sizes = np.diff(ends)
    centres = np.hstack([sums / np.maximum(sizes, 1), np.zeros_like(ties)])
    return centres, np.hstack([sizes, ties])


def _merge_ties(means: Array, sizes: Array) -> tuple[Array, Array]:
    """Join neighbouring groups with one mean, which shrinks a 0/1 column to two entries."""
    starts = (np.diff(means, axis=1, prepend=np.nan) != 0) & (sizes > 0)
    starts[:, 1:] |= (sizes[:, :-1] == 0) & (sizes[:, 1:] > 0)
    slot = np.maximum(np.cumsum(starts, axis=1) - 1, 0)
    shape = (len(means), slot.max(initial=0) + 1)
    cell = np.arange(len(means))[:, None] * shape[1] + slot
    merged = np.zeros(shape)
    merged.flat[cell[starts]] = means[starts]
    totals = np.bincount(cell.ravel(), sizes.ravel(), merged.size)
    return merged, totals.reshape(shape).astype(np.int32)
