"""`fedapp inspect`: how a file is read, and what its summary holds."""

from collections.abc import Iterator

from fedapp.errors import listed, printable
from fedapp.reports.console import show_table
from fedapp.settings import Reading
from fedapp.tables.findings import far_values
from fedapp.tables.reasons import EXPLANATIONS
from fedapp.tables.spellings import number_text
from fedapp.tables.summary import Summary
from fedapp.tables.table import Table


def show_summary(name: str, reading: Reading, summary: Summary, table: Table) -> None:
    label = reading.label
    min_count = reading.min_count
    unlabelled = table.unlabelled[""]
    print(
        f"{name}: {summary.training_rows:,} training, {summary.validation_rows:,} validation "
        f"and {summary.test_rows:,} test rows. Rows without a label: {unlabelled:,}."
    )
    rows = sorted(_columns(summary), key=lambda row: (row[0] != summary.amount, row))
    if label.casefold() != summary.amount.casefold():
        rows.insert(0, (label, "label", _counts(summary.classes)))
    print(f"The task is {summary.task}.")
    show_table(["column", "read as", "what leaves the site"], rows, left=3)
    for note in (*table.notes, *far_values({name: summary})):
        print(printable(note))
    for column, reason in summary.reasons.items():
        print("Column {!r} is left out, as {}. {}".format(column, *EXPLANATIONS[reason]))
    for column in summary.telltale:
        print(f"Column {column!r} all but gives away the label. Consider --drop.")
    print(
        f"Nothing that rests on fewer than {min_count} rows is in this summary, and no test row.\n"
        "Counts and averages are rounded. Add --json to see it whole, exactly as it is sent.\n"
        "Training also sends this site's masked share of sums over all sites."
    )


def _counts(counts: dict[str, int]) -> str:
    named = (f"{name or '(missing)'}: {count}" for name, count in counts.items())
    return listed(named, 30) or "its name only: each value is too rare"


def _columns(summary: Summary) -> Iterator[tuple[str, str, str]]:
    numbers = summary.numbers
    for name, count, mean, variance, sizes in zip(
        numbers.names,
        numbers.count,
        numbers.mean,
        numbers.variance,
        numbers.group_sizes,
        strict=True,
    ):
        centre = number_text(mean, name in summary.dates)
        text = f"{count} values, mean {centre}, spread {variance**0.5:.6g}"
        text += f", groups of neighbouring values: {(sizes > 0).sum()}"
        kind = "date, in days" if name in summary.dates else "number"
        kind += f", in {summary.units[name]}" if name in summary.units else ""
        kind = "outcome, a number" if name == summary.amount else kind
        yield name, kind, text if count else "its name only: too few values"
    for name, counts in summary.categories.items():
        yield name, "list of options" if name in summary.lists else "category", _counts(counts)
    for name in summary.identifiers:
        yield name, "identifier or free text", "its name only"
    for name in summary.empty:
        yield name, "empty", "its name only"
