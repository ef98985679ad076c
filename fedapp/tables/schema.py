"""The one encoding that all sites use, merged from their summaries."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations

import numpy as np
from msgspec import Struct

from fedapp.arrays import Array
from fedapp.errors import FedappError, listed
from fedapp.tables.cells import key
from fedapp.tables.columns import Kind
from fedapp.tables.limits import check_limit
from fedapp.tables.summary import GRID, Summary
from fedapp.tables.values import category_key

Summaries = Mapping[str, Summary]


class Number(Struct, frozen=True, rename="kebab", omit_defaults=True):
    """A numeric column. Missing values are read as the mean."""

    name: str
    mean: float
    spread: float
    edges: tuple[float, ...] = ()  # each pair of neighbours is an input that rises from 0 to 1
    centres: tuple[float, ...] = ()  # the means of those inputs, which are taken off
    has_missing: bool = False
    is_date: bool = False

    @property
    def is_standardised(self) -> bool:
        """Whether the standardised value is an input too. A single bin says the same."""
        return len(self.edges) != 2


class Category(Struct, frozen=True):
    """A column with one input for each value. The empty value stands for a missing one."""

    name: str
    values: tuple[str, ...]


class Schema(Struct, frozen=True):
    label: str
    classes: tuple[str, ...]
    numbers: tuple[Number, ...]
    categories: tuple[Category, ...]

    @property
    def inputs(self) -> int:
        numeric = sum(len(n.centres) + n.is_standardised + n.has_missing for n in self.numbers)
        return numeric + sum(len(category.values) for category in self.categories)

    @property
    def kinds(self) -> dict[str, Kind]:
        kinds: dict[str, Kind] = {n.name: "date" if n.is_date else "number" for n in self.numbers}
        return kinds | {category.name: "category" for category in self.categories}


def merge(
    summaries: Summaries,
    label: str,
    bins: int,
    classes: Sequence[str] = (),
    only: Sequence[str] = (),
    without: Sequence[str] = (),
) -> Schema:
    """`bins` is the most for one number; with 0, numbers are only standardised."""
    offered = {
        key(n) for s in summaries.values() for n in (*s.numbers.names, *s.categories, *s.empty)
    }
    if absent := [name for name in only if key(name) not in offered | {key(label)}]:
        raise FedappError(f"No site offers {listed(map(repr, absent))}. Change --columns.")
    hidden = identifiers(summaries) | set(map(key, without))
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
        if key(name) not in hidden and len(union := _union(values[name])) > 1
    ]
    is_noised = any(summary.noised for summary in summaries.values())
    every = _noised_numbers(summaries) if is_noised else _numbers(summaries, bins)
    numbers = [number for number in every if key(number.name) not in hidden]
    schema = Schema(label, _classes(summaries, label, classes), tuple(numbers), tuple(categories))
    if not schema.inputs:
        raise FedappError(
            "No column is left to learn from: each is constant, empty, an identifier, or has "
            "fewer rows than min-count. `fedapp inspect` shows how a file is read."
        )
    check_limit("inputs", schema.inputs, "The encoded table", "Leave columns out with --drop.")
    return schema


def identifiers(summaries: Summaries) -> set[str]:
    """Columns that the sites with most of the rows take for identifiers or free text."""
    votes: Counter[str] = Counter()
    for summary in summaries.values():
        votes.update(dict.fromkeys(map(key, summary.identifiers), summary.rows))
    rows = sum(summary.rows for summary in summaries.values())
    return {name for name, count in votes.items() if count >= rows / 2}


def _union(counts: Counter[str]) -> tuple[str, ...]:
    """Each value once, in its most frequent spelling, with numbers in their natural order."""
    chosen: dict[str, str] = {}
    for spelling, _ in counts.most_common():
        chosen.setdefault(category_key(spelling), spelling)

    def place(value: str) -> tuple[int, str]:
        # A column gives one model whether it spells a missing value as "None" or leaves it empty.
        return (len(value) if value.isdigit() else 99, value or "none")

    return tuple(chosen[value] for value in sorted(chosen, key=place))


def _classes(summaries: Summaries, label: str, declared: Sequence[str]) -> tuple[str, ...]:
    counts: Counter[str] = Counter()
    for summary in summaries.values():
        counts.update(summary.classes)
    classes = _union(Counter(declared) if declared else counts)
    if len(classes) < 2:
        raise FedappError(
            f"The label {label!r} needs two classes, but has only one class or none: "
            f"{listed(classes) or 'no site could name a class'}. Check --label. If a class is "
            "too rare for any site to name, list all in --classes."
        )
    check_limit("classes", len(classes), f"The label {label!r}", "Group them with --recode.")
    return classes


def check_label_spellings(summaries: Summaries) -> None:
    """Stop where sites seem to name the same classes in different words."""
    sites = {
        frozenset(map(category_key, summary.classes)): name
        for name, summary in reversed(list(summaries.items()))
        if summary.classes
    }

    def are_digits(classes: Iterable[str]) -> bool:
        return all(name.lstrip("-").isdigit() for name in classes)

    for one, other in combinations(sites, 2):
        linked = any(third & one and third & other for third in sites)
        if not linked and (are_digits(one) != are_digits(other) or len(one) == len(other) > 1):
            first, second = sites[one], sites[other]
            raise FedappError(
                f"The label is {listed(summaries[first].classes)} at {first}, but "
                f"{listed(summaries[second].classes)} at {second}. Give both one spelling with "
                "--recode LABEL:OLD=NEW or, if the classes do differ, list all in --classes."
            )


def _check_kinds(summaries: Summaries, hidden: set[str]) -> None:
    seen: dict[str, tuple[str, str]] = {}
    layouts: dict[tuple[str, ...], tuple[str, Summary, list[str]]] = {}
    for site, summary in summaries.items():
        texts = [name for name, counts in summary.categories.items() if counts.keys() != {""}]
        layouts.setdefault(
            (*summary.numbers.names, "", *summary.dates, "", *texts), (site, summary, texts)
        )
    for site, summary, texts in layouts.values():
        kinds = dict.fromkeys(summary.numbers.names, "numbers")
        kinds |= dict.fromkeys(summary.dates, "dates") | dict.fromkeys(texts, "text")
        for name, kind in kinds.items():
            first_kind, first_site = seen.setdefault(key(name), (kind, site))
            if kind != first_kind and key(name) not in hidden:
                raise FedappError(
                    f"Column {name!r} holds {first_kind} at {first_site}, but {kind} at {site}. "
                    "Replace values with --recode, choose a type with --numeric or "
                    "--categorical, or leave the column out with --drop."
                )


def stack_numbers(summaries: Summaries) -> tuple[list[str], dict[str, Array]]:
    """All numeric columns, and each statistic as an array of columns by sites (by groups)."""
    layouts = dict.fromkeys(tuple(summary.numbers.names) for summary in summaries.values())
    spellings = {key(name): name for layout in reversed(layouts) for name in layout}
    position = {name: index for index, name in enumerate(sorted(spellings))}
    places = {layout: [position[key(name)] for name in layout] for layout in layouts}
    shape = (len(position), len(summaries))
    groups = max(summary.numbers.group_sizes.shape[1] for summary in summaries.values())
    stacked = {name: np.zeros(shape) for name in ("count", "mean", "variance")}
    stacked |= {name: np.zeros((*shape, groups)) for name in ("group_means", "group_sizes")}
    for site, summary in enumerate(summaries.values()):
        own, columns = summary.numbers, places[tuple(summary.numbers.names)]
        for name in ("count", "mean", "variance"):
            stacked[name][columns, site] = getattr(own, name)
        for name in ("group_means", "group_sizes"):
            stacked[name][columns, site, : own.group_sizes.shape[1]] = getattr(own, name)
    return [spellings[name] for name in position], stacked


def _numbers(summaries: Summaries, bins: int) -> Iterable[Number]:
    names, sites = stack_numbers(summaries)
    rows = sum(summary.rows for summary in summaries.values())
    dates = {key(name) for summary in summaries.values() for name in summary.dates}
    counts = sites["count"].sum(axis=1)
    shares = sites["count"] / np.maximum(counts, 1)[:, None]
    means = (shares * sites["mean"]).sum(axis=1)
    variances = (shares * (sites["variance"] + (sites["mean"] - means[:, None]) ** 2)).sum(axis=1)
    for index, name in enumerate(names):
        mean, spread = float(means[index]), float(np.sqrt(variances[index]))
        if not np.isfinite(spread):
            raise FedappError(f"Column {name!r} has numbers too large to use. Mend or --drop it.")
        if spread <= 1e-12 * abs(mean):
            continue
        sizes = sites["group_sizes"][index]
        points, weights = sites["group_means"][index][sizes > 0], sizes[sizes > 0]
        if 0 < mean < 1 and abs(spread**2 - mean * (1 - mean)) < 1e-9:  # only zeros and ones
            edges, centres = np.array([0.0, 1.0]), np.array([mean if bins else 0.0])
        else:
            edges = _edges(points, weights, bins, spread)
            centres = _centres(points, weights, edges)
        yield Number(
            name,
            mean,
            spread,
            tuple(edges.tolist()),
            tuple(centres.tolist()),
            has_missing=bool(counts[index] < rows),
            is_date=key(name) in dates,
        )


def _noised_numbers(summaries: Summaries) -> Iterable[Number]:
    """The edges are the points of the grid whose merged count stands clear of the noise."""
    columns = defaultdict(list)
    for summary in summaries.values():
        assert summary.noised
        for name, counts in zip(summary.numbers.names, summary.noised.counts, strict=True):
            columns[key(name)].append((name, name in summary.dates, counts, summary.noised.noise))
    for column in sorted(columns):
        names, are_dates, counts, noises = zip(*columns[column], strict=True)
        merged = np.sum(counts, axis=0)
        is_clear = merged > 4 * np.hypot.reduce(noises)
        points, weights = GRID[is_clear[:-1]], merged[:-1][is_clear[:-1]]
        if len(points) > 1:
            edges = points
        elif points.any():
            edges = np.sort(points * [0.8, 1.25])
        else:  # all that can be learnt is whether the value is above zero
            edges, points, weights = np.array([0.0, 1.0]), np.zeros(1), np.ones(1)
        mean = float(np.average(points, weights=weights))
        spread = float(np.average((points - mean) ** 2, weights=weights) ** 0.5 or np.ptp(edges))
        centres = tuple(_centres(points, weights, edges).tolist())
        has_missing = bool(is_clear[-1]) or len(names) < len(summaries)
        yield Number(
            names[0], mean, spread, tuple(edges.tolist()), centres, has_missing, are_dates[0]
        )


def _centres(points: Array, weights: Array, edges: Array) -> Array:
    ramps = np.clip((points[:, None] - edges[:-1]) / np.diff(edges), 0, 1)
    centres: Array = (weights[:, None] * ramps).sum(axis=0) / weights.sum()
    return centres


def _edges(points: Array, weights: Array, bins: int, spread: float) -> Array:
    """Quantiles of the merged groups, in which no one value takes up more than a few bins."""
    if bins < 2:
        return np.empty(0)
    resolution = spread * 1e-3
    _, first, same = np.unique(
        np.round(points / resolution), return_index=True, return_inverse=True
    )
    mass = np.bincount(same, weights)
    mass = np.minimum(mass, (mass.sum() - mass.max()) / 4 or 1)
    levels = np.linspace(0, 1, bins + 1)
    edges = np.unique(np.quantile(points[first], levels, weights=mass, method="inverted_cdf"))
    edges = edges[np.diff(edges, prepend=-np.inf) > resolution]
    return edges if len(edges) > 2 else np.empty(0)
