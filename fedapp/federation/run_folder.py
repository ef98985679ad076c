"""The run folder: written whole or not at all, and read back as a model."""

import json
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
import safetensors.numpy

from fedapp import files
from fedapp.arrays import to_json
from fedapp.errors import FedappError
from fedapp.federation.run import Run
from fedapp.learning.layers import Layers
from fedapp.learning.metrics import Scores, Tally
from fedapp.settings import Network, Privacy, Settings, read_toml
from fedapp.tables.schema import Schema
from fedapp.version import __version__

FORMAT = 1
MODEL, SCHEMA, CONFIG = "model.safetensors", "schema.json", "config.toml"
METRICS, REPORT = "metrics.json", "report.html"
# They say where one run went and how it got there, so a repeat must not inherit them.
NOT_REPEATED = ("out", "overwrite", "resume")


def claim_folder(settings: Settings) -> Path:
    if settings.resume and not settings.out:
        raise FedappError("Say with --out which run to resume.")
    folder = Path(settings.out or f"runs/{datetime.now().astimezone():%Y-%m-%d-%H%M%S}")
    check_free(folder, settings.overwrite or settings.resume)
    return folder


def check_free(folder: Path, overwrite: bool) -> None:
    """Fail before training, and never replace anything but a run."""
    if folder.exists():
        inside = {path.name for path in folder.iterdir()} if folder.is_dir() else {folder.name}
        if others := inside - {MODEL, SCHEMA, CONFIG, METRICS, REPORT}:
            raise FedappError(
                f"{folder} exists, and {min(others)} there is no part of a run. "
                "Choose another --out."
            )
        if inside and not overwrite:
            raise FedappError(f"{folder} holds a run. Choose another --out, or add --overwrite.")
    files.check_writable(folder)


def save(run: Run, folder: Path, report: str) -> None:
    contents = model_files(run.schema, run.layers, run.settings)
    contents |= {METRICS: to_json(metrics(run)), REPORT: report.encode()}
    check_free(folder, run.settings.overwrite)
    files.write_folder(folder, contents)


def model_files(schema: Schema, layers: Layers, settings: Settings) -> dict[str, bytes]:
    return {
        MODEL: safetensors.numpy.save(layers.named(), {"fedapp-format": str(FORMAT)}),
        SCHEMA: to_json(schema),
        CONFIG: settings.toml(without=NOT_REPEATED).encode(),
    }


def load(folder: Path) -> tuple[Schema, Layers, Settings]:
    if not (folder / MODEL).is_file():
        raise FedappError(f"{folder} is not a run folder: it has no {MODEL}.")
    try:
        with safetensors.safe_open(folder / MODEL, "numpy") as stored:
            if int(stored.metadata()["fedapp-format"]) > FORMAT:
                raise FedappError(f"A newer fedapp wrote {folder}. Upgrade to read it.")
            schema = msgspec.json.decode((folder / SCHEMA).read_bytes(), type=Schema)
            settings = Settings.parse(read_toml(folder / CONFIG))
            layers = Layers(schema.inputs, len(schema.classes), settings.part(Network))
            for name, view in layers.named().items():
                view[:] = stored.get_tensor(name).reshape(view.shape)
    except FedappError:
        raise
    except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise FedappError(f"The run in {folder} is damaged ({error}). Copy it again.") from None
    return schema, layers, settings


def load_metrics(folder: Path) -> dict[str, Any]:
    stored: dict[str, Any] = json.loads((folder / METRICS).read_bytes())
    return stored


def metrics(run: Run) -> dict[str, Any]:
    """The content of `metrics.json`."""
    chosen, given = run.chosen.flat(), run.settings.flat()
    return {
        "format": FORMAT,
        "fedapp": __version__,
        "strategy": run.chosen.strategy,
        "chosen-settings": {key: value for key, value in chosen.items() if value != given[key]},
        "chosen-cycle": run.cycle,
        "test": _each(run.scores()),
        "history": _curve(run.history),
        "pooled-history": _curve(run.pooled.history if run.pooled else []),
        "audit": run.audit
        and {
            "pairs": run.audit.pairs,
            "auc": vars(run.audit.auc),
            "true-positive-rate": vars(run.audit.true_positive_rate),
        },
        "privacy": run.settings.part(Privacy).flat(),
        "missed-cycles": run.missed,
        "findings": run.findings,
        "sites": {
            name: {
                "training-rows": summary.training_rows,
                "validation-rows": summary.validation_rows,
                "test-rows": summary.test_rows,
                "classes": summary.classes,
                "test": _each(
                    {"federated": run.verdicts[name].federated, "alone": run.verdicts[name].alone}
                )
                if name in run.verdicts
                else {},
            }
            for name, summary in run.summaries.items()
        },
    }


def _each(scores: Mapping[str, Scores | None]) -> dict[str, Any]:
    return {way: {"rows": s.tally.rows, **s.metrics()} for way, s in scores.items() if s}


def _curve(history: list[Tally]) -> list[dict[str, float | None]]:
    return [
        {
            "cycle": cycle,
            "validation-accuracy": score.correct / score.rows if score.rows else None,
            "validation-loss": score.loss / score.rows if score.rows else None,
        }
        for cycle, score in enumerate(history, 1)
    ]
