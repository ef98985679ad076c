"""Rows that are copies of each other, and so must not be both trained on and tested."""

from itertools import chain

import numpy as np
import pandas as pd

from fedapp.arrays import Array
from fedapp.tables.table import Table

BY_CHANCE = 0.01  # the number of equal rows that chance would make, below which they are copies
SAMPLE = 20_000  # rows, to tell how common a value is
STRIDE = 4  # columns between two looks at which rows are still equal


def originals(table: Table) -> Array | None:
    """For each row, the first that it is a copy of, or itself. Nothing, if there are no copies.

    Among a few columns with few values, many rows are equal by chance, and are no copies.
    """
    texts = (text for text in (*table.texts.values(), table.labels) if text is not None)
    columns = list(chain(table.numbers, (text.codes for text in texts)))
    rows = np.arange(table.rows)
    hashes = np.zeros(table.rows, np.uint64)
    for start in range(0, len(columns), STRIDE):
        for column in columns[start : start + STRIDE]:
            hashes = pd.util.hash_array(hashes ^ column[rows].astype(float).view(np.uint64))
        is_repeated = pd.Series(hashes).duplicated(keep=False).to_numpy()
        rows, hashes = rows[is_repeated], hashes[is_repeated]
        if not len(rows):
            return None
    expected = np.full(len(rows), float(table.rows))
    for column in columns:
        sample = np.sort(column[:: 1 + table.rows // SAMPLE])
        equal = sample.searchsorted(column[rows], "right") - sample.searchsorted(column[rows])
        expected *= np.maximum(equal, 1) / len(sample)
    rows, hashes = rows[expected < BY_CHANCE], hashes[expected < BY_CHANCE]
    _, firsts, kinds = np.unique(hashes, return_index=True, return_inverse=True)
    found = np.arange(table.rows)
    found[rows] = rows[firsts][kinds]
    return found if len(rows) else None
