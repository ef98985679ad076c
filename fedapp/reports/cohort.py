"""Who is in the data: the flow of rows and a table of the columns, from the sites' summaries."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from fedapp.runs.examination import Examination
from fedapp.runs.run import Run
from fedapp.tables.cells import key
from fedapp.tables.classes import class_counts
from fedapp.tables.merging import category_counts
from fedapp.tables.numbers import pooled_moments, stack_numbers
from fedapp.tables.schema import Number, Schema
from fedapp.tables.summary import Summaries
from fedapp.tables.values import category_key, number_text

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
        yield schema.label, Cell(_shares(schema.classes, class_counts(summaries)))
    for number in (*filter(None, [schema.amount]), *schema.numbers[:MOST_COLUMNS]):
        yield number.name, of_number(number)
    for category in schema.categories[:MOST_COLUMNS]:
        counts = category_counts(summaries, category.name)
        has_it = [
            own for own in summaries.values() if key(category.name) in map(key, own.categories)
        ]
        missing = counts.pop("", 0) + rows - sum(own.rows for own in has_it)
        yield category.name, Cell(_shares(category.values, counts), missing / rows)


def _shares(values: tuple[str, ...], counts: Mapping[str, int]) -> str:
    known = {value: count for value in values if (count := counts.get(category_key(value)))}
    commonest = sorted(known, key=lambda value: -known[value])[:MOST_VALUES]
    shown = [f"{v} ({known[v] / sum(counts.values()):.1%})" for v in known if v in commonest]
    return ", ".join(shown + [f"{len(known) - len(shown)} more"] * (len(known) > len(shown))) or "-"
