"""Users' text on its way into a CSV file."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc


def as_text(column: Any) -> Any:
    """Put an apostrophe before what a spreadsheet would run as a formula. Numbers stay as they are.

    >>> as_text(pa.array(["=1+1", "-1", "@me", "<=50K", "-"])).to_pylist()
    ["'=1+1", '-1', "'@me", '<=50K', '-']
    """
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return column
    is_harmless = pc.match_substring_regex(column, r"^\s*[+-]?[\d.,]*\s*$")
    return pc.if_else(
        is_harmless, column, pc.replace_substring_regex(column, r"^(\s*[=+@-])", r"'\1")
    )
