"""Small steps on a column of text."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedapp.arrays import Array
from fedapp.tables.spellings import category_key, placeholders

MOSTLY = 0.9
ROW_BY_ROW = "Under differential privacy, the other rows must not decide that. "


def without(text: pa.ChunkedArray, spellings: Iterable[str]) -> pa.ChunkedArray:
    is_missing = pc.is_in(pc.utf8_lower(text), pa.array(spellings, pa.string()))
    return pc.if_else(is_missing, None, text)


def matches(text: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(text, pattern)


def share(flags: pa.ChunkedArray) -> float:
    return float(pc.mean(flags).as_py())


def as_floats(column: pa.ChunkedArray) -> Array:
    numbers: Array = column.cast(pa.float64(), safe=False).to_numpy()
    return numbers


def to_categories(text: pa.ChunkedArray, keeps_spellings: bool = False) -> pd.Categorical:
    """Merge the spellings of each category under the most frequent one, and drop placeholders.
    With `keeps_spellings` both are left to the schema, so that no row affects another."""
    coded = text.combine_chunks().dictionary_encode()
    spellings: list[str] = coded.dictionary.to_pylist()
    codes = coded.indices.fill_null(-1).to_numpy()
    counts = np.bincount(codes + 1, minlength=len(spellings) + 1)[1:]
    keys = [(category_key(name), name if keeps_spellings else "") for name in spellings]
    missing = set() if keeps_spellings else placeholders({name for name, _ in keys})
    chosen: dict[tuple[str, str], str] = {}
    for index in np.argsort(-counts, kind="stable").tolist():
        if keys[index][0] not in missing:
            chosen.setdefault(keys[index], spellings[index])
    position = {name: index for index, name in enumerate(sorted(chosen))}
    merged = np.array([position.get(name, -1) for name in keys] + [-1], np.int32)
    categories = pd.Index([chosen[name] for name in position], dtype=object)
    return pd.Categorical.from_codes(merged[codes], categories, validate=False)
