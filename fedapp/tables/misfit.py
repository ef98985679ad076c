"""Where new rows do not fit a stored model's schema: rows to score, or other sites' summaries."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from fedapp.arrays import Array
from fedapp.errors import FedappError, listed
from fedapp.tables.classes import class_counts
from fedapp.tables.encoding import recode
from fedapp.tables.findings import SUSPECT_ROWS, folded, has_other_unit
from fedapp.tables.lists import each_option
from fedapp.tables.merging import agreed_units, column_kinds, value_counts
from fedapp.tables.numbers import stack_numbers
from fedapp.tables.schema import Number, Schema
from fedapp.tables.spellings import key, number_text, options_in, position_of, positions_of
from fedapp.tables.summary import Summaries
from fedapp.tables.table import Table

FAR = 3.0  # standard deviations beyond the usual values
SHIFTED = 3.0  # standard deviations between two means
NORMAL_TAIL = 3.0  # standard deviations from the mean to the usual values' end
CHECK = "Check its unit, and whether a number stands for a missing value."


def misfit_rows(table: Table, schema: Schema) -> list[str]:
    """For rows that are about to be scored. Another stated unit is an error."""
    agreed_units({"these rows": table.units}, schema)
    numbers = dict(zip(map(key, table.number_names), table.numbers, strict=True))
    texts = {key(name): text for name, text in table.texts.items()}
    rows = np.arange(table.rows)
    empty = []
    odd = list[str]()
    unseen = []
    for number in schema.numbers:
        values = numbers.get(key(number.name), np.empty(0))
        if len(values := values[~np.isnan(values)]):
            odd += _odd_values(number, values)
        if _is_empty(len(values), table.rows, number.has_missing):
            empty.append(number.name)
    for category in schema.categories:
        column = texts[key(category.name)]
        column = each_option(column, rows)[1] if category.is_list else column
        codes = recode(column, np.arange(len(column)), ("", *filter(None, category.values)))
        if _is_empty(int(np.count_nonzero(codes)), table.rows, "" in category.values):
            empty.append(category.name)
        if count := int((codes < 0).sum()):
            unseen.append(f"{category.name!r} in {count:,} rows")
    found = folded(odd, "columns")
    if empty:
        found.append(
            f"Empty or mostly empty, where training had values: {listed(map(repr, empty))}."
        )
    if unseen:
        found.append(f"The model has not seen some values of {listed(unseen)}. --recode maps them.")
    return found


def _is_empty(filled: int, rows: int, had_missing: bool) -> bool:
    return rows > 1 and not filled if had_missing else filled < rows / 2


def _odd_values(number: Number, values: Array) -> Iterator[str]:
    """Later dates are to be expected, and so are far values on the side of a long tail."""
    if number.is_date:
        return
    low, high = number.usual or (number.mean - 3 * number.spread, number.mean + 3 * number.spread)
    tails = np.maximum([number.mean - low, high - number.mean], number.spread / 10)
    below, above = FAR * np.maximum(number.spread, tails / NORMAL_TAIL) * tails / tails.min()
    far = values[(values < low - below) | (values > high + above)]
    if len(far) > len(values) / 2 or _is_shifted(number, len(values), values.mean(), values.std()):
        usual = f"but {_text(number.mean)} in training"
        yield f"Column {number.name!r} averages {_text(values.mean())}, {usual}. {CHECK}"
    elif len(far):
        rows = f"{len(far):,} rows" if len(far) > 1 else "one row"
        yield (
            f"Column {number.name!r} has a value such as {_text(far[0])} in {rows}, where training "
            f"had about {_text(low)} to {_text(high)}. {CHECK}"
        )


def _is_shifted(number: Number, count: float, mean: float, spread: float) -> bool:
    if count < SUSPECT_ROWS or number.is_date or (number.usual == (0, 1) and 0 <= mean <= 1):
        return False
    is_mostly_zero = not mean and number.usual and not number.usual[0]
    is_rescaled = has_other_unit(mean, spread, number.mean, number.spread) and not is_mostly_zero
    return bool(is_rescaled or abs(mean - number.mean) > SHIFTED * number.spread)


def check_kinds(summaries: Summaries, schema: Schema) -> None:
    """A number that a site reads as text would be missing in every row."""
    agreed_units({site: own.units for site, own in summaries.items()}, schema)
    expected = {key(name): kind for name, kind in schema.kinds.items()}
    for site, summary in summaries.items():
        for name, kind in column_kinds(summary).items():
            if (wanted := expected.get(key(name), kind)) != kind:
                raise FedappError(
                    f"The model takes column {name!r} as a {wanted}, but {site} reads a {kind}. "
                    "That site can use --numeric, --categorical, --recode or --drop."
                )


def misfit_sites(summaries: Summaries, schema: Schema) -> Iterator[str]:
    """For sites whose summaries had no part in the schema."""
    classes = positions_of(schema.classes)
    if new := [name for name in class_counts(summaries) if position_of(name, classes) < 0]:
        yield f"The model has no class {listed(new)}, so those rows are left out."
    counted = {key(name): own for name, (own, _) in value_counts(summaries).items()}
    values = []
    for category in schema.categories:
        positions = positions_of(("", *category.values))
        seen = list(counted.get(key(category.name), ()))
        seen = sorted({*chain(*map(options_in, seen))}) if category.is_list else seen
        values += [f"{category.name} = {v}" for v in seen if position_of(v, positions) < 0]
    if values:
        yield f"The model's encoding cannot express {listed(values)}. --recode can map such values."
    if not any(summary.noised for summary in summaries.values()):
        yield from _misfit_numbers(summaries, schema)


def _misfit_numbers(summaries: Summaries, schema: Schema) -> Iterator[str]:
    names, stacked = stack_numbers(summaries)
    numbers = {key(number.name): number for number in (*schema.numbers, schema.amount) if number}
    shifted, gappy = [], []
    rows = [summary.rows for summary in summaries.values()]
    for name, *parts in zip(
        names, *(stacked[p] for p in ("count", "mean", "variance")), strict=True
    ):
        if not (number := numbers.get(key(name))):
            continue
        odd = [
            f"{_text(mean)} at {site}"
            for site, count, mean, variance in zip(summaries, *parts, strict=True)
            if _is_shifted(number, count, mean, variance**0.5)
        ]
        if odd:
            usual = f"but {_text(number.mean)} in training"
            shifted.append(f"Column {name!r} averages {listed(odd, 3)}, {usual}. {CHECK}")
        if not number.has_missing and ((parts[0] > 0) & (parts[0] < rows)).any():
            gappy.append(repr(name))
    yield from folded(shifted, "columns")
    if gappy:
        yield f"The model takes a missing value as the mean, having seen none, in {listed(gappy)}."


def _text(value: float) -> str:
    return number_text(value, digits=3)
