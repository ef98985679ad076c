"""From the sites' summaries to one schema, or to the reason why they have none."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from msgspec import structs

from fedapp.errors import FedappError, listed
from fedapp.tables.limits import check_limit
from fedapp.tables.numbers import merge_amount, merge_numbers
from fedapp.tables.schema import Category, Kind, Schema
from fedapp.tables.spellings import (
    NO,
    YES,
    category_key,
    is_yes_or_no,
    key,
    options_in,
    placeholders,
    position_of,
    positions_of,
)
from fedapp.tables.summary import Summaries, Summary

KIND_NAMES = {"number": "numbers", "date": "dates", "category": "text"}


def merge(
    summaries: Summaries,
    label: str,
    bins: int,
    only: Sequence[str] = (),
    without: Sequence[str] = (),
) -> Schema:
    """`bins` is the most for one number; with 0, numbers are only standardised. The task adds
    the classes."""
    first = next(iter(summaries.values()))
    outcome = {key(label), key(first.amount)}
    offered = {key(name) for summary in summaries.values() for name in summary.columns}
    if absent := [name for name in only if key(name) not in offered | outcome]:
        raise FedappError(f"No site offers {listed(map(repr, absent))}. Change --columns.")
    hidden = identifiers(summaries) | set(map(key, without)) | outcome
    hidden |= offered - set(map(key, only or offered))
    _check_kinds(summaries, hidden)
    categories = [
        Category(name, values, is_list)
        for name, (counts, is_list) in value_counts(summaries).items()
        if key(name) not in hidden and len(values := distinct_values(counts)) > 1
    ]
    numbers = [
        number for number in merge_numbers(summaries, bins) if key(number.name) not in hidden
    ]
    amount = merge_amount(summaries, first.amount) if first.amount else None
    schema = Schema(label, (), tuple(numbers), tuple(categories), first.task, amount)
    units = agreed_units({site: own.units for site, own in summaries.items()}, schema)
    schema = structs.replace(schema, units=units)
    if not schema.inputs:
        raise FedappError(
            "No column is left to learn from: each is constant, empty, an identifier, or has "
            "fewer rows than min-count. `fedapp inspect` shows how a file is read."
        )
    check_limit("inputs", schema.inputs, "The encoded table", "Leave columns out with --drop.")
    return schema


def agreed_units(
    stated: Mapping[str, Mapping[str, str]], schema: Schema
) -> tuple[tuple[str, str], ...]:
    """`stated` has each site's or file's units. They must be those of the schema, if it has any."""
    used = {key(own.name) for own in (*schema.numbers, schema.amount) if own}
    agreed = {name: (unit, "the model's training") for name, unit in schema.units}
    for place, units in stated.items():
        for name in (name for name in units if key(name) in used):
            unit, first = agreed.setdefault(key(name), (units[name], place))
            if key(unit) != key(units[name]):
                raise FedappError(
                    f"Column {name!r} has the unit {unit} in {first}, but {units[name]} in "
                    f"{place}. Convert it or, if both mean the same, name it in --numeric."
                )
    return tuple((name, unit) for name, (unit, _) in agreed.items())


def for_a_linear_model(schema: Schema, summaries: Summaries) -> Schema:
    """One input for each number, and each category's commonest value first."""

    counted = value_counts(summaries)

    def commonest_first(category: Category) -> Category:
        counts = counts_by_value(counted[category.name][0], category.values)
        first = max(filter(None, category.values), key=lambda value: counts[value])
        others = (value for value in category.values if value != first)
        return structs.replace(category, values=(first, *others))

    return structs.replace(
        schema,
        numbers=tuple(structs.replace(number, edges=(), centres=()) for number in schema.numbers),
        categories=tuple(map(commonest_first, schema.categories)),
        is_linear=True,
    )


def value_counts(summaries: Summaries) -> dict[str, tuple[Counter[str], bool]]:
    """Each category's spellings over all sites, and whether any site has lists in it."""
    lists = {key(name) for summary in summaries.values() for name in summary.lists}
    names: dict[str, str] = {}
    found: dict[str, Counter[str]] = defaultdict(Counter)
    for summary in summaries.values():
        for name, counts in summary.categories.items():
            total = found[names.setdefault(key(name), name)]
            for cell, count in counts.items():
                total.update(
                    dict.fromkeys(options_in(cell) if key(name) in lists else [cell], count)
                )
    return {name: (unified(found[name]), key(name) in lists) for name in sorted(found, key=key)}


def counts_by_value(counts: Mapping[str, int], values: Sequence[str]) -> Counter[str | None]:
    """Spellings' counts under the values that they are read as, or else under None."""
    positions = positions_of(values)
    known = (*values, None)
    merged = Counter[str | None]()
    for spelling, count in counts.items():
        merged[known[position_of(spelling, positions)]] += count
    return merged


def identifiers(summaries: Summaries) -> set[str]:
    """Columns that the sites with most of the rows take for identifiers or free text."""
    votes: Counter[str] = Counter()
    for summary in summaries.values():
        votes.update(dict.fromkeys(map(key, summary.identifiers), summary.rows))
    rows = sum(summary.rows for summary in summaries.values())
    return {name for name, count in votes.items() if count >= rows / 2}


def unified(counts: Counter[str]) -> Counter[str]:
    """What only all sites' values together can show: that "-" or "none" is missing, and that TRUE
    is the same as yes.

    >>> dict(unified(Counter({"yes": 9, "no": 7, "TRUE": 2, "none": 1})))
    {'yes': 11, 'no': 7, '': 1}
    """
    keys = set(map(category_key, counts))
    meanings = dict.fromkeys(placeholders(keys), "")
    for answer in (YES, NO) if is_yes_or_no(keys) else ():
        commonest = next(text for text, _ in counts.most_common() if category_key(text) in answer)
        meanings |= dict.fromkeys(answer, commonest)
    merged: Counter[str] = Counter()
    for spelling, count in counts.items():
        merged[meanings.get(category_key(spelling), spelling)] += count
    return merged


def distinct_values(counts: Counter[str]) -> tuple[str, ...]:
    """Each value once, in its most frequent spelling, with numbers in their natural order."""
    chosen: dict[str, str] = {}
    for spelling, _ in counts.most_common():
        chosen.setdefault(category_key(spelling), spelling)

    def place(value: str) -> tuple[int, str]:
        # A column gives one model whether it spells a missing value as "None" or leaves it empty.
        return (len(value) if value.isdigit() else 99, value or "none")

    return tuple(chosen[value] for value in sorted(chosen, key=place))


def column_kinds(summary: Summary) -> dict[str, Kind]:
    kinds: dict[str, Kind] = dict.fromkeys(summary.numbers.names, "number")
    kinds |= dict.fromkeys(summary.dates, "date")
    texts = (name for name, counts in summary.categories.items() if counts.keys() != {""})
    return kinds | dict.fromkeys(texts, "category")


def _check_kinds(summaries: Summaries, hidden: set[str]) -> None:
    seen: dict[str, tuple[str, str]] = {}
    layouts: dict[tuple[tuple[str, Kind], ...], str] = {}
    for site, summary in summaries.items():
        layouts.setdefault(tuple(column_kinds(summary).items()), site)
    for layout, site in layouts.items():
        for name, kind in ((name, KIND_NAMES[kind]) for name, kind in layout):
            first_kind, first_site = seen.setdefault(key(name), (kind, site))
            if kind != first_kind and key(name) not in hidden:
                raise FedappError(
                    f"Column {name!r} holds {first_kind} at {first_site}, but {kind} at {site}. "
                    "Replace values with --recode, choose a type with --numeric or "
                    "--categorical, or leave the column out with --drop."
                )
