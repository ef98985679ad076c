"""A study's folder: one file for each finished run, and the tables made from them."""

import hashlib
import json
from collections import defaultdict
from functools import cache
from pathlib import Path

import msgspec

from fedapp import files
from fedapp.errors import FedappError
from fedapp.federation.run import Progress, Watcher
from fedapp.federation.simulated import load_tables
from fedapp.settings import Reading, Settings
from fedapp.studies.grid import Trial
from fedapp.studies.report import study_report
from fedapp.studies.results import Result, tidy_csv
from fedapp.studies.workers import Batch, Outcome, baseline_key, run_all
from fedapp.tables.datasets import DATASETS, AbsentDataError

FORMAT = 1
MARKER = "study.json"


class Study(msgspec.Struct):
    """What marks a folder as a study's."""

    format: int


def run_study(
    trials: list[Trial], folder: Path, address: str, workers: int, watch: Watcher
) -> list[Result]:
    """Runs that the folder already has, with the same settings and files, are not repeated."""
    digest = cache(_file_digest)
    paths = {
        trial.settings: folder
        / "runs"
        / f"{_name(trial.settings, list(map(digest, trial.settings.data)))}.json"
        for trial in trials
    }
    _check_folder(folder)
    outcomes: dict[Settings, Outcome] = {
        settings: json.loads(path.read_bytes())["metrics"]
        for settings, path in paths.items()
        if path.exists()
    }
    if outcomes:
        watch(Progress(f"{len(outcomes)} of {len(trials)} runs are done already.", is_notice=True))
    batches, skipped = _batches([settings for settings in paths if settings not in outcomes], watch)
    if not (batches or outcomes):
        raise FedappError("None of the study's data is at hand.")
    files.write_record(folder / MARKER, Study(FORMAT))
    count = len(outcomes) + sum(len(batch) for _, batch in batches)
    for settings, outcome in run_all(batches, address, workers) if batches else ():
        outcomes[settings] = outcome
        if not isinstance(outcome, str):
            files.write(
                paths[settings],
                json.dumps({"settings": settings.flat(), "metrics": outcome}).encode(),
            )
        watch(Progress(f"Run {len(outcomes)} of {count}", len(outcomes), count))
    results = [
        Result.of(trial, outcomes[trial.settings]) for trial in trials if trial.settings in outcomes
    ]
    files.write(folder / "results.csv", tidy_csv(results))
    files.write(folder / "report.html", study_report(results, skipped).encode())
    return results


def _file_digest(name: str) -> str:
    if name in DATASETS or not Path(name).is_file():
        return name
    with Path(name).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _name(settings: Settings, digests: list[str]) -> str:
    """Defaults are left out, so that a setting which a later release adds changes no name."""
    defaults = Settings().flat()
    stated = {key: value for key, value in settings.flat().items() if value != defaults[key]}
    return hashlib.sha256(json.dumps([stated, digests], sort_keys=True).encode()).hexdigest()[:20]


def _check_folder(folder: Path) -> None:
    if (folder / MARKER).exists():
        files.read_record(folder / MARKER, Study, FORMAT, "Choose another --out.")
    elif folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise FedappError(f"{folder} exists and is no study. Choose another --out.")
    files.check_writable(folder)


def _batches(due: list[Settings], watch: Watcher) -> tuple[list[Batch], list[str]]:
    """Each table is read once. A public one that cannot be had is skipped, with a notice."""
    sources: dict[object, dict[Settings, list[Settings]]] = defaultdict(lambda: defaultdict(list))
    for settings in due:
        source = settings.data, settings.part(Reading), settings.site_column
        sources[source][baseline_key(settings)].append(settings)
    batches: list[Batch] = []
    skipped = []
    for groups in sources.values():
        first = next(iter(groups))
        watch(Progress(f"Reading {', '.join(first.data)}"))
        try:
            tables = load_tables(first)
        except AbsentDataError as error:
            skipped.append(f"Skipping {first.data[0]}: {error}")
            watch(Progress(skipped[-1], is_notice=True))
        else:
            batches += [(tables, batch) for batch in groups.values()]
    # The largest come first, so that no core is left waiting for one at the end.
    return sorted(batches, key=_size, reverse=True), skipped


def _size(batch: Batch) -> tuple[int, int]:
    tables, (first, *_) = batch
    return sum(table.rows * len(table.headers) for table in tables.values()), first.clients
