"""The run folder: its files' names, and whether it is free. This needs no torch."""

from datetime import datetime
from pathlib import Path
from typing import Any

from fedapp import files, records
from fedapp.errors import FedappError
from fedapp.settings import Settings

FORMAT = 2
MODEL, SCHEMA, CONFIG = "model.safetensors", "schema.json", "config.toml"
METRICS, REPORT, COEFFICIENTS = "metrics.json", "report.html", "coefficients.csv"
REMEDY = "Copy the run again."


def claim_folder(settings: Settings) -> Path:
    if settings.resume and not settings.out:
        raise FedappError("Say with --out which run to resume.")
    folder = Path(settings.out or f"runs/{datetime.now().astimezone():%Y-%m-%d-%H%M%S}")
    check_free(folder, settings.overwrite or settings.resume)
    return folder


def check_free(folder: Path, overwrite: bool) -> None:
    """Fail before training, and never replace anything but a run."""
    inside = files.names_in(folder)
    if others := inside - {MODEL, SCHEMA, CONFIG, METRICS, REPORT, COEFFICIENTS}:
        raise FedappError(
            f"{folder} exists, and {min(others)} there is no part of a run. Choose another --out."
        )
    if inside and not overwrite:
        raise FedappError(f"{folder} holds a run. Choose another --out, or add --overwrite.")
    files.check_writable(folder)
    files.check_writable(folder.resolve().parent)  # for the checkpoint


def check_free_to_evaluate(folder: Path, overwrite: bool) -> None:
    if (folder / MODEL).exists():
        raise FedappError(f"{folder} holds a model. Choose another --out.")
    check_free(folder, overwrite)


def load_metrics(folder: Path) -> dict[str, Any]:
    stored: dict[str, Any] = records.read(folder / METRICS, FORMAT, REMEDY)
    if not stored.keys() >= {"strategy", "sites", "test", "history", "audit", "privacy"}:
        raise records.DamagedError(f"{folder / METRICS} is damaged. {REMEDY}")
    return stored
