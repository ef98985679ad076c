"""The content of `metrics.json`."""

from typing import Any

from fedapp.learning.tasks.base import Scores, Tally, Task
from fedapp.runs.folder import FORMAT
from fedapp.runs.run import Run
from fedapp.settings import Privacy
from fedapp.version import __version__


def metrics(run: Run) -> dict[str, Any]:
    task, audit = run.blend.task, run.examination.audit
    # A simulation's have no secret key, so they would let guesses at a private row be tested.
    fingerprints = {} if run.are_simulated and run.settings.dp_epsilon else run.plan.fingerprints
    return {
        "format": FORMAT,
        "fedapp": __version__,
        "task": run.schema.task,
        "strategy": run.settings.strategy,
        "chosen-settings": run.choices(),
        "chosen-cycle": run.cycle,
        "members": run.members(),
        "test": {way: _tested(task, scores) for way, scores in run.scores().items()},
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
        "fingerprints": {name: fingerprint.hex() for name, fingerprint in fingerprints.items()},
        "sites": {name: _site(run, name) for name in run.summaries},
    }


def _site(run: Run, name: str) -> dict[str, Any]:
    summary, verdict, task = (
        run.summaries[name],
        run.examination.verdicts.get(name),
        run.blend.task,
    )
    tallies = {"federated": verdict.federated, "alone": verdict.alone} if verdict else {}
    return {
        "training-rows": summary.training_rows,
        "validation-rows": summary.validation_rows,
        "test-rows": summary.test_rows,
        "classes": summary.classes,
        "test": {
            way: _tested(task, Scores(tally)) | _means(task, tally)
            for way, tally in tallies.items()
            if tally
        },
    }


def _tested(task: Task, scores: Scores) -> dict[str, Any]:
    return {"rows": scores.tally.rows, **task.metrics(scores)}


def _means(task: Task, tally: Tally) -> dict[str, Any]:
    return task.tally_metrics(tally) if tally.rows else dict.fromkeys(task.tally_metrics(Tally(1)))


def _curve(task: Task, history: list[Tally]) -> list[dict[str, Any]]:
    return [
        {"cycle": cycle}
        | {f"validation-{key}": value for key, value in _means(task, tally).items()}
        for cycle, tally in enumerate(history, 1)
    ]
