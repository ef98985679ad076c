"""Deciding what each column holds: numbers, dates, categories, lists or identifiers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedapp.arrays import Array
from fedapp.errors import FedappError
from fedapp.settings import Reading
from fedapp.tables.reading import dates, identifiers, numbers
from fedapp.tables.reading.cells import Cells
from fedapp.tables.reading.marks import DecimalMarks
from fedapp.tables.reading.text import (
    MOSTLY,
    ROW_BY_ROW,
    as_floats,
    matches,
    share,
    to_categories,
    without,
)
from fedapp.tables.reasons import Reason
from fedapp.tables.schema import Kind
from fedapp.tables.spellings import FEW, MAYBE_MISSING, MISSING, NO, SIGNS, YES, key, value_key


@dataclass
class Typed:
    kind: Kind
    numbers: Array | None = None
    categories: pd.Categorical | None = None
    undecided: pa.ChunkedArray | None = None  # numbers like 1,234, which the other columns settle
    reason: Reason | None = None  # why it counts as an identifier
    is_list: bool = False  # each category is a mixture of options
    unit: str = ""  # that the cells state


@dataclass(frozen=True)
class Text:
    """A column that is more than plain numbers."""

    name: str
    raw: pa.ChunkedArray
    cleaned: pa.ChunkedArray
    distinct: pa.ChunkedArray  # without any that may mean missing; patterns are tried on these


class ColumnReader:
    """Types the columns of one file.

    For a private run, no row may change how another is read. What only the other rows could
    settle is then an error, and a category's spellings are left to the schema.
    """

    def __init__(
        self, cells: Cells, reading: Reading, kinds: Mapping[str, Kind], is_private: bool = False
    ) -> None:
        self.source = cells.source
        self.reading = reading
        self.is_private = is_private
        self.marks = DecimalMarks(reading.decimal, cells.delimiter, is_private)
        self.known = kinds  # from a model that is to score the rows
        self.forced: dict[str, Kind] = {key(name): "number" for name in reading.numeric}
        self.forced |= {key(name): "category" for name in reading.categorical}
        self.required: dict[str, Kind] = {}  # by a task, or by a stored model or run

    def type(self, name: str, column: pa.ChunkedArray) -> Typed:
        wanted = self.known.get(key(name)) or (self.forced | self.required).get(key(name))
        if wanted == "identifier":
            return Typed("identifier")
        if wanted == "category":
            categories = self.categories(name, column)
            if key(name) in self.known or key(name) in self.forced or len(categories.categories):
                return Typed("category", categories=categories)
            return Typed("empty")
        are_codes = not wanted and identifiers.are_codes(name, column)
        are_dates = wanted == "date" or (not wanted and dates.pass_for_numbers(column))
        typed = None if are_codes or are_dates else self._plain_numbers(name, column)
        typed = typed or self._from_text(name, column, wanted, are_codes)
        if wanted or typed.kind != "number" or typed.numbers is None:
            return typed
        reason = identifiers.why_numbers_identify(name, typed.numbers)
        return Typed("identifier", reason=reason) if reason else typed

    def categories(self, name: str, column: pa.ChunkedArray) -> pd.Categorical:
        is_left_to_schema = self.is_private or key(name) in self.known
        return to_categories(self.clean(name, column, SIGNS), is_left_to_schema)

    def clean(
        self, name: str, column: pa.ChunkedArray, kept: tuple[str, ...] = ()
    ) -> pa.ChunkedArray:
        """Trimmed and recoded text, with nulls for missing values."""
        text = pc.utf8_trim_whitespace(column.cast(pa.string()))
        if recode := replacements(self.reading, name):
            coded = text.fill_null("").combine_chunks().dictionary_encode()
            new = [recode.get(value_key(old), old) for old in coded.dictionary.to_pylist()]
            text = pa.chunked_array([pa.array(new, pa.string()).take(coded.indices)])
        if self.known.get(key(name)) == "category":
            return text  # the schema knows which spellings are categories
        return without(text, [spelling for spelling in MISSING if spelling not in kept])

    def require_numbers(self, name: str, column: pa.ChunkedArray) -> Array:
        """From now on the column must hold numbers. Returns which of its rows have one."""
        self.required[key(name)] = "number"
        typed = self.type(name, column)
        if typed.kind == "date":
            raise FedappError(f"{self.where(name)} should hold numbers, but has dates.")
        if typed.undecided is not None:
            return ~np.isnan(numbers.to_numbers(typed.undecided, "point"))
        return np.zeros(len(column), bool) if typed.numbers is None else ~np.isnan(typed.numbers)

    def where(self, name: str) -> str:
        return f"Column {name!r} of {self.source}"

    def _plain_numbers(self, name: str, column: pa.ChunkedArray) -> Typed | None:
        """The common case, at Arrow's speed: numbers as a program writes them."""
        is_text = pa.types.is_string(column.type)
        if replacements(self.reading, name):
            column = self.clean(name, column)
        try:
            values = as_floats(column)
        except pa.ArrowInvalid:
            try:
                values = as_floats(column := self.clean(name, column))
            except pa.ArrowInvalid:
                return None
        if not (is_finite := np.isfinite(values)).any():
            return Typed("empty")
        if is_text and not self.marks.are_plainly_points(column):
            return None
        return Typed("number", values if is_finite.all() else np.where(is_finite, values, np.nan))

    def _from_text(
        self, name: str, column: pa.ChunkedArray, wanted: Kind | None, are_codes: bool
    ) -> Typed:
        cleaned = self.clean(name, column)
        distinct = without(pa.chunked_array([cleaned.unique()]), MAYBE_MISSING).drop_null()
        text = Text(name, column, cleaned, distinct)
        if cleaned.null_count == len(cleaned) or (wanted and not len(distinct)):
            return Typed("empty")
        if are_codes or not len(distinct):
            return self._words(text)
        if not wanted and identifiers.are_numbered_options(distinct, self.reading.decimal):
            return self._words(text)
        is_date = dates.are_dates(distinct)
        if wanted == "date" or share(is_date) >= MOSTLY:
            return self._dates(text, is_date)
        if numbers.are_times(distinct):
            self._refuse_strays(text, matches(distinct, numbers.CLOCK), "times of day")
            return Typed("number", numbers.to_hours(cleaned))
        if wanted and share(pc.is_in(pc.utf8_lower(distinct), pa.array(YES + NO))) == 1:
            answers = pc.index_in(pc.utf8_lower(cleaned), pa.array(NO + YES))
            return Typed("number", as_floats(answers) // len(NO))
        return self._numbers(text, is_wanted=bool(wanted)) or self._words(text)

    def _dates(self, text: Text, is_date: pa.ChunkedArray) -> Typed:
        self._refuse_strays(text, is_date, "dates")
        is_dated = pc.is_in(text.cleaned, text.distinct.filter(is_date).combine_chunks())
        dated = pc.if_else(is_dated, text.cleaned, None)
        where = self.where(text.name)
        days = dates.to_days(dated, self.reading.date_order, where, self.is_private)
        impossible = dated.filter(np.isnan(days)).drop_null().combine_chunks()
        self._refuse_strays(text, pc.invert(pc.is_in(text.distinct, impossible)), "dates")
        return Typed("date", days)

    def _numbers(self, text: Text, is_wanted: bool) -> Typed | None:
        """With separators or a unit. Nothing, if the column is rather one of words or codes."""
        name, distinct = text.name, text.distinct
        units = numbers.units(distinct) if is_wanted or len(distinct) > FEW else []
        unit = units[0] if len(units) == 1 else ""
        candidates = numbers.bare(distinct, unit)
        fits = {mark: matches(candidates, form) for mark, form in numbers.NUMBER.items()}
        mark = max(fits, key=lambda mark: (share(fits[mark]), mark == self.reading.decimal))
        fits_either, fits_both = pc.or_(*fits.values()), pc.and_(*fits.values())
        if share(fits[mark]) < 1:
            if not is_wanted and self._are_words(text, fits_either):
                return None
            self._refuse_strays(text, fits[mark], "numbers")
        is_shown = share(fits["point"]) != share(fits["comma"])
        if self.is_private and (len(units) > 1 or share(fits_either) > share(fits[mark])):
            raise FedappError(
                f"{self.where(name)} mixes units or decimal marks, and only one can count. "
                f"{ROW_BY_ROW}Mend the file."
            )
        bare = numbers.bare(text.cleaned, unit)
        stated = self._stated_unit(text, unit)
        if is_shown:
            self.marks.shown_by(self.where(name), mark, candidates.filter(fits_both))
        elif pc.any(pc.and_(fits[mark], matches(candidates, "[.,]"))).as_py():
            return Typed("number", undecided=bare, unit=stated)
        return Typed("number", numbers.to_numbers(bare, mark), unit=stated)

    def _stated_unit(self, text: Text, unit: str) -> str:
        """It may leave the site, so enough values must have it. `numeric` says to ignore it."""
        if not (unit := unit or numbers.currency(text.distinct)) or key(text.name) in self.forced:
            return ""
        count = pc.sum(pc.match_substring(text.distinct, unit)).as_py()
        return unit if self.known or count >= self.reading.min_count else ""

    def _are_words(self, text: Text, is_number: pa.ChunkedArray) -> bool:
        """Or else they are numbers with a few strays, which a user must decide about."""
        if share(is_number) < MOSTLY or len(text.distinct) <= FEW:
            return True
        strays = text.distinct.filter(pc.invert(is_number))
        are_codes = len(strays) and share(matches(strays, identifiers.LETTERED_CODE)) == 1
        return are_codes or identifiers.numbers_persons(text.name)

    def _words(self, text: Text) -> Typed:
        reason = identifiers.why_text_is_no_category(text.name, text.cleaned)
        is_list = reason != "personal" and identifiers.are_lists(text.distinct)
        if reason and not is_list:
            return Typed("identifier", reason=reason)
        return Typed("category", categories=self.categories(text.name, text.raw), is_list=is_list)

    def _refuse_strays(self, text: Text, fits: pa.ChunkedArray, expected: str) -> None:
        strays = text.distinct.filter(pc.invert(fits))
        if len(strays) and self.forced.get(key(text.name)) != "number":
            as_text = "" if self.known else " To take the column as text, name it in --categorical."
            raise FedappError(
                f"{self.where(text.name)} should hold {expected}, but has {strays[0].as_py()!r}. "
                "Mend the file, or replace the value with --recode. To read all such values as "
                f"missing, name the column in --numeric.{as_text}"
            )


def replacements(reading: Reading, column: str) -> dict[str, str]:
    """What `missing` and `recode` put in place of a column's values. Empty text is missing."""
    found = dict.fromkeys(map(value_key, reading.missing), "")
    for rule in reading.recode:
        if not (parts := re.fullmatch(r"(.+?):(.*)=(.*)", rule)):
            raise FedappError(f"Write the recode {rule!r} as COLUMN:OLD=NEW.")
        if key(parts[1]) == key(column):
            found[value_key(parts[2])] = parts[3].strip()
    return found
