"""Each numeric column's scale and bins, merged from the sites' summaries."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from msgspec import structs

from fedapp.arrays import Array
from fedapp.errors import FedappError
from fedapp.tables.distributions import MOST_GROUPS, Numbers
from fedapp.tables.schema import Number
from fedapp.tables.spellings import key
from fedapp.tables.summary import GRID, PERIODS, WAVE_HEIGHT, Summaries, Summary

FADED = 0.7
NEAR, FAR, VERY_FAR = 2, 10, 1000  # times the width of a column's usual values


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
        own = summary.numbers
        columns = places[tuple(summary.numbers.names)]
        for name in ("count", "mean", "variance"):
            stacked[name][columns, site] = getattr(own, name)
        for name in ("group_means", "group_sizes"):
            stacked[name][columns, site, : own.group_sizes.shape[1]] = getattr(own, name)
    return [spellings[name] for name in position], stacked


def merge_numbers(summaries: Summaries, bins: int) -> Iterable[Number]:
    is_noised = any(summary.noised for summary in summaries.values())
    return _noised_numbers(summaries) if is_noised else _exact_numbers(summaries, bins)


def pooled_moments(sites: dict[str, Array]) -> tuple[Array, Array, Array]:
    """From `stack_numbers`, each column's count, mean and variance over all sites."""
    counts = sites["count"].sum(axis=1)
    shares = sites["count"] / np.maximum(counts, 1)[:, None]
    means = (shares * sites["mean"]).sum(axis=1)
    variances = (shares * (sites["variance"] + (sites["mean"] - means[:, None]) ** 2)).sum(axis=1)
    return counts, means, variances


def are_far(points: Array, weights: Array) -> Array:
    """Which of a column's group means stand for a code such as -999999. They lie far off with
    little on the way there, unlike a long tail, and are mostly one value, unlike a second peak.

    >>> points = np.r_[-999, np.arange(20.0)]
    >>> points[are_far(points, points != 0)].tolist(), are_far(3 ** points[1:], points[1:]).any()
    ([-999.0], np.False_)
    """
    if len(distinct := np.unique(points)) < 3:
        return np.zeros(len(points), bool)
    ends = math.ceil(len(distinct) / 10)
    low, middle, high = distinct[[ends, len(distinct) // 2, -1 - ends]]
    widths = np.abs(points - middle) / (high - low or np.diff(distinct).min())
    near, far, farthest = (weights[widths > w].sum() for w in (NEAR, FAR, 0.9 * widths.max()))
    # A group that has both kinds of rows lies anywhere between them.
    is_one_value = 2 * farthest >= far or widths.max() > VERY_FAR
    is_apart: Array = (widths > NEAR) & (3 * (near - far) < far and is_one_value)
    return is_apart


def _exact_numbers(summaries: Summaries, bins: int, is_input: bool = True) -> Iterable[Number]:
    names, sites = stack_numbers(summaries)
    rows = sum(summary.rows for summary in summaries.values())
    dates = {key(name) for summary in summaries.values() for name in summary.dates}
    counts, means, variances = pooled_moments(sites)
    for index, name in enumerate(names):
        mean = float(means[index])
        spread = float(np.sqrt(variances[index]))
        if not np.isfinite(spread):
            raise FedappError(f"Column {name!r} has numbers too large to use. Mend or --drop it.")
        if spread <= 1e-12 * abs(mean):
            continue
        sizes = sites["group_sizes"][index]
        points = sites["group_means"][index][sizes > 0]
        weights = sizes[sizes > 0]
        if is_input and (is_far := are_far(points, weights)).any():  # they would set the scale
            points, weights = points[~is_far], weights[~is_far]
            mean = float(np.average(points, weights=weights))
            spread = float(np.average(np.square(points - mean), weights=weights) ** 0.5)
        is_exactly_so = 0 < mean < 1 and abs(spread**2 - mean * (1 - mean)) < 1e-9
        if is_exactly_so or set(points) == {0, 1}:  # only zeros and ones
            mean = float(np.average(points, weights=weights))
            edges = np.array([0.0, 1.0])
            centres = np.array([mean if bins else 0.0])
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
            usual=(float(points.min()), float(points.max())),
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
        points = GRID[is_clear[:-1]]
        weights = merged[:-1][is_clear[:-1]]
        if len(points) > 1:
            edges = points
        elif points.any():
            edges = np.sort(points * [0.8, 1.25])
        else:  # all that can be learnt is whether the value is above zero
            edges = np.array([0.0, 1.0])
            points = np.zeros(1)
            weights = np.ones(1)
        mean = float(np.average(points, weights=weights))
        spread = float(np.average((points - mean) ** 2, weights=weights) ** 0.5 or np.ptp(edges))
        centres = tuple(_centres(points, weights, edges).tolist())
        has_missing = bool(is_clear[-1]) or len(names) < len(summaries)
        yield Number(
            names[0], mean, spread, tuple(edges.tolist()), centres, has_missing, are_dates[0]
        )


def merge_amount(summaries: Summaries, name: str) -> Number | None:
    """The outcome's number. Its edges are evenly spaced quantiles, and may repeat."""
    own = {site: _only(summary, name) for site, summary in summaries.items()}
    if not any(summary.noised for summary in own.values()):
        _, sites = stack_numbers(own)
        points, sizes = (sites[part].ravel() for part in ("group_means", "group_sizes"))
        for number in _exact_numbers(own, 0, is_input=False):
            levels = np.linspace(0, 1, MOST_GROUPS + 1)
            edges = np.quantile(
                points[sizes > 0], levels, weights=sizes[sizes > 0], method="inverted_cdf"
            )
            return Number(number.name, number.mean, number.spread, tuple(edges.tolist()))
        return None
    (coarse,) = _noised_numbers(own)
    shares = np.r_[0, 1 - np.array(coarse.centres), 1]  # below the middle of each bin
    middles = np.convolve(np.pad(coarse.edges, 1, "edge"), [0.5, 0.5], "valid")
    edges = np.interp(np.linspace(0, 1, 25), shares, middles)
    mean, spread = _narrowed(own, coarse.mean, coarse.spread)
    return Number(coarse.name, mean, spread, tuple(edges.tolist()))


def _only(summary: Summary, name: str) -> Summary:
    numbers, noised = summary.numbers, summary.noised
    kept = [key(column) == key(name) for column in numbers.names]
    parts = (getattr(numbers, part)[kept] for part in numbers.__struct_fields__[1:])
    return structs.replace(
        summary,
        numbers=Numbers([name], *parts),
        noised=noised and structs.replace(noised, counts=noised.counts[kept]),
    )


def _narrowed(summaries: Summaries, mean: float, spread: float) -> tuple[float, float]:
    """Follow the waves from long periods to short ones. The angle of each places the mean more
    exactly, until the values are spread over so much of a period that the sum fades."""
    parts = [summary.noised for summary in summaries.values() if summary.noised]
    rows = WAVE_HEIGHT * sum(summary.rows for summary in summaries.values())
    noise = np.hypot.reduce([part.noise for part in parts]) / rows
    waves = np.sum([part.waves for part in parts], axis=0) @ [1, 1j] / rows
    if noise > 0.1 or spread > abs(mean) / 2:  # the grid tells as much
        return mean, spread
    for period, wave in zip(PERIODS, waves, strict=True):
        if abs(wave) > 0.3 and period < 16 * spread:
            mean += period * np.angle(wave * np.exp(-2j * np.pi * mean / period)) / (2 * np.pi)
        # Of a normal distribution, the length is exp(-2 (pi spread / period)^2).
        widest = period * np.sqrt(-np.log(np.clip(abs(wave), 0.05, FADED)) / 2) / np.pi
        if abs(wave) < FADED:
            return float(mean), float(widest)
        spread = min(spread, widest)
    return float(mean), float(spread)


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
