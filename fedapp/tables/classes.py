"""The classes of a label, from the sites' summaries."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import combinations

from fedapp.errors import FedappError, listed, suggestion
from fedapp.tables.limits import check_limit
from fedapp.tables.merging import counts_by_value, distinct_values, unified
from fedapp.tables.spellings import MAYBE_MISSING, category_key, is_yes_or_no
from fedapp.tables.summary import Summaries


def agreed_classes(summaries: Summaries, label: str, declared: Sequence[str]) -> tuple[str, ...]:
    counts = unified(class_counts(summaries))
    unsure = {name for name in counts if category_key(name) in ("", *MAYBE_MISSING)}
    are_numbers = len(counts.keys() - unsure) > 1 and _are_digits(counts.keys() - unsure)
    for name in unsure if are_numbers else {""}:
        del counts[name]
    classes = distinct_values(Counter(declared) if declared else counts)
    found = counts_by_value(counts, classes)
    if found[None] and (unseen := [name for name in classes if not found[name]]):
        hint = suggestion(unseen[0], [name for name in counts if name not in classes])
        raise FedappError(f"No site reports the class {unseen[0]!r} of --classes. {hint}")
    if len(classes) < 2:
        raise FedappError(
            f"The label {label!r} needs two classes, but has only one class or none: "
            f"{listed(classes) or 'no site could name one'}. Check --label. A site names only "
            "classes with min-count rows, so for small sites list all in --classes."
        )
    check_limit("classes", len(classes), f"The label {label!r}", "Group them with --recode.")
    return classes


def class_counts(summaries: Summaries) -> Counter[str]:
    """Over all sites, by spelling."""
    return sum((Counter(summary.classes) for summary in summaries.values()), Counter())


def _are_digits(classes: Iterable[str]) -> bool:
    return all(name.lstrip("-").isdigit() for name in classes)


def check_label_spellings(summaries: Summaries) -> None:
    """Stop where sites seem to name the same classes in different words."""
    sites = {
        frozenset(map(category_key, summary.classes)): name
        for name, summary in reversed(list(summaries.items()))
        if summary.classes
    }
    if is_yes_or_no(name for names in sites for name in names):
        return
    for one, other in combinations(sites, 2):
        linked = any(third & one and third & other for third in sites)
        if not linked and (_are_digits(one) != _are_digits(other) or len(one) == len(other) > 1):
            first, second = sites[one], sites[other]
            raise FedappError(
                f"The label is {listed(summaries[first].classes)} at {first}, but "
                f"{listed(summaries[second].classes)} at {second}. Give both one spelling with "
                "--recode LABEL:OLD=NEW or, if the classes do differ, list all in --classes."
            )
