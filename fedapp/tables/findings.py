"""What the sites' summaries show that a user should know about the data."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fedapp.errors import listed
from fedapp.settings import Reading
from fedapp.tables.merging import identifiers
from fedapp.tables.numbers import are_far, stack_numbers
from fedapp.tables.reasons import AS_EITHER, EXPLANATIONS
from fedapp.tables.schema import Schema
from fedapp.tables.spellings import NO, YES, category_key, key, number_text
from fedapp.tables.summary import Summaries, Summary

SUSPECT_RATIO = 2.0  # pounds to kilograms, 2.2, is the smallest common change of unit
SUSPECT_ROWS = 20
MOST_OF_A_KIND = 3


def findings(summaries: Summaries, schema: Schema, are_virtual: bool) -> list[str]:
    """Virtual sites differ only as the partition made them, so they are not compared."""
    if any(summary.noised for summary in summaries.values()):
        return []
    found = [*_telltale(summaries, are_virtual), *_unlabelled(summaries, are_virtual)]
    found += folded(list(far_values(summaries)), "columns")
    if len(summaries) > 1 and not are_virtual:
        found += [*_one_site_only(summaries, schema), *folded(list(_units(summaries)), "columns")]
    return found


def folded(notes: list[str], what: str) -> list[str]:
    """Many notes of one kind as one.

    >>> folded(["A.", "B.", "C.", "D.", "E."], "columns")
    ['A. B. C. The same holds for 2 more columns.']
    """
    if len(notes) <= MOST_OF_A_KIND:
        return notes
    rest = f"The same holds for {len(notes) - MOST_OF_A_KIND} more {what}."
    return [" ".join([*notes[:MOST_OF_A_KIND], rest])]


def has_other_unit(mean: Any, spread: Any, usual_mean: float, usual_spread: float) -> Any:
    """A change of unit moves a mean by a large factor, and clear of the usual values."""
    size, usual = np.hypot(mean, spread), np.hypot(usual_mean, usual_spread)
    ratio = np.maximum(size, usual) / np.maximum(np.minimum(size, usual), 1e-300)
    is_apart = np.abs(mean - usual_mean) > spread + usual_spread
    return (ratio > SUSPECT_RATIO) & (is_apart | (ratio > 20))


def unused_columns(summaries: Summaries, schema: Schema, dropped: Iterable[str]) -> Iterator[str]:
    """Where a stored model decides which columns are used."""
    known = set(map(key, (*schema.kinds, *dropped)))
    offered = {name for summary in summaries.values() for name in summary.columns}
    if unused := {name for name in offered if key(name) not in known}:
        yield f"The stored model's encoding has no place for {_names(unused)}, so it is left out."


def idle_drops(summaries: Summaries, dropped: Iterable[str]) -> Iterator[str]:
    """The sites may have dropped it themselves, or the name may be misspelt."""
    offered = {key(name) for summary in summaries.values() for name in summary.columns}
    if idle := [name for name in dropped if key(name) not in offered]:
        yield f"No site offers {_names(idle)}, so --drop had nothing to leave out there."


def too_small(summaries: Summaries, min_count: int) -> Iterator[str]:
    if small := [site for site, own in summaries.items() if own.training_rows < min_count]:
        yield f"With under {min_count} training rows, real sites would refuse: {listed(small)}."


def _names(columns: list[str] | set[str]) -> str:
    return listed(map(repr, sorted(columns, key=key)))


def _telltale(summaries: Summaries, are_virtual: bool) -> Iterator[str]:
    """Real sites vote by their rows. The first virtual site speaks for the whole table."""
    everyone = list(summaries.values())[: 1 if are_virtual else None]
    rows = sum(summary.rows for summary in everyone)
    for name in sorted({name for summary in everyone for name in summary.telltale}):
        if sum(summary.rows for summary in everyone if name in summary.telltale) > rows / 2:
            yield (
                f"Column {name!r} all but gives away the label. If it is known only after the "
                "outcome, leave it out with --drop."
            )


def left_out(summaries: Summaries, schema: Schema, settings: Reading) -> Iterator[str]:
    """Each column that is not in the schema though the user has not excluded it, by its reason."""
    everyone = summaries.values()
    wanted = set(map(key, settings.columns))
    settled = set(map(key, (*schema.kinds, *settings.drop)))
    reasons: dict[str, str] = {}
    for summary in everyone:  # a later line overrules an earlier one
        reasons = dict.fromkeys(summary.empty, "empty") | reasons
        reasons |= _too_uniform(summary) | {n: r for n, r in reasons.items() if r == "rare"}
    hidden = identifiers(summaries)
    for summary in everyone:
        reasons |= {n: summary.reasons.get(n, "") for n in summary.identifiers if key(n) in hidden}
    by_reason = defaultdict(set)
    for name, reason in reasons.items():
        if key(name) not in settled and key(name) in (wanted or {key(name)}):
            by_reason[reason].add(name)
    for reason, names in by_reason.items():
        why, remedy = EXPLANATIONS[reason]
        yield f"Left out, as {why}: {_names(names)}. {remedy}"
    for name in schema.kinds:
        if sites := [site for site, own in summaries.items() if name in own.identifiers]:
            yield (
                f"Column {name!r} is missing at {listed(sites)}, where it looks like an "
                f"identifier. {AS_EITHER}"
            )


def _too_uniform(summary: Summary) -> dict[str, str]:
    """Why each of a site's columns would be left out, if it is."""
    numbers = zip(summary.numbers.names, summary.numbers.count, strict=True)
    reasons = {name: "constant" if count else "rare" for name, count in numbers}
    for name, counts in summary.categories.items():
        reasons[name] = (
            "rare" if sum(counts.values()) <= summary.rows - 2 * summary.grain else "constant"
        )
    reasons.pop(summary.amount, None)
    return dict.fromkeys(reasons, "noise") if summary.noised else reasons


def far_values(summaries: Summaries) -> Iterator[str]:
    names, stacked = stack_numbers(summaries)
    dates = {key(name) for summary in summaries.values() for name in summary.dates}
    for name, points, sizes in zip(
        names, stacked["group_means"], stacked["group_sizes"], strict=True
    ):
        points, sizes = points[sizes > 0], sizes[sizes > 0]
        if (is_far := are_far(points, sizes)).any():
            farthest = points[np.abs(points - np.median(points[~is_far])).argmax()]
            yield (
                f"Column {name!r} has values near {number_text(farthest, key(name) in dates)}, far "
                "from all others. If that means 'unknown', add "
                f"--recode '{name}:VALUE=' or, for all columns, --missing VALUE."
            )


def _unlabelled(summaries: Summaries, are_virtual: bool) -> Iterator[str]:
    rows = {site: summary.unlabelled_rows for site, summary in summaries.items()}
    if total := sum(rows.values()):
        where = listed(f"{count} at {site}" for site, count in rows.items() if count)
        yield f"Rows without a label were left out: {total if are_virtual else where}."


def gaps(summaries: Summaries, schema: Schema) -> Iterator[str]:
    lacking = defaultdict(list)
    for site, summary in summaries.items():
        numbers = zip(summary.numbers.names, summary.numbers.count, strict=True)
        filled = {key(name) for name, count in numbers if count} | {*map(key, summary.identifiers)}
        filled |= {key(name) for name, counts in summary.categories.items() if counts.keys() - {""}}
        if absent := tuple(name for name in schema.kinds if key(name) not in filled):
            lacking[absent].append(site)
    if len(lacking) > MOST_OF_A_KIND:
        counts = Counter(name for absent, sites in lacking.items() for name in absent * len(sites))
        where = listed(f"{name!r} at {count}" for name, count in counts.most_common())
        yield f"Missing, empty or too sparse at some of the {len(summaries)} sites: {where}."
        return
    for absent, sites in lacking.items():
        yield f"Missing, empty or too sparse at {listed(sites)}: {_names(list(absent))}."


def _one_site_only(summaries: Summaries, schema: Schema) -> Iterator[str]:
    used = {key(name): name for name in (schema.label, *schema.kinds)}
    holders: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
    for site, summary in summaries.items():
        for name, counts in {**summary.categories, schema.label: summary.classes}.items():
            for value in filter(None, counts if key(name) in used else ()):
                holders[used[key(name)], category_key(value)].append((site, value))
    own = defaultdict(list)
    for (name, _), ((site, value), *others) in holders.items():
        if not others and category_key(value) not in (*YES, *NO):
            own[site].append(f"{name} = {value}")
    if len(own) > MOST_OF_A_KIND:
        where = listed(f"{value} at {site}" for site, values in own.items() for value in values)
        yield f"{len(own)} sites report values that no other does: {where}."
        return
    for site, values in own.items():
        yield f"Only {site} reports {listed(values)}."


def _units(summaries: Summaries) -> Iterator[str]:
    names, stacked = stack_numbers(summaries)
    sites = np.array(list(summaries))
    parts = (stacked[part] for part in ("count", "mean", "variance", "group_means"))
    for name, counts, means, variances, points in zip(names, *parts, strict=True):
        if (known := counts >= SUSPECT_ROWS).sum() < 2:
            continue
        mean = means[known]
        spread = np.sqrt(variances[known])
        usual = np.argsort(np.abs(mean))[(len(mean) - 1) // 2]
        is_odd = has_other_unit(mean, spread, mean[usual], spread[usual])
        if is_odd.any() and spread.any() and not np.isin(points, (0, 1)).all():
            odd = (f"{mean[site]:.4g} at {sites[known][site]}" for site in np.flatnonzero(is_odd))
            yield (
                f"Column {name!r} averages {listed(odd, 3)}, but {mean[usual]:.4g} at "
                f"{sites[known][usual]}. Check its unit, and whether a number such as 0 stands "
                "for a missing value."
            )
