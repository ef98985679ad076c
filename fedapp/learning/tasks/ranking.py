"""Rows counted by their score, first in fine bins and then in groups of neighbouring bins."""

import numpy as np

from fedapp.arrays import Array

# Bins are even in asinh(score), which is fine near zero, where scores crowd, and reaches to ±83.
BINS_PER_UNIT, BINS = 200, 2048


def bins_of(scores: Array) -> Array:
    places = np.arcsinh(np.nan_to_num(scores)) * BINS_PER_UNIT + BINS / 2
    bins: Array = np.clip(places, 0, BINS - 1).astype(np.intp)
    return bins


def bin_scores() -> Array:
    scores: Array = np.sinh((np.arange(BINS) + 0.5 - BINS / 2) / BINS_PER_UNIT)
    return scores


def histogram(scores: Array) -> Array:
    return np.bincount(bins_of(scores), minlength=BINS)


def group_bins(counts: Array, fewest: int) -> Array:
    """Each bin's group, so that every group has at least `fewest` rows, if there are so many.

    >>> group_bins(np.array([1, 0, 2, 5, 1, 2, 1]), 3).tolist()
    [0, 0, 0, 1, 2, 2, 2]
    """
    totals = np.cumsum(counts)
    starts = np.zeros(len(counts), np.int16)
    reached = 0
    while (last := int(totals.searchsorted(reached + fewest))) < len(counts):
        reached = totals[last]
        if totals[-1] - reached >= fewest:
            starts[last + 1] = 1
    return np.cumsum(starts, dtype=np.int16)


def quantile_groups(rows: Array, count: int) -> Array:
    """Join neighbouring groups of so many rows each into `count` of about equal size."""
    joined: Array = ((np.cumsum(rows) - rows / 2) / rows.sum() * count).astype(int)
    return np.minimum(joined, count - 1)


def calibration_points(rows: Array, predicted: Array, seen: Array) -> list[tuple[float, float]]:
    """The means of two sums in up to ten groups."""
    group = quantile_groups(rows, int(np.clip(rows.sum() // 30, 2, 10)))
    sizes, xs, ys = (np.bincount(group, weights) for weights in (rows, predicted, seen))
    return [(x / size, y / size) for size, x, y in zip(sizes, xs, ys, strict=True) if size]
