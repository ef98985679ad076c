"""Finding columns that all but give away the label."""

import numpy as np
import pandas as pd

from fedapp.arrays import Array
from fedapp.tables.table import Table

FEWEST_ERRORS, MOST_ROWS = 25, 20_000


def telltale_columns(table: Table, rows: Array) -> list[str]:
    """Columns that alone account for nearly all of the label's variation."""
    rows = rows[:: 1 + len(rows) // MOST_ROWS]
    found = _telling_amounts(table, rows) if table.labels is None else _telling_classes(table, rows)
    return [name for name in found if name != table.amount]


def _telling_amounts(table: Table, rows: Array) -> list[str]:
    amounts = pd.Series(table.amounts[rows])
    if len(rows) < 2 * FEWEST_ERRORS:
        return []
    with np.errstate(all="ignore"):
        likeness = pd.DataFrame(table.numbers[:, rows].T).corrwith(amounts).abs()
    return [name for name, r in zip(table.number_names, likeness, strict=True) if r > 0.995]


def _telling_classes(table: Table, rows: Array) -> list[str]:
    assert table.labels is not None
    _, labels, totals = np.unique(table.labels.codes[rows], return_inverse=True, return_counts=True)
    if (errors_of_guessing := len(rows) - totals.max()) < FEWEST_ERRORS:
        return []
    found = []
    for name, text in table.texts.items():
        cells = (text.codes[rows].astype(np.intp) + 1) * len(totals) + labels
        counts = np.bincount(cells, minlength=(len(text.categories) + 1) * len(totals))
        counts = counts.reshape(-1, len(totals))
        right = counts.max(axis=1)[counts.sum(axis=1) > 1].sum()
        if len(rows) - right <= 0.05 * errors_of_guessing:
            found.append(name)
    by_class = np.argsort(labels, kind="stable")
    starts = np.cumsum(totals) - totals
    for span, block in table.number_blocks(np.arange(len(table.number_names)), rows[by_class]):
        # Classes whose central ranges do not overlap are told apart by thresholds.
        block = np.nan_to_num(block, nan=-np.finfo(float).max)
        for start, total in zip(starts, totals, strict=True):
            block[:, start : start + total].sort(axis=1)
        low = block[:, starts + totals // 50]
        high = block[:, starts + totals - 1 - totals // 50]
        apart: Array = np.asarray(
            (np.sort(high, axis=1)[:, :-1] < np.sort(low, axis=1)[:, 1:]).all(axis=1)
        )
        found += [
            name for name, tells in zip(table.number_names[span], apart, strict=True) if tells
        ]
    return found
