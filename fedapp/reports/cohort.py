"""Who is in the data: the flow of rows and a table of the columns, from the sites' summaries."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from fedapp.runs.examination import Examination
from fedapp.runs.run import Run
from fedapp.tables.classes import class_counts
from fedapp.tables.merging import counts_by_value, value_counts
from fedapp.tables.numbers import pooled_moments, stack_numbers
from fedapp.tables.schema import Number, Schema
from fedapp.tables.spellings import key, number_text, value_text
from fedapp.tables.summary import Summaries

MOST_COLUMNS, MOST_VALUES = 200, 5


@dataclass(frozen=True)
class Cell:
    text: str
    missing: float | None = None  # a share of the rows


def cohorts(run: Run) -> dict[str, Summaries]:
    if run.is_evaluation:
        return {"the sites tested": run.summaries}
    both = {"training sites": run.plan.training_sites, "held-out sites": run.plan.held_out}
    return {title: {n: run.summaries[n] for n in names} for title, names in both.items() if names}


def flow(run: Run) -> dict[str, list[int]]:
    """Counts for each cohort, by what has become of the rows."""
    pairs = zip(cohorts(run).values(), (run.examination, run.held_out), strict=False)
    columns = [_flow(run, summaries, examination) for summaries, examination in pairs]
    rows = {step: [column[step] for column in columns] for step in columns[0]}
    return {step: counts for step, counts in rows.items() if any(counts)}


def _flow(run: Run, summaries: Summaries, examination: Examination | None) -> dict[str, int]:
    labelled = sum(own.rows + own.test_rows for own in summaries.values())
    unlabelled = sum(own.unlabelled_rows for own in summaries.values())
    training, validation, test = map(sum, zip(*map(run.rows_at, summaries), strict=True))
    scored = examination.overall.federated.rows if examination else 0
    return {
        "sites": len(summaries),
        "rows": labelled + unlabelled,
        "left out for lack of an outcome": unlabelled,
        "not tested, as they have trained or were summarised": labelled
        - training
        - validation
        - test,
        "for training": training,
        "for validation": validation,
        "for testing": test,
        "of those, not scored: an unknown class, or a site too small or away": test - scored,
    }


def cohort_table(run: Run) -> dict[str, list[Cell]]:
    """The outcome and the model's columns. Noised summaries have too little to show."""
    if run.settings.hides("summaries"):
        return {}
    columns = [dict(_cells(summaries, run.schema)) for summaries in cohorts(run).values()]
    return {name: [column[name] for column in columns] for name in columns[0]}


def _cells(summaries: Summaries, schema: Schema) -> Iterator[tuple[str, Cell]]:
    rows = sum(summary.rows for summary in summaries.values())
    names, stacked = stack_numbers(summaries)
    moments = dict(zip(map(key, names), zip(*pooled_moments(stacked), strict=True), strict=True))

    def of_number(number: Number) -> Cell:
        count, mean, variance = moments.get(key(number.name), (0, 0, 0))
        if number.usual == (0, 1) and abs(variance - mean * (1 - mean)) < 0.03:
            text = f"1 ({mean:.1%})"
        else:
            spread = number_text(variance**0.5, digits=3) + " days" * number.is_date
            text = f"{number_text(mean, number.is_date, 3)} ± {spread}"
        return Cell(text if count else "-", 1 - count / rows)

    if schema.classes:
        yield schema.label, Cell(_shares(counts_by_value(class_counts(summaries), schema.classes)))
    for number in (*filter(None, [schema.amount]), *schema.numbers[:MOST_COLUMNS]):
        yield number.name, of_number(number)
    counted = {key(name): counts for name, (counts, _) in value_counts(summaries).items()}
    for category in schema.categories[:MOST_COLUMNS]:
        name = key(category.name)
        values = ("", *filter(None, category.values))
        counts = counts_by_value(counted.get(name, {}), values)
        lacking = sum(
            own.rows for own in summaries.values() if name not in map(key, own.categories)
        )
        missing = counts.pop("", 0) + lacking
        yield (
            category.name,
            Cell(_shares(counts, (rows - missing) * category.is_list), missing / rows),
        )


def _shares(counts: Counter[str | None], rows: int = 0) -> str:
    """Of so many rows, or by default of all that are counted."""
    shown = [
        f"{value_text(value or 'other')} ({count / (rows or counts.total()):.1%})"
        for value, count in counts.most_common(MOST_VALUES)
    ]
    rest = [f"{len(counts) - len(shown)} more"] if len(counts) > len(shown) else []
    return ", ".join(shown + rest) or "-"
