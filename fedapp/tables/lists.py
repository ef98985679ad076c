"""Columns whose cells list several options."""

import numpy as np
import pandas as pd
import pyarrow as pa

from fedapp.arrays import Array
from fedapp.tables.spellings import category_key, options_in


def each_option(column: pd.Categorical, rows: Array) -> tuple[Array, pd.Categorical]:
    """One entry for each option of these rows: its place among them, and the option. A row
    without any has one that is missing.

    >>> places, options = each_option(pd.Categorical(["a, b", None, "b"]), np.arange(3))
    >>> places.tolist(), options.codes.tolist()
    ([0, 0, 1, 2], [0, 1, -1, 1])
    """
    cells = [
        list({category_key(option): option for option in options_in(cell)}.values())
        for cell in (*column.categories, "")
    ]
    listed = pa.array(cells, pa.list_(pa.string())).take(
        np.mod(column.codes[rows], len(cells), dtype=int)
    )
    known = pd.Index(sorted({option for cell in cells for option in cell} - {""}), dtype=object)
    options = pd.Categorical.from_codes(known.get_indexer(listed.flatten().to_pandas()), known)
    return listed.value_parent_indices().to_numpy(), options
