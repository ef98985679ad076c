"""`report.html`: what one run found, for a reader who knows no machine learning."""

from collections.abc import Iterator, Mapping

from fedapp.learning.coefficients import coefficient_columns
from fedapp.learning.estimates import Estimate
from fedapp.learning.tasks.base import Chart, Line, Scores, Tally, Task
from fedapp.reports import cohort
from fedapp.reports.console import WAYS
from fedapp.reports.figures import Forest
from fedapp.reports.pages import render
from fedapp.runs.examination import Examination
from fedapp.runs.metrics import Fields, examined
from fedapp.runs.progress import metric_name
from fedapp.runs.run import Run
from fedapp.tables.merging import counts_by_value

MOST_IMPORTANT = 15


def run_report(run: Run, results: Fields) -> str:
    """`results` are those of `metrics.json`."""
    task = run.blend.task
    important = list(run.examination.importance.items())[:MOST_IMPORTANT]
    return render(
        "run",
        **_of_any_report(task, run.examination, run.scores()),
        run=run,
        results=results,
        held_out_charts=_charts(task, run.held_out.scores) if run.held_out else [],
        forests=lambda block: list(_forests(task, block)),
        importance=Forest("Rise in the test loss", "loss for each row", important, reference=0),
        coefficients=run.coefficients and coefficient_columns(task, run.coefficients),
        cohorts=list(cohort.cohorts(run)),
        flow=cohort.flow(run),
        cohort=cohort.cohort_table(run),
        curves=list(_learning_curves(run)),
        mix=_class_mix(run),
    )


def site_report(site: str, task: Task, examination: Examination) -> str:
    """A site's part of the report, which it writes for itself."""
    federated = examination.scores["federated"]
    results = examined(task, examination)
    results["caveats"] = list(task.caveats(federated)) if federated.sums else []
    shared = _of_any_report(task, examination, examination.scores)
    return render("site", **shared, results=results, site=site)


def _of_any_report(
    task: Task, examination: Examination, scores: Mapping[str, Scores]
) -> dict[str, object]:
    return {
        "task": task,
        "schema": task.schema,
        "examination": examination,
        "quality": _charts(task, scores),
    }


def _charts(task: Task, scores: Mapping[str, Scores]) -> list[Chart]:
    detailed = {WAYS[way]: own for way, own in scores.items() if own.sums and own.tally.rows}
    return list(task.charts(detailed)) if WAYS["federated"] in detailed else []


def _forests(task: Task, block: Fields) -> Iterator[Forest]:
    """For the sites of a part of `metrics.json`: the headline, and measures with an ideal value."""
    for place, (key, ideal) in enumerate(task.leading().items()):
        rows = [
            (name, Estimate(site["test"]["federated"][key], *site["intervals"]["federated"][key]))
            for name, site in block["sites"].items()
            if key in site["intervals"].get("federated", ())
        ]
        if len(rows) > 1 and (not place or ideal is not None):
            name = metric_name(key)
            mean = block["across-sites"].get(key)
            title = f"{name[0].upper()}{name[1:]} at each site"
            yield Forest(title, name, rows, mean and Estimate(**mean), ideal)


def _learning_curves(run: Run) -> Iterator[Chart]:
    means = run.blend.task.tally_metrics
    histories = {"federated": run.history, "pooled": run.pooled.history if run.pooled else []}
    for key in list(means(Tally(1)))[:2]:
        lines = [
            Line(
                way, [(cycle, means(own)[key]) for cycle, own in enumerate(history, 1) if own.rows]
            )
            for way, history in histories.items()
        ]
        title = f"Validation {metric_name(key)}"
        yield Chart(title, "cycle", metric_name(key), lines, is_percent=key == "accuracy")


def _class_mix(run: Run) -> dict[str, list[tuple[int, str, float]]]:
    """For each site, its classes' positions in the schema, names and shares."""
    classes = run.schema.classes
    mix = {}
    for site, summary in run.summaries.items():
        counts = counts_by_value(summary.classes, classes)
        rows = max(summary.rows, counts.total())
        mix[site] = [
            (i, name, counts[name] / rows) for i, name in enumerate(classes) if counts[name]
        ]
    return mix
