"""The content of `metrics.json`."""

from collections.abc import Mapping
from datetime import UTC, datetime
from itertools import combinations
from typing import Any

from fedapp.federation.protocol import Verdict
from fedapp.learning.estimates import Estimate, across_sites
from fedapp.learning.tasks.base import Scores, Tally, Task
from fedapp.runs.comparison import Comparison
from fedapp.runs.examination import Examination
from fedapp.runs.folder import FORMAT
from fedapp.runs.progress import metric_range
from fedapp.runs.run import Run
from fedapp.settings import Privacy
from fedapp.version import __version__

Fields = dict[str, Any]


def metrics(run: Run) -> Fields:
    task = run.blend.task
    examination = run.examination
    audit = run.examination.audit
    # A simulation's have no secret key, so they would let guesses at a private row be tested.
    fingerprints = {} if run.are_simulated and run.settings.dp_epsilon else run.plan.fingerprints
    held_out = run.held_out and examined(task, run.held_out) | {
        "sites": {name: _site(run, name, run.held_out) for name in run.plan.held_out}
    }
    names = run.summaries if run.is_evaluation else run.plan.training_sites
    return {
        "format": FORMAT,
        "fedapp": __version__,
        "date": f"{datetime.now(UTC):%Y-%m-%d}",
        "task": run.schema.task,
        "strategy": run.settings.strategy,
        "chosen-settings": run.choices(),
        "chosen-cycle": run.cycle,
        "members": run.members(),
        **examined(task, examination, run.scores()),
        "held-out": held_out,
        "left-out-in-turn": _turns(task, run.left_out) if run.left_out else None,
        "importance": {column: vars(own) for column, own in examination.importance.items()},
        "history": _curve(task, run.history),
        "pooled-history": _curve(task, run.pooled.history if run.pooled else []),
        "audit": audit
        and {
            "pairs": audit.pairs,
            "auc": vars(audit.auc),
            "true-positive-rate": vars(audit.true_positive_rate),
        },
        "privacy": run.settings.part(Privacy).flat(),
        "missed-cycles": run.missed,
        "findings": run.findings,
        "caveats": list(run.caveats()),
        "may-know-test-rows": bool(run.overlap),
        "fingerprints": {name: fingerprint.hex() for name, fingerprint in fingerprints.items()},
        "sites": {name: _site(run, name, examination) for name in names},
    }


def examined(
    task: Task, examination: Examination, scores: Mapping[str, Scores] | None = None
) -> Fields:
    """`scores` takes the place of the examination's own."""
    federated = examination.scores["federated"]
    return _tested(task, scores or examination.scores) | {
        "gains": _gains(examination.overall),
        "details": task.details(federated) if federated.sums else {},
        "across-sites": _across_sites(examination.verdicts),
        "subgroups": {
            column: {value: _tested(task, {"federated": own}) for value, own in values.items()}
            for column, values in examination.subgroups.items()
        },
    }


def _tested(task: Task, scores: Mapping[str, Scores]) -> Fields:
    tested: Fields = {"test": {}, "intervals": {}}
    for way, own in scores.items():
        estimates = task.estimates(own)
        values = {key: estimate and estimate.value for key, estimate in estimates.items()}
        tested["test"][way] = {"rows": own.tally.rows, **values}
        tested["intervals"][way] = {
            key: [estimate.low, estimate.high]
            for key, estimate in estimates.items()
            if estimate and estimate.low is not None
        }
    return tested


def _judged(task: Task, verdict: Verdict) -> Fields:
    """What one site has said of itself."""
    tallies = verdict.tallies
    judged = _tested(
        task, {way: Scores(own, stated=verdict.measures) for way, own in tallies.items()}
    )
    for way, tally in tallies.items():
        known = {key: value for key, value in judged["test"][way].items() if value is not None}
        judged["test"][way] |= _means(task, tally) | known
    return judged | {"gains": _gains(verdict)}


def _gains(verdict: Verdict) -> Fields:
    """Of each model over each other, in loss for each row."""
    ways = [way for way in ("adapted", "federated", "alone") if way in verdict.tallies]
    return {
        f"{way}-over-{rival}": vars(comparison.gain) | {"outcome": comparison.outcome}
        for way, rival in combinations(ways, 2)
        if (comparison := Comparison.of(verdict, way, rival))
    }


def _across_sites(verdicts: Mapping[str, Verdict]) -> Fields:
    measures: dict[str, list[Estimate]] = {}
    for verdict in verdicts.values():
        for key, estimate in verdict.measures.items():
            measures.setdefault(key, []).append(estimate)
    means = {key: across_sites(own, *metric_range(key)) for key, own in measures.items()}
    return {key: vars(mean) for key, mean in means.items() if mean}


def _turns(task: Task, verdicts: Mapping[str, Verdict]) -> Fields:
    sites = {name: _judged(task, verdict) for name, verdict in verdicts.items()}
    return {"across-sites": _across_sites(verdicts), "sites": sites}


def _site(run: Run, name: str, examination: Examination) -> Fields:
    summary = run.summaries[name]
    verdict = examination.verdicts.get(name)
    return {
        **dict(
            zip(("training-rows", "validation-rows", "test-rows"), run.rows_at(name), strict=True)
        ),
        "classes": summary.classes,
        **(
            _judged(run.blend.task, verdict)
            if verdict
            else {"test": {}, "intervals": {}, "gains": {}}
        ),
        "advice": examination.advice(verdict).way if verdict and verdict.squares else None,
    }


def _means(task: Task, tally: Tally) -> Fields:
    return task.tally_metrics(tally) if tally.rows else dict.fromkeys(task.tally_metrics(Tally(1)))


def _curve(task: Task, history: list[Tally]) -> list[Fields]:
    return [
        {"cycle": cycle}
        | {f"validation-{key}": value for key, value in _means(task, tally).items()}
        for cycle, tally in enumerate(history, 1)
    ]
