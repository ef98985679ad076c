"""Deciding whether each column holds numbers, dates, categories or identifiers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedapp.arrays import Array
from fedapp.errors import FedappError
from fedapp.settings import Reading
from fedapp.tables import values
from fedapp.tables.cells import Cells, key
from fedapp.tables.identifiers import is_id_header, numbers_identify, text_identifies
from fedapp.tables.values import FEW, share

Kind = Literal["number", "date", "category", "identifier", "empty"]
MOSTLY = 0.9


@dataclass
class Typed:
    kind: Kind
    numbers: Array | None = None
    categories: pd.Categorical | None = None
    undecided: pa.ChunkedArray | None = None  # numbers like 1,234, which the other columns settle


class ColumnReader:
    """Types the columns of one file, which share a decimal mark.

    For a private run, no row may change how another is read. What only the other rows could
    settle is then an error, and a category's spellings are left to the schema.
    """

    def __init__(
        self, cells: Cells, reading: Reading, kinds: Mapping[str, Kind], is_private: bool = False
    ) -> None:
        self.source, self.delimiter, self.reading = cells.source, cells.delimiter, reading
        self.is_private = is_private
        self.known = kinds
        self.forced: dict[str, Kind] = {key(name): "number" for name in reading.numeric}
        self.forced |= {key(name): "category" for name in reading.categorical}
        self.required: dict[str, Kind] = {}
        self.marks: set[str] = set()

    def categories(self, name: str, column: pa.ChunkedArray) -> pd.Categorical:
        is_left_to_schema = self.is_private or key(name) in self.known
        return values.to_categories(self.clean(name, column, values.SIGNS), is_left_to_schema)

    def clean(
        self, name: str, column: pa.ChunkedArray, kept: tuple[str, ...] = ()
    ) -> pa.ChunkedArray:
        """Trimmed and recoded text, with nulls for missing values."""
        text = pc.utf8_trim_whitespace(column.cast(pa.string()))
        if recode := replacements(self.reading, name):
            coded = text.fill_null("").combine_chunks().dictionary_encode()
            new = [
                recode.get(values.category_key(old), old) for old in coded.dictionary.to_pylist()
            ]
            text = pa.chunked_array([pa.array(new, pa.string()).take(coded.indices)])
        if self.known.get(key(name)) == "category":
            return text  # the schema knows which spellings are categories
        return values.without(text, [m for m in values.MISSING if m not in kept])

    def type(self, name: str, column: pa.ChunkedArray) -> Typed:
        wanted = (self.forced | self.required).get(key(name))
        wanted = self.known.get(key(name), wanted)
        if wanted == "category":
            categories = self.categories(name, column)
            is_named = key(name) in self.known or key(name) in self.forced
            if is_named or len(categories.categories):
                return Typed("category", categories=categories)
            wanted = None
        plain = None if wanted == "date" else self._plain(name, column)
        typed = plain or self._parse(name, column, wanted)
        if wanted or typed.kind != "number" or typed.numbers is None:
            return typed
        return Typed("identifier") if numbers_identify(name, typed.numbers) else typed

    def require_numbers(self, name: str, column: pa.ChunkedArray) -> Array:
        """From now on the column must hold numbers. Returns which of its rows have one."""
        self.required[key(name)] = "number"
        typed = self.type(name, column)
        if typed.kind == "date":
            raise FedappError(f"{self._where(name)} should hold numbers, but has dates.")
        if typed.undecided is not None:
            return ~np.isnan(values.to_numbers(typed.undecided, "point"))
        return np.zeros(len(column), bool) if typed.numbers is None else ~np.isnan(typed.numbers)

    def settle(self, name: str, text: pa.ChunkedArray) -> Array:
        """Read numbers that both decimal marks fit, once every other column has been seen."""
        is_shown = self.reading.decimal == "auto" and len(self.marks) == 1
        mark = next(iter(self.marks)) if is_shown else self._stated_mark(text)
        if self.is_private or not mark:
            self._require_mark(name, text, mark)
        return values.to_numbers(text, mark)

    def _stated_mark(self, text: pa.ChunkedArray) -> str:
        """The mark of numbers like 1.234 by the settings and the delimiter alone, if any."""
        if self.reading.decimal != "auto":
            return self.reading.decimal
        has_comma = pc.any(pc.match_substring(text, ",")).as_py()
        return "" if has_comma or self.delimiter == ";" else "point"

    def _require_mark(self, name: str, either_way: pa.ChunkedArray, mark: str) -> None:
        """Stop unless numbers that fit both marks would get this one by themselves."""
        examples = either_way.filter(values.matches(either_way, "[.,]"))
        if len(examples) and not (mark and mark == self._stated_mark(examples)):
            raise FedappError(
                f"{self._where(name)} has numbers such as {examples[0]}, whose mark could be a "
                f"decimal or a thousands separator. {values.ROW_BY_ROW * bool(mark)}"
                "Set --decimal to point or comma."
            )

    def _where(self, name: str) -> str:
        return f"Column {name!r} of {self.source}"

    def _plain(self, name: str, column: pa.ChunkedArray) -> Typed | None:
        """The common case, at Arrow's speed: numbers as a program writes them."""
        is_text = pa.types.is_string(column.type)
        if replacements(self.reading, name):
            cleaned = self.clean(name, column)
            column = cleaned if is_text else cleaned.cast(pa.float64())
        try:
            numbers = values.as_floats(column)
        except pa.ArrowInvalid:
            try:
                column = self.clean(name, column)
                numbers = values.as_floats(column)
            except pa.ArrowInvalid:
                return None
        if not (finite := np.isfinite(numbers)).any():
            return Typed("empty")
        head = column.slice(0, 1000)
        if is_text and any(
            pc.any(pc.match_substring(part, ".")).as_py() for part in (head, column)
        ):
            fit_commas = values.matches(head, values.NUMBER["comma"])
            is_in_doubt = self.is_private and self._stated_mark(head) != "point"
            if is_in_doubt or pc.all(fit_commas, min_count=0).as_py():
                return None
            self.marks.add("point")
        return Typed("number", numbers if finite.all() else np.where(finite, numbers, np.nan))

    def _parse(self, name: str, column: pa.ChunkedArray, wanted: Kind | None) -> Typed:
        text = self.clean(name, column)
        # Patterns are tried on the distinct values, which in a category are few.
        distinct = values.without(pa.chunked_array([text.unique()]), values.MAYBE_MISSING)
        distinct = distinct.drop_null()
        if not len(distinct):
            is_empty = wanted or text.null_count == len(text)
            return Typed("empty") if is_empty else self._text(name, column, text)
        dates = values.matches(distinct, values.DATE)
        if wanted == "date" or share(dates) >= MOSTLY:
            dated = pc.if_else(pc.is_in(text, distinct.filter(dates).combine_chunks()), text, None)
            days = values.to_days(
                dated, self.reading.date_order, self._where(name), self.is_private
            )
            present = values.without(text, values.MAYBE_MISSING)
            self._refuse_strays(name, present.filter(np.isnan(days)).drop_null(), "dates")
            return Typed("date", days)
        units = values.units(distinct) if wanted or len(distinct) > FEW else []
        unit = units[0] if len(units) == 1 else ""
        candidates = values.bare(distinct, unit)
        fits = {mark: values.matches(candidates, form) for mark, form in values.NUMBER.items()}
        shares = {mark: share(fit) for mark, fit in fits.items()}
        best = max(shares, key=lambda mark: (shares[mark], mark == self.reading.decimal))
        if shares[best] < 1:
            is_mostly_numbers = share(pc.or_(*fits.values())) >= MOSTLY and len(distinct) > FEW
            if not wanted and (not is_mostly_numbers or is_id_header(name, len(distinct))):
                return self._text(name, column, text)
            self._refuse_strays(name, distinct.filter(pc.invert(fits[best])), "numbers")
        if self.is_private:
            if len(units) > 1 or share(pc.or_(*fits.values())) > shares[best]:
                raise FedappError(
                    f"{self._where(name)} mixes units or decimal marks, and only one can count. "
                    f"{values.ROW_BY_ROW}Mend the file."
                )
            if shares["point"] != shares["comma"]:
                self._require_mark(name, candidates.filter(pc.and_(*fits.values())), best)
        if shares["point"] != shares["comma"]:
            self.marks.add(best)
        elif pc.any(pc.and_(fits[best], values.matches(candidates, "[.,]"))).as_py():
            return Typed("number", undecided=values.bare(text, unit))
        return Typed("number", values.to_numbers(values.bare(text, unit), best))

    def _text(self, name: str, column: pa.ChunkedArray, cleaned: pa.ChunkedArray) -> Typed:
        if text_identifies(name, cleaned):
            return Typed("identifier")
        return Typed("category", categories=self.categories(name, column))

    def _refuse_strays(self, name: str, strays: pa.ChunkedArray, expected: str) -> None:
        if len(strays) and self.forced.get(key(name)) != "number":
            raise FedappError(
                f"{self._where(name)} should hold {expected}, but has {strays[0].as_py()!r}. Mend "
                "the file, or use --recode to replace the value, --numeric to read all such "
                "values as missing, or --categorical to treat the column as text."
            )


def replacements(reading: Reading, column: str) -> dict[str, str]:
    """What `missing` and `recode` put in place of a column's values. Empty text is missing."""
    found = dict.fromkeys(map(values.category_key, reading.missing), "")
    for rule in reading.recode:
        if not (parts := re.fullmatch(r"(.+?):(.*)=(.*)", rule)):
            raise FedappError(f"Write the recode {rule!r} as COLUMN:OLD=NEW.")
        if key(parts[1]) == key(column):
            found[values.category_key(parts[2])] = parts[3].strip()
    return found
