"""`report.html`: what one run found, for a reader who knows no machine learning."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from fedapp.federation.messages import Verdict
from fedapp.federation.run import Run
from fedapp.learning.audit import audit
from fedapp.learning.metrics import Scores, bin_probabilities
from fedapp.reports.charts import Chart, Line
from fedapp.reports.comparison import Comparison
from fedapp.reports.console import WAYS
from fedapp.reports.pages import render
from fedapp.tables.schema import Schema
from fedapp.tables.values import category_key

MOST_NAMED_CLASSES = 15


def run_report(run: Run) -> str:
    scores = run.scores()
    comparisons = {name: Comparison.of([verdict]) for name, verdict in run.verdicts.items()}
    is_binary = len(run.schema.classes) == 2
    return render(
        "run",
        run=run,
        metrics={way: score.metrics() for way, score in scores.items()},
        test_rows=scores["federated"].tally.rows,
        overall=Comparison.of(run.verdicts.values()),
        comparisons=comparisons,
        advice=Counter(comparison.advice for comparison in comparisons.values()).most_common(),
        curves=list(_learning_curves(run)),
        quality=list(_binary_charts(scores, run.schema.classes[1])) if is_binary else [],
        confusion=scores["federated"].confusion_matrix().astype(int),
        names_classes=len(run.schema.classes) <= MOST_NAMED_CLASSES,
        mix=_class_mix(run),
        audit=run.audit,
    )


def site_report(site: str, schema: Schema, verdict: Verdict) -> str:
    """A site's part of the report, which it writes for itself."""
    scores = {"federated": verdict.federated, "alone": verdict.alone}
    return render(
        "site",
        site=site,
        schema=schema,
        rows=verdict.federated.tally.rows,
        metrics={way: score.metrics() for way, score in scores.items() if score},
        comparison=Comparison.of([verdict]),
        audit=verdict.audit and audit(verdict.audit),
    )


def _learning_curves(run: Run) -> Iterator[Chart]:
    histories = {"federated": run.history, "pooled": run.pooled.history if run.pooled else []}
    for title, name in (("Accuracy", "correct"), ("Loss (lower is better)", "loss")):
        lines = [
            Line(
                way,
                [
                    (cycle, getattr(t, name) / t.rows)
                    for cycle, t in enumerate(history, 1)
                    if t.rows
                ],
            )
            for way, history in histories.items()
        ]
        yield Chart(title, "cycle", "on validation rows", lines, is_percent=name == "correct")


def _binary_charts(scores: dict[str, Scores], positive: str) -> Iterator[Chart]:
    curves, calibrations = [], []
    for way, score in scores.items():
        others, members = score.histograms()[1]
        if not (others.any() and members.any()):
            continue
        used = np.flatnonzero(others + members)[::-1]
        rates = [np.cumsum(np.r_[0, counts[used]]) / counts.sum() for counts in (others, members)]
        curves.append(Line(WAYS[way], list(zip(*rates, strict=True))))
        rows = others + members
        groups = int(np.clip(rows.sum() // 30, 2, 10))
        group = ((np.cumsum(rows) - rows / 2) / rows.sum() * groups).astype(int)
        size, said, seen = (
            np.bincount(group, w) for w in (rows, rows * bin_probabilities(), members)
        )
        calibrations.append(
            Line(WAYS[way], [(p / n, o / n) for n, p, o in zip(size, said, seen, strict=True) if n])
        )
    diagonal = [(0.0, 0.0), (1.0, 1.0)]
    if curves:
        yield Chart(
            "ROC curve", "share of other rows wrongly flagged", f"share of “{positive}” found",
            [*curves, Line("chance", diagonal, is_reference=True)],
        )  # fmt: skip
        yield Chart(
            "Calibration", f"predicted probability of “{positive}”", "observed share",
            [*calibrations, Line("ideal", diagonal, is_reference=True)],
        )  # fmt: skip


def _class_mix(run: Run) -> dict[str, list[tuple[int, str, float]]]:
    """For each site, its classes' positions in the schema, names and shares."""
    position = {category_key(name): index for index, name in enumerate(run.schema.classes)}
    return {
        site: sorted(
            (position[category_key(name)], name, count / summary.rows)
            for name, count in summary.classes.items()
            if category_key(name) in position
        )
        for site, summary in run.summaries.items()
    }
