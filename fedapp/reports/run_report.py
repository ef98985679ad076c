"""`report.html`: what one run found, for a reader who knows no machine learning."""

from collections import Counter
from collections.abc import Iterator, Mapping

from fedapp.learning.tasks.base import Chart, Line, Scores, Tally, Task
from fedapp.reports.comparison import Comparison
from fedapp.reports.console import WAYS
from fedapp.reports.pages import render
from fedapp.runs.progress import metric_name
from fedapp.runs.run import Examination, Run
from fedapp.tables.values import category_key


def run_report(run: Run) -> str:
    task, scores, examination = run.blend.task, run.scores(), run.examination
    comparisons = {name: Comparison.of(verdict) for name, verdict in examination.verdicts.items()}
    return render(
        "run",
        **_scored(task, scores, examination),
        run=run,
        comparisons=comparisons,
        advice=Counter(comparison.advice for comparison in comparisons.values()).most_common(),
        curves=list(_learning_curves(run)),
        mix=_class_mix(run),
    )


def site_report(site: str, task: Task, examination: Examination) -> str:
    """A site's part of the report, which it writes for itself."""
    return render("site", **_scored(task, examination.scores, examination), site=site)


def _scored(
    task: Task, scores: Mapping[str, Scores], examination: Examination
) -> dict[str, object]:
    detailed = {WAYS[way]: own for way, own in scores.items() if own.sums and own.tally.rows}
    has_detail = WAYS["federated"] in detailed
    return {
        "task": task,
        "schema": task.schema,
        "metrics": {way: task.metrics(own) for way, own in scores.items()},
        "test_rows": scores["federated"].tally.rows,
        "sums": scores["federated"].sums if has_detail else {},
        "quality": list(task.charts(detailed)) if has_detail else [],
        "overall": Comparison.of(examination.overall),
        "audit": examination.audit,
    }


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
    position = {category_key(name): index for index, name in enumerate(run.schema.classes)}
    return {
        site: sorted(
            (
                position[category_key(name)],
                name,
                count / max(summary.rows, sum(summary.classes.values())),
            )
            for name, count in summary.classes.items()
            if category_key(name) in position
        )
        for site, summary in run.summaries.items()
    }
