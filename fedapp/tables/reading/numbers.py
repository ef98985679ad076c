"""Numbers as people write them: with separators, units or a sign behind, and times of day."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedapp.arrays import Array
from fedapp.tables.reading.text import MOSTLY, as_floats, matches, share

_SPACES = r" '’\x{a0}\x{202f}\x{2009}"  # noqa: RUF001
_UNITS = r"[$€£¥%]"
# By the decimal mark: digits, plain or in groups of thousands, then any fraction and exponent.
NUMBER = {
    mark: rf"^[+-]?((\d+|[1-9]\d{{0,2}}([{group}{_SPACES}]\d{{2,3}})*[{group}{_SPACES}]\d{{3}})"
    rf"([{point}]\d*)?|[{point}]\d+)([eE][+-]?\d+)?$"
    for mark, point, group in (("point", ".", ","), ("comma", ",", "."))
}
CLOCK = (
    r"(?i)^(?P<h>\d{1,3}):(?P<m>[0-5]\d)(?::(?P<s>[0-5]\d(?:\.\d+)?))? ?(?:(?P<half>[ap])\.?m\.?)?$"
)


def units(text: pa.ChunkedArray) -> list[str]:
    """Those that follow the numbers, as in "72 kg"."""
    found = pc.extract_regex(text, r"^[-+\d., ]*\d ?(?P<unit>[\pL°][\pL\pN/°]*)$").drop_null()
    return list(pc.struct_field(found, 0).unique().to_pylist())


def currency(text: pa.ChunkedArray) -> str:
    """The first such sign, or a per cent sign."""
    found = pc.extract_regex(text, f"(?P<sign>{_UNITS})").drop_null()
    return str(found[0]["sign"]) if len(found) else ""


def bare(text: pa.ChunkedArray, unit: str) -> pa.ChunkedArray:
    """Numbers without their unit, currency or per cent sign, in the keyboard's characters."""
    if unit:
        text = pc.replace_substring_regex(text, f" ?{unit}$", "")
    signed = pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "\N{MINUS SIGN}", "-")
    # Accountants put a negative amount in brackets, or its sign behind it.
    signed = pc.replace_substring_regex(signed, r"^\((.*\d.*)\)$|^([^-]*\d) ?-$", r"-\1\2")
    return pc.replace_substring_regex(signed, rf"[{_SPACES}]?{_UNITS}[{_SPACES}]?", "")


def to_numbers(text: pa.ChunkedArray, mark: str) -> Array:
    """Parse with a known decimal mark. Whatever is no number becomes NaN."""
    valid = pc.if_else(matches(text, NUMBER[mark]), text, None)
    group = "," if mark == "point" else "."
    digits = pc.replace_substring_regex(valid, f"[{group}{_SPACES}]", "")
    return as_floats(pc.replace_substring(digits, ",", "."))


def are_times(distinct: pa.ChunkedArray) -> bool:
    """Titres, such as 1:16 and 1:32, are none."""
    return share(matches(distinct, CLOCK)) >= MOSTLY and share(matches(distinct, r"^1:\d+$")) < 1


def to_hours(text: pa.ChunkedArray) -> Array:
    """
    >>> to_hours(pa.chunked_array([["20:30", "12:15 AM", "1:00:36 pm", "soon"]])).tolist()
    [20.5, 0.25, 13.01, nan]
    """
    parts = pc.extract_regex(text, CLOCK)
    hours, minutes, seconds = (
        as_floats(pc.utf8_lpad(pc.struct_field(parts, name), 1, "0")) for name in "hms"
    )
    half = pc.utf8_lower(pc.struct_field(parts, "half")).to_numpy()
    hours = np.where(half == "", hours, hours % 12 + 12 * (half == "p"))
    result: Array = hours + minutes / 60 + seconds / 3600
    return result
