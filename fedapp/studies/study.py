"""A study's folder: one file for each finished run, and the tables made from them."""

import hashlib
import json
import shutil
from collections import defaultdict
from functools import cache
from pathlib import Path

import msgspec

import strategies
from fedapp import files, records
from fedapp.engines.simulated import load_tables
from fedapp.errors import FedappError
from fedapp.runs.progress import Progress, Watcher
from fedapp.settings import Reading, Settings
from fedapp.studies.grid import Trial
from fedapp.studies.report import study_report
from fedapp.studies.results import Result, tidy_csv
from fedapp.studies.workers import Batch, Outcome, baseline_key, run_all
from fedapp.tables.datasets import DATASETS, AbsentDataError
from fedapp.version import __version__

FORMAT = 2
MARKER = "study.json"
PARTS = ("runs", "results.csv", "report.html")


class Study(msgspec.Struct):
    """What marks a folder as a study's, and says which fedapp made its results."""

    format: int
    fedapp: str = "0.1.0"
    code: str = ""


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
    study = Study(FORMAT, __version__, _code_digest())
    _claim_folder(folder, study, watch)
    outcomes = _stored_outcomes(paths, watch)
    if outcomes:
        watch(Progress(f"{len(outcomes)} of {len(trials)} runs are done already.", is_notice=True))
    batches, skipped = _batches([settings for settings in paths if settings not in outcomes], watch)
    if not (batches or outcomes):
        raise FedappError("None of the study's data is at hand.")
    records.write(folder / MARKER, records.sealed(msgspec.to_builtins(study)))
    count = len(outcomes) + sum(len(batch) for _, batch in batches)
    for settings, outcome in run_all(batches, address, workers) if batches else ():
        outcomes[settings] = outcome
        if not isinstance(outcome, str):
            result = {"format": FORMAT, "settings": settings.flat(), "metrics": outcome}
            records.write(paths[settings], records.sealed(result))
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
    stated = json.dumps([settings.flat(), digests], sort_keys=True)
    return hashlib.sha256(stated.encode()).hexdigest()[:20]


def _code_digest() -> str:
    """Many defaults are formulas, so only the code as a whole tells whether they have changed."""
    packages = Path(files.__file__).parent, Path(strategies.__file__).parent
    sources = sorted(path for package in packages for path in package.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def _claim_folder(folder: Path, study: Study, watch: Watcher) -> None:
    """Another fedapp's results are moved aside, so that one table never mixes two."""
    files.check_writable(folder)
    if not (folder / MARKER).exists():
        if files.names_in(folder):
            raise FedappError(f"{folder} exists and is no study. Choose another --out.")
        return
    stored = records.read(folder / MARKER, FORMAT, "Choose another --out.", Study)
    if stored != study and (parts := [name for name in PARTS if (folder / name).exists()]):
        aside = folder / "earlier" / str(len(files.names_in(folder / "earlier")) + 1)
        aside.mkdir(parents=True)
        shutil.copy(folder / MARKER, aside)
        for name in parts:
            (folder / name).rename(aside / name)
        notice = (
            f"Another fedapp ({stored.fedapp}) made this study's results, so the runs are "
            f"repeated. Its results are kept in {aside}."
        )
        watch(Progress(notice, is_notice=True))


def _stored_outcomes(paths: dict[Settings, Path], watch: Watcher) -> dict[Settings, Outcome]:
    outcomes = {}
    for settings, path in paths.items():
        try:
            if path.exists():
                outcomes[settings] = records.read(path, FORMAT, "Its run is repeated.")["metrics"]
        except records.DamagedError as error:
            watch(Progress(str(error), is_notice=True))
    return outcomes


def _batches(due: list[Settings], watch: Watcher) -> tuple[list[Batch], list[str]]:
    """Each table is read once. A public one that cannot be had is skipped, with a notice."""
    sources: dict[object, dict[Settings, list[Settings]]] = defaultdict(lambda: defaultdict(list))
    for settings in due:
        source = (
            settings.data,
            settings.part(Reading),
            settings.site_column,
            bool(settings.dp_epsilon),
        )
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
