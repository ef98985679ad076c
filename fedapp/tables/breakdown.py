"""Subgroups of rows by one column, the same at all sites."""

from collections import Counter

import numpy as np
from msgspec import Struct

from fedapp.arrays import Array
from fedapp.errors import FedappError, suggestion
from fedapp.tables.encoding import recode
from fedapp.tables.merging import counts_by_value, distinct_values, value_counts
from fedapp.tables.numbers import stack_numbers
from fedapp.tables.spellings import key, number_text
from fedapp.tables.summary import Summaries
from fedapp.tables.table import Table

MOST_VALUES = 12
REST = "other or missing"


class Breakdown(Struct, frozen=True):
    """A category's values, or a number's ranges. All other rows are one more subgroup."""

    column: str
    names: tuple[str, ...]
    edges: tuple[float, ...] = ()  # of a number: the highest value of each range but the last

    def subgroups(self, table: Table, rows: Array) -> Array:
        """Each row's position in `names`, or the one after them."""
        numbers = dict(zip(map(key, table.number_names), table.numbers, strict=True))
        texts = {key(name): text for name, text in table.texts.items()}
        if self.edges and key(self.column) in numbers:
            values = numbers[key(self.column)][rows]
            places = np.where(np.isnan(values), -1, np.searchsorted(self.edges, values))
        else:
            places = recode(texts.get(key(self.column)), rows, self.names)
        return np.where(places < 0, len(self.names), places)


def breakdown_by(column: str, summaries: Summaries) -> Breakdown:
    """By a category's commonest values, a number's two values, or else its thirds."""
    offered = {key(name): name for summary in summaries.values() for name in summary.columns}
    if key(column) not in offered:
        hint = suggestion(column, offered.values())
        raise FedappError(f"No site offers the column {column!r} for --by. {hint}")
    column = offered[key(column)]
    names, sites = stack_numbers(summaries)
    if key(column) not in (keys := list(map(key, names))):
        counted = {key(name): found for name, found in value_counts(summaries).items()}
        counts, is_list = counted.get(key(column), (Counter(), False))
        if is_list:
            raise FedappError(f"A row may be in several groups of {column!r}. Change --by.")
        values = tuple(filter(None, distinct_values(counts)))
        sizes = counts_by_value(counts, values)
        common = sorted(values, key=lambda value: -sizes[value])[:MOST_VALUES]
        return Breakdown(column, tuple(value for value in values if value in common))
    means, weights = (
        sites[part][keys.index(key(column))] for part in ("group_means", "group_sizes")
    )
    points, weights = means[weights > 0], weights[weights > 0]
    is_date = any(key(column) in map(key, summary.dates) for summary in summaries.values())
    if len(distinct := np.unique(points)) < 2:
        raise FedappError(f"Column {column!r} has too few values to break down by. Change --by.")
    if len(distinct) == 2:
        both = tuple(number_text(value, is_date) for value in distinct)
        return Breakdown(column, both, (float(distinct.mean()),))
    thirds = np.quantile(points, [1 / 3, 2 / 3], weights=weights, method="inverted_cdf")
    digits = int(1 - np.floor(np.log10(np.ptp(distinct))))
    edges = np.unique(np.round(np.minimum(thirds, distinct[-2]), 0 if is_date else digits))
    first, *others = (number_text(edge, is_date) for edge in edges)
    ranges = [f"up to {first}", *(f"over {first}, up to {second}" for second in others)]
    return Breakdown(column, (*ranges, f"over {[first, *others][-1]}"), tuple(edges.tolist()))
