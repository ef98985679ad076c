"""What the text in a column means: missing values, numbers, dates and categories."""

import re
from collections.abc import Iterable, Set
from datetime import date
from decimal import Decimal
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedapp.arrays import Array
from fedapp.errors import FedappError
from fedapp.tables.cells import key

FEW = 20  # so many distinct values may well be categories
MISSING = (
    "", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "\\n", "?", "-", "--", ".",
    "\N{EN DASH}", "\N{EM DASH}", "#div/0!", "#value!", "#null!", "#num!", "#ref!",
)  # fmt: skip
# These can be real categories, so they count as missing only among numbers, dates or yes and no.
MAYBE_MISSING = ("none", "nil", "missing", "unknown", "not available", "inf", "-inf")
SIGNS = ("-", "--")  # values beside "+", and otherwise missing
YES_AND_NO = frozenset({"yes", "no", "true", "false", "y", "n"})

ROW_BY_ROW = "Under differential privacy, the other rows must not decide that. "

_SPACES = r" '’\x{a0}\x{202f}\x{2009}"  # noqa: RUF001
_UNITS = r"[$€£¥%]"
NUMBER = {
    mark: rf"^[+-]?((\d+|[1-9]\d{{0,2}}([{group}{_SPACES}]\d{{2,3}})*[{group}{_SPACES}]\d{{3}})"
    rf"([{point}]\d*)?|[{point}]\d+)([eE][+-]?\d+)?$"
    for mark, point, group in (("point", ".", ","), ("comma", ",", "."))
}
_PLAIN_NUMBER = re.compile(r"[+-]?(\d{1,40}([.,]0*)?|\d{0,40}\.\d{1,40})")
_TIME = r"([ T,]+\d{1,2}:\d{2}.*)?$"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_FIRST = r"^\d{4}[-/.]\d{1,2}[-/.]\d{1,2}"
_YEAR_LAST = r"^(\d{1,2})([-/.])(\d{1,2})[-/.](?:\d{4}|\d{2})"
_SHORT_YEAR = r"^((?:\d{1,2}[-/. ]+\w+|[A-Za-z]+\.? \w+)[-/., ]+)(\d{2})((?:[ T,].*)?)$"
_NAMED_MONTH = rf"^(\d{{1,2}}\.?[ -]{_MONTH}|{_MONTH} \d{{1,2}})(st|nd|rd|th)?,?[ -]\d{{2,4}}"
DATE = rf"(?i)({_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED_MONTH}){_TIME}"


@lru_cache(maxsize=1 << 15)
def category_key(text: str) -> str:
    """What two spellings of a category have in common.

    >>> [category_key(text) for text in ("1", "1.0", "1,0", "2.50", " Yes.", "10")]
    ['1', '1', '1', '2.5', 'yes', '10']
    """
    folded = key(text)
    if _PLAIN_NUMBER.fullmatch(folded) and not re.match(r"0\d|.*,000$", folded):
        digits = f"{Decimal(folded.replace(',', '.')):f}"
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return folded.rstrip(".") or folded


def placeholders(keys: Set[str]) -> set[str]:
    """Those of a column's category keys that, by the company they keep, mean a missing value.

    >>> placeholders({"yes", "no", "none"}), placeholders({"mild", "none", "+", "-"})
    ({'none'}, set())
    """
    found = set() if "+" in keys else set(SIGNS) & keys
    rest = keys - found - {"", *MAYBE_MISSING}
    if len(rest) == 2 and rest <= YES_AND_NO:
        found |= set(MAYBE_MISSING) & keys - {"unknown"}
    return found


def without(text: pa.ChunkedArray, spellings: Iterable[str]) -> pa.ChunkedArray:
    is_missing = pc.is_in(pc.utf8_lower(text), pa.array(spellings, pa.string()))
    return pc.if_else(is_missing, None, text)


def matches(text: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(text, pattern)


def share(flags: pa.ChunkedArray) -> float:
    return float(pc.mean(flags).as_py())


def units(text: pa.ChunkedArray) -> list[str]:
    """Those that follow the numbers, as in "72 kg"."""
    found = pc.extract_regex(text, r"^[-+\d., ]*\d ?(?P<unit>[\pL°][\pL\pN/°]*)$").drop_null()
    return list(pc.struct_field(found, 0).unique().to_pylist())


def bare(text: pa.ChunkedArray, unit: str) -> pa.ChunkedArray:
    """Numbers without their unit, currency or per cent sign, in the keyboard's characters."""
    if unit:
        text = pc.replace_substring_regex(text, f" ?{unit}$", "")
    signed = pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "\N{MINUS SIGN}", "-")
    bracketed = pc.replace_substring_regex(signed, r"^\((.*\d.*)\)$", r"-\1")
    return pc.replace_substring_regex(bracketed, rf"[{_SPACES}]?{_UNITS}[{_SPACES}]?", "")


def to_numbers(text: pa.ChunkedArray, mark: str) -> Array:
    """Parse with a known decimal mark. Whatever is no number becomes NaN."""
    valid = pc.if_else(matches(text, NUMBER[mark]), text, None)
    group = "," if mark == "point" else "."
    digits = pc.replace_substring_regex(valid, f"[{group}{_SPACES}]", "")
    return as_floats(pc.replace_substring(digits, ",", "."))


def as_floats(column: pa.ChunkedArray) -> Array:
    numbers: Array = column.cast(pa.float64(), safe=False).to_numpy()
    return numbers


def to_days(text: pa.ChunkedArray, order: str, where: str, is_private: bool) -> Array:
    """Dates as days since 1970. Any that the calendar lacks become NaN."""
    coded = text.combine_chunks().dictionary_encode()
    distinct = _with_centuries(coded.dictionary.to_pandas(), where, is_private)
    days = _days(distinct, "ISO8601")
    if len(others := distinct[days.isna()]):
        year_first = others.str.match(_YEAR_FIRST)
        days = days.fillna(_days(others[year_first], "mixed"))
        day_first = _is_day_first(others, order, where, is_private)
        days = days.fillna(_days(others[~year_first], "mixed", day_first))
    return as_floats(pa.chunked_array([pa.array(days, pa.float64()).take(coded.indices)]))


def _with_centuries(dates: pd.Series, where: str, is_private: bool) -> pd.Series:
    """A two-digit year is in the past, unless no year in the column is over ten years ahead."""
    parts = dates.str.extract(_SHORT_YEAR).dropna()
    years, now = parts[1].astype(int), date.today().year % 100
    if is_private and years.between(now + 1, now + 10).any():
        raise FedappError(
            f"{where} has two-digit years that could be past or to come. {ROW_BY_ROW}Export them "
            "with four digits."
        )
    latest = now if (years > now + 10).any() else now + 10
    whole = (years + np.where(years > latest, 1900, 2000)).astype(str)
    return dates.mask(dates.index.isin(parts.index), parts[0] + whole + parts[2])


def _days(dates: pd.Series, form: str, day_first: bool = False) -> pd.Series:
    parsed = pd.to_datetime(dates, format=form, dayfirst=day_first, errors="coerce", utc=True)
    return (parsed - pd.Timestamp("1970-01-01", tz="UTC")) / pd.Timedelta(days=1)


def _is_day_first(dates: pd.Series, order: str, where: str, is_private: bool) -> bool:
    parts = dates.str.extract(_YEAR_LAST).dropna()
    first, second = parts[0].astype(int), parts[2].astype(int)
    shown = {"day-first": (first > 12).any(), "month-first": (second > 12).any()}
    if all(shown.values()):
        raise FedappError(f"{where} has dates with the day first and with the month first.")
    is_open = (first != second) & (first <= 12) & (second <= 12)
    is_day_first = shown["day-first"] if any(shown.values()) else order != "month-first"
    # Without the other dates, only a setting or dots, which mean day first, would settle it.
    is_unsettled = order == "auto" and (is_open & (parts[1] != ".")).any()
    is_overruled = is_open.any() and is_day_first != (order != "month-first")
    if (is_unsettled or is_overruled) and (is_private or not any(shown.values())):
        raise FedappError(
            f"{where} has dates such as {dates[parts.index[is_open]].iloc[0]}, which could start "
            f"with the day or the month. {ROW_BY_ROW * is_private}Set --date-order to day-first "
            "or month-first."
        )
    return bool(is_day_first)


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


def number_text(value: float, is_date: bool = False, digits: int = 6) -> str:
    """
    >>> number_text(1234567.8, digits=3), number_text(0.25), number_text(365.0, is_date=True)
    ('1,234,568', '0.25', '1971-01-01')
    """
    if is_date:
        return str(np.datetime64(round(value), "D"))
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.{digits}g}"
