"""How a site's numbers are distributed, told through groups of neighbouring values.

Arrays are [columns, rows] or [columns, groups], since a table may have thousands of columns.
"""

import numpy as np
import pandas as pd
from msgspec import Struct

from fedapp.arrays import Array
from fedapp.tables.table import Table

MOST_GROUPS = 128
COARSEST_GRAIN = 5


class Numbers(Struct, frozen=True):
    """Statistics of the numeric columns, one entry or row for each."""

    names: list[str]
    count: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    group_means: np.ndarray
    group_sizes: np.ndarray


def grain(min_count: int) -> int:
    """What counts are rounded to. It is the same from 5 on, so that the summaries for two values
    of `min_count` differ by whole groups only."""
    return min(min_count, COARSEST_GRAIN)


def describe(table: Table, rows: Array, persons: Array | None, min_count: int) -> Numbers:
    """
    >>> values = np.array([[0.0] * 12 + [3.1, 3.3, 3.4, 3.8, 3.9, 977.0]])
    >>> numbers = describe(Table(18, ["dose"], values), np.arange(18), None, 5)
    >>> numbers.group_means.tolist(), numbers.group_sizes.tolist()
    ([[3.5, 0.0]], [[5, 10]])
    """
    columns = len(table.number_names)
    step = grain(min_count)
    most = int(np.clip(len(rows) // min_count, 1, MOST_GROUPS))
    count = np.zeros(columns, np.int64)
    mean = np.zeros(columns)
    variance = np.zeros(columns)
    means = np.zeros((columns, most + 1))
    sizes = np.zeros((columns, most + 1), np.int32)
    for span, block in table.number_blocks(np.arange(columns), rows):
        missing = np.isnan(block).sum(axis=1) // step * step
        if persons is not None:
            block = pd.DataFrame(block.T).groupby(persons).first().to_numpy().T.copy()
        present, median, offsets = _around_the_median(block, min_count)
        count[span] = (len(rows) - missing * (missing >= min_count)) * (present[:, 0] > 0)
        shift, spread = _moments(offsets, present)
        centres, sizes[span] = _groups(offsets, present, most, min_count)
        centre, points = median + shift, median + centres
        if step > 1:
            # One value for a column must be one that enough rows share, or else be blurred.
            is_shared = (block == median).sum(axis=1, keepdims=True) >= step
            blur = np.where(spread > 0, spread, np.where(is_shared, 0, np.abs(median) / 4))
            points = _rounded(points, np.fmin(_room(points, sizes[span]), blur) / 2)
            centre, spread = _rounded(centre, blur / 8), _rounded(spread, spread / 8)
        mean[span] = (centre * (present > 0))[:, 0]
        variance[span] = spread[:, 0] ** 2
        means[span] = points * (sizes[span] > 0)
    means, sizes = _merge_ties(means, sizes)
    return Numbers(table.number_names, count, mean, variance, means, sizes // step * step)


def _around_the_median(block: Array, min_count: int) -> tuple[Array, Array, Array]:
    """Sorts the block. Returns each column's number of values, its median, and its sorted values'
    offsets from that, which are 0 for missing values and where a column must be withheld."""
    block.sort(axis=1)
    present = (~np.isnan(block)).sum(axis=1, keepdims=True)

    def value_at(places: Array) -> Array:
        values: Array = np.nan_to_num(np.take_along_axis(block, np.maximum(places, 0), axis=1))
        return values

    # A few missing values count as the median, and the few lowest and highest values as the next
    # one in, so that none leaves a trace.
    median = value_at((present - 1) // 2)
    missing = block.shape[1] - present
    # The second case keeps a `min_count` close to the number of rows from telling of them.
    has_few = (missing < min_count) & (present >= min_count)
    has_few |= (missing < grain(min_count)) & (present >= 10 * COARSEST_GRAIN)
    if (has_few & (missing > 0)).any():
        np.copyto(block, median, where=has_few & np.isnan(block))
        block.sort(axis=1)
        present += missing * has_few
    ends = np.clip((present + 1) // 3, 1, grain(min_count))
    offsets = np.nan_to_num(np.clip(block, value_at(ends - 1), value_at(present - ends)) - median)
    differing = (np.nan_to_num(block - median) != 0).sum(axis=1, keepdims=True)
    # Where nearly all rows share one value, even a mean would give away the few that differ.
    offsets *= (differing >= min_count) | (present - differing < min_count)
    present *= present >= min_count
    return present, median, offsets * (present > 0) + 0.0  # which turns -0.0, a trace, into 0.0


def _moments(offsets: Array, present: Array) -> tuple[Array, Array]:
    """The mean and the standard deviation."""
    count = np.maximum(present, 1)
    mean = offsets.sum(axis=1, keepdims=True) / count
    mean_square = np.square(offsets).sum(axis=1, keepdims=True) / count
    return mean, np.sqrt(np.maximum(mean_square - mean**2, 0))


def _groups(offsets: Array, present: Array, most: int, min_count: int) -> tuple[Array, Array]:
    """Cut sorted values into equal groups, and return their means and sizes.

    A median that many rows share, such as the zero of a column that is mostly zero, is the last
    group, so that the others describe the rest. Those are a power of two in number: a higher
    `min_count` then only joins groups.
    """
    below = (offsets < 0).sum(axis=1, keepdims=True)
    ties = present - np.count_nonzero(offsets, axis=1, keepdims=True)
    ties *= ties >= grain(min_count)
    rest = present - ties
    is_one_group = ((ties > 0) & (ties < min_count)) | ((rest > 0) & (rest < min_count))
    ties = ties * ~is_one_group
    rest = np.where(is_one_group, present, rest)
    groups = np.clip(rest // min_count, 1, most)
    groups = 2 ** np.log2(groups).astype(int) if min_count > 1 else groups
    groups = np.where(is_one_group, 1, groups)
    ends = np.minimum(np.arange(most + 1), groups) * rest // groups  # among the rest
    totals = np.cumsum(np.pad(offsets, ((0, 0), (1, 0))), axis=1)
    sums = np.diff(np.take_along_axis(totals, ends + ties * (ends > below), axis=1))
    sizes = np.diff(ends)
    centres = np.hstack([sums / np.maximum(sizes, 1), np.zeros_like(ties)])
    return centres, np.hstack([sizes, ties])


def _room(points: Array, sizes: Array) -> Array:
    """How far each group's mean is from the nearest other one."""
    room = np.full_like(points, np.nan)
    for column, is_used in enumerate(sizes > 0):
        distinct, place = np.unique(points[column, is_used], return_inverse=True)
        gaps = np.diff(distinct, prepend=-np.inf, append=np.inf)
        room[column, is_used] = np.minimum(gaps[:-1], gaps[1:])[place]
    return room


def _rounded(values: Array, coarsest: Array) -> Array:
    """To the largest power of two that is at most `coarsest`. With 0, a value stays as it is.

    >>> _rounded(np.array([63.37, 0.3]), np.array([0.7, 0])).tolist()
    [63.5, 0.3]
    """
    step = np.ldexp(0.5, np.frexp(coarsest)[1])
    return np.where(coarsest > 0, np.round(values / step) * step, values)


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
