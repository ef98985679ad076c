"""The classes of a label, from the sites' summaries."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import combinations

from fedapp.errors import FedappError, listed, suggestion
from fedapp.tables.limits import check_limit
from fedapp.tables.merging import distinct_values, without_placeholders
from fedapp.tables.summary import Summaries
from fedapp.tables.values import MAYBE_MISSING, category_key


def agreed_classes(summaries: Summaries, label: str, declared: Sequence[str]) -> tuple[str, ...]:
    counts: Counter[str] = Counter()
    for summary in summaries.values():
        counts.update(summary.classes)
    counts = without_placeholders(counts)
    unsure = {name for name in counts if category_key(name) in ("", *MAYBE_MISSING)}
    are_numbers = len(counts.keys() - unsure) > 1 and _are_digits(counts.keys() - unsure)
    for name in unsure if are_numbers else {""}:
        del counts[name]
    classes = distinct_values(Counter(declared) if declared else counts)
    named, wanted = ({category_key(name): name for name in names} for names in (counts, classes))
    if (unseen := wanted.keys() - named) and (unused := named.keys() - wanted):
        typo = wanted[min(unseen)]
        hint = suggestion(typo, [named[name] for name in unused])
        raise FedappError(f"No site reports the class {typo!r} of --classes. {hint}")
    if len(classes) < 2:
        raise FedappError(
            f"The label {label!r} needs two classes, but has only one class or none: "
            f"{listed(classes) or 'no site could name one'}. Check --label. A site names only "
            "classes with min-count rows, so for small sites list all in --classes."
        )
    check_limit("classes", len(classes), f"The label {label!r}", "Group them with --recode.")
    return classes


def class_counts(summaries: Summaries) -> Counter[str]:
    """Over all sites, by category key."""
    counts: Counter[str] = Counter()
    for summary in summaries.values():
        for name, rows in summary.classes.items():
            counts[category_key(name)] += rows
    return counts


def _are_digits(classes: Iterable[str]) -> bool:
    return all(name.lstrip("-").isdigit() for name in classes)


def check_label_spellings(summaries: Summaries) -> None:
    """Stop where sites seem to name the same classes in different words."""
    sites = {
        frozenset(map(category_key, summary.classes)): name
        for name, summary in reversed(list(summaries.items()))
        if summary.classes
    }

    for one, other in combinations(sites, 2):
        linked = any(third & one and third & other for third in sites)
        if not linked and (_are_digits(one) != _are_digits(other) or len(one) == len(other) > 1):
            first, second = sites[one], sites[other]
            raise FedappError(
                f"The label is {listed(summaries[first].classes)} at {first}, but "
                f"{listed(summaries[second].classes)} at {second}. Give both one spelling with "
                "--recode LABEL:OLD=NEW or, if the classes do differ, list all in --classes."
            )
