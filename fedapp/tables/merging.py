"""From the sites' summaries to one schema, or to the reason why they have none."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import structs

from fedapp.errors import FedappError, listed
from fedapp.tables.cells import key
from fedapp.tables.columns import Kind
from fedapp.tables.limits import check_limit
from fedapp.tables.numbers import merge_amount, merge_numbers
from fedapp.tables.schema import Category, Schema
from fedapp.tables.summary import Summaries, Summary
from fedapp.tables.values import category_key, placeholders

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
    spellings: dict[str, str] = {}
    values: dict[str, Counter[str]] = defaultdict(Counter)
    for summary in summaries.values():
        for name, counts in summary.categories.items():
            values[spellings.setdefault(key(name), name)].update(counts)
    categories = [
        Category(name, union)
        for name in sorted(values, key=key)
        if key(name) not in hidden
        and len(union := distinct_values(without_placeholders(values[name]))) > 1
    ]
    numbers = [
        number for number in merge_numbers(summaries, bins) if key(number.name) not in hidden
    ]
    amount = merge_amount(summaries, first.amount) if first.amount else None
    schema = Schema(label, (), tuple(numbers), tuple(categories), first.task, amount)
    if not schema.inputs:
        raise FedappError(
            "No column is left to learn from: each is constant, empty, an identifier, or has "
            "fewer rows than min-count. `fedapp inspect` shows how a file is read."
        )
    check_limit("inputs", schema.inputs, "The encoded table", "Leave columns out with --drop.")
    return schema


def for_a_linear_model(schema: Schema, summaries: Summaries) -> Schema:
    """One input for each number, and each category's commonest value first."""

    def commonest_first(category: Category) -> Category:
        counts = category_counts(summaries, category.name)
        first = max(filter(None, category.values), key=lambda value: counts[category_key(value)])
        return Category(category.name, (first, *(v for v in category.values if v != first)))

    return structs.replace(
        schema,
        numbers=tuple(structs.replace(number, edges=(), centres=()) for number in schema.numbers),
        categories=tuple(map(commonest_first, schema.categories)),
        is_linear=True,
    )


def category_counts(summaries: Summaries, column: str) -> Counter[str]:
    """Over all sites, by category key."""
    counts: Counter[str] = Counter()
    for spelling, count in spelling_counts(summaries, column).items():
        counts[category_key(spelling)] += count
    return counts


def spelling_counts(summaries: Summaries, column: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    for summary in summaries.values():
        for name, own in summary.categories.items():
            if key(name) == key(column):
                counts.update(own)
    return without_placeholders(counts)


def identifiers(summaries: Summaries) -> set[str]:
    """Columns that the sites with most of the rows take for identifiers or free text."""
    votes: Counter[str] = Counter()
    for summary in summaries.values():
        votes.update(dict.fromkeys(map(key, summary.identifiers), summary.rows))
    rows = sum(summary.rows for summary in summaries.values())
    return {name for name, count in votes.items() if count >= rows / 2}


def without_placeholders(counts: Counter[str]) -> Counter[str]:
    """Count "-" or "none" as missing where all sites' values together show that it is."""
    missing = placeholders(set(map(category_key, counts)))
    merged: Counter[str] = Counter()
    for spelling, count in counts.items():
        merged["" if category_key(spelling) in missing else spelling] += count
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
