"""Dates as days since 1970. Patterns only tell which form a text has, and pandas parses it."""

import re
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedapp.arrays import Array
from fedapp.errors import FedappError
from fedapp.tables.reading.text import ROW_BY_ROW, as_floats, matches

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_WEEKDAY = r"((mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_YEAR_FIRST = r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}"  # 2024-01-31
_YEAR_LAST = r"(\d{1,2})([-/.])(\d{1,2})[-/.](?:\d{4}|\d{2})"  # 31.01.2024, 1/31/24
_DAY_AND_MONTH = rf"\d{{1,2}}(\.|st|nd|rd|th)?[-/ ]?{_MONTH}|{_MONTH} \d{{1,2}}(st|nd|rd|th)?"
_NAMED_MONTH = rf"({_DAY_AND_MONTH}),?[-/ ]?\d{{2,4}}"  # 31-Jan-24, 31JAN2024, January 31, 2024
_TIME = r"([ T,:]+\d{1,2}:\d{2}.*)?"
_YYYY, _MM = r"((?:19|20)\d\d)", "(0[1-9]|1[0-2])"
_COMPACT = rf"^{_YYYY}{_MM}(0[1-9]|[12]\d|3[01])$"  # 20240131
_YEAR_AND_MONTH, _MONTH_AND_YEAR = rf"^{_YYYY}[-/]{_MM}$", rf"^{_MM}[-/.]{_YYYY}$"
DATE = (
    rf"(?i)^{_WEEKDAY}({_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED_MONTH}){_TIME}$"
    rf"|{_COMPACT}|{_YEAR_AND_MONTH}|{_MONTH_AND_YEAR}"
)
# A spreadsheet's count of days, from 1927 to 2118, in a cell that has lost its format.
SERIAL, SERIAL_OF_1970 = r"^[1-7]\d{4}(\.\d+)?$", 25569

_SHORT_YEAR = r"^((?:\d{1,2}[-/. ]+\w+|[A-Za-z]+\.? \w+)[-/., ]+)(\d{2})((?:[ T,].*)?)$"
_PLAINER = {
    rf"(?i)^{_WEEKDAY}": "",
    _COMPACT: r"\1-\2-\3",
    _YEAR_AND_MONTH: r"\1-\2-01",
    _MONTH_AND_YEAR: r"\2-\1-01",
    r"^(\d{1,2})([A-Za-z]{3})(\d{2,4}):?": r"\1 \2 \3 ",  # as SAS writes it
    # A zone's name says too little, as CST is in China and in Chicago. The clock's time counts.
    r"(\d|[AP]M) ?(?:\(?[A-Z]{3,5}\)?|\[?[A-Za-z]+/[A-Za-z_/]+\]?)$": r"\1",
}
_AS_A_NUMBER = re.compile(f"{_COMPACT}|{_MONTH_AND_YEAR}")
FEWEST_SWAPPED, HEAD_ROWS = 5, 40


def pass_for_numbers(column: pa.ChunkedArray) -> bool:
    """Whether the first rows are mostly like 20240131 or 01.2024."""
    head = column.slice(0, HEAD_ROWS).cast(pa.string()).to_pylist()
    cells = [cell.strip() for cell in head if cell and cell.strip()[:1].isdigit()]
    return sum(bool(_AS_A_NUMBER.match(cell)) for cell in cells) > len(cells) / 2


def are_dates(distinct: pa.ChunkedArray) -> pa.ChunkedArray:
    is_date = matches(distinct, DATE)
    return pc.or_(is_date, matches(distinct, SERIAL)) if pc.any(is_date).as_py() else is_date


def to_days(text: pa.ChunkedArray, order: str, where: str, is_private: bool) -> Array:
    """For texts that `are_dates`. Any that the calendar lacks become NaN."""
    coded = text.combine_chunks().dictionary_encode()
    distinct = coded.dictionary
    for pattern, plain in _PLAINER.items():
        distinct = pc.replace_substring_regex(distinct, pattern, plain, max_replacements=1)
    dates = _with_centuries(distinct.to_pandas().str.strip(), where, is_private)
    is_serial, is_year_first = dates.str.match(SERIAL), dates.str.match(_YEAR_FIRST)
    if is_private and is_serial.any():
        raise FedappError(f"{where} has numbers among its dates. {ROW_BY_ROW}Format them as dates.")
    others = dates[~(is_serial | is_year_first)]
    is_day_first = _is_day_first(others, order, where, is_private)
    moments = _parsed(dates[is_year_first], "ISO8601")
    moments = moments.fillna(_parsed(dates[moments.index[moments.isna()]], "mixed"))
    if _are_swapped(moments, others):
        moments = _swapped_back(moments, order, where, is_private)
    parts = (_days(moments), _days(_parsed(others, "mixed", is_day_first)))
    days = pd.concat([*parts, dates[is_serial].astype(float) - SERIAL_OF_1970]).sort_index()
    return as_floats(pa.chunked_array([pa.array(days, pa.float64()).take(coded.indices)]))


def _parsed(dates: pd.Series, form: str, is_day_first: bool = False) -> pd.Series:
    return pd.to_datetime(dates, format=form, dayfirst=is_day_first, errors="coerce", utc=True)


def _days(moments: pd.Series) -> pd.Series:
    return (moments - pd.Timestamp("1970-01-01", tz="UTC")) / pd.Timedelta(days=1)


def _are_swapped(moments: pd.Series, others: pd.Series) -> bool:
    """A spreadsheet that expects the other order turns 05/04 into the wrong date, and leaves 16/04
    as text. So all of its dates then have a day up to 12, and none of the texts has."""
    parts = others.str.extract(f"^{_YEAR_LAST}").dropna()[[0, 2]].astype(int)
    are_all_left = len(parts) == len(others) > 0 and (parts.max(axis=1) > 12).all()
    return bool(are_all_left and len(moments) >= FEWEST_SWAPPED and moments.dt.day.max() <= 12)


def _swapped_back(moments: pd.Series, order: str, where: str, is_private: bool) -> pd.Series:
    if order == "auto" or is_private:
        remedy = "" if is_private else " To swap them back, set --date-order to that of the texts."
        raise FedappError(
            f"{where} mixes dates with texts such as 16/04/2024, and no date has a day above 12. "
            f"So Excel has swapped day and month in those cells. Export it afresh.{remedy}"
        )
    return _parsed(moments.dt.strftime("%Y-%d-%mT%H:%M:%S"), "ISO8601")


def _with_centuries(dates: pd.Series, where: str, is_private: bool) -> pd.Series:
    """A two-digit year is in the past, unless no year in the column is over ten years ahead."""
    parts = dates.str.extract(_SHORT_YEAR).dropna()
    years = parts[1].astype(int)
    now = date.today().year % 100
    if is_private and years.between(now + 1, now + 10).any():
        raise FedappError(
            f"{where} has two-digit years that could be past or to come. {ROW_BY_ROW}Export them "
            "with four digits."
        )
    latest = now if (years > now + 10).any() else now + 10
    whole = (years + np.where(years > latest, 1900, 2000)).astype(str)
    return dates.mask(dates.index.isin(parts.index), parts[0] + whole + parts[2])


def _is_day_first(dates: pd.Series, order: str, where: str, is_private: bool) -> bool:
    parts = dates.str.extract(f"^{_YEAR_LAST}").dropna()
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
