"""Writing CSV files in which users' text stays text."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv


def csv_bytes(columns: Mapping[str, Any]) -> memoryview:
    """What a spreadsheet would run as a formula gets an apostrophe. Numbers stay as they are.

    >>> print(*bytes(csv_bytes({"=a": ["=1+1", "-1", "@me", "<=50K"]})).decode().split())
    "'=a" "'=1+1" "-1" "'@me" "<=50K"
    """
    table = pa.table(dict(columns))
    sink = pa.BufferOutputStream()
    names = _as_text(pa.array(table.column_names)).to_pylist()
    pa.csv.write_csv(pa.table([_as_text(column) for column in table.columns], names), sink)
    return memoryview(sink.getvalue())


def _as_text(column: Any) -> Any:
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return column
    is_number = pc.match_substring_regex(column, r"^\s*[+-]?[\d.,]*\s*$")
    return pc.if_else(
        is_number, column, pc.replace_substring_regex(column, r"^(\s*[=+@-])", r"'\1")
    )
