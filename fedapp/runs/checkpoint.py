"""A run's state between two cycles, kept beside its folder until the run is complete."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from fedapp import files, records
from fedapp.arrays import pack, unpack
from fedapp.errors import FedappError, listed
from fedapp.federation.protocol import Introduction, Plan, Verdict
from fedapp.learning.selection import Selection
from fedapp.runs.run import Traffic
from fedapp.settings import Operation, Settings
from fedapp.tables.summary import Summaries

FORMAT = 2
LEAST_INTERVAL = 1.0  # seconds; repeating that much work costs less than writing at every cycle
# They change how a run is carried out, and never its weights.
FREE_TO_CHANGE = {*Operation.annotations(), "engine", "workers", "data", "clients", "importance"}


class Collected(msgspec.Struct):
    """The sum of the sites' shares. With a nonce, it is still locked."""

    numbers: np.ndarray
    update: np.ndarray
    nonce: bytes
    locker: bytes = b""  # that site's public key
    sealed_locks: dict[str, bytes] = {}
    verdicts: dict[str, Verdict | None] = {}  # for each site in the sum


class Checkpoint(msgspec.Struct):
    """The sites keep no state of their own, so this is all of it."""

    settings: dict[str, Any]
    introductions: list[Introduction]
    plan: bytes = b""
    cycle: int = 0  # the last one trained
    parameters: bytes = b""
    strategy: dict[str, Any] = {}
    judged: np.ndarray | None = None  # the cycle's model, where that is not the parameters
    squares: np.ndarray | None = None  # a blend's mean squared gradients
    selections: list[Selection] = []  # one for each network
    traffic: dict[str, Traffic] = {}
    missed: dict[str, list[int]] = {}
    sums: dict[str, Collected] = {}  # the masked ones since that cycle
    turns: dict[str, Verdict | None] = {}  # of the sites that have been left out in turn
    turn: "Checkpoint | None" = None  # the one that is under way

    @property
    def are_virtual(self) -> bool:
        """Whether the sites are parts of one table, which its user has split up."""
        return self.introductions[0].origin == "partition"


class Checkpoints:
    """With no path, nothing is kept."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.due = 0.0

    def load(self, settings: Settings) -> Checkpoint | None:
        if not (self.path and self.path.exists()) or (settings.overwrite and not settings.resume):
            return None
        if not settings.resume:
            raise FedappError(
                f"{self.path} holds an unfinished run. Add --resume to go on with it, or "
                "--overwrite to start afresh."
            )
        stored = _read(self.path)
        if changed := changes(Settings.parse(stored.settings), settings):
            raise FedappError(
                f"The run cannot resume with other settings. It had {listed(changed)}."
            )
        return stored

    def is_due(self) -> bool:
        return bool(self.path) and time.monotonic() >= self.due

    def save(self, checkpoint: Checkpoint) -> None:
        if not self.path:
            return
        started = time.monotonic()
        try:
            files.write(
                self.path, pack(records.sealed({"format": FORMAT, "state": pack(checkpoint)}))
            )
        except OSError as error:
            raise FedappError(
                f"The checkpoint {self.path} cannot be written: {error.strerror}. "
                "Mend that, and add --resume."
            ) from None
        self.due = time.monotonic() + max(LEAST_INTERVAL, 20 * (time.monotonic() - started))

    def discard(self) -> None:
        if self.path:
            self.path.unlink(missing_ok=True)


def _read(path: Path) -> Checkpoint:
    remedy = "Start afresh with --overwrite."
    fields = records.read(path, FORMAT, remedy, syntax=msgspec.msgpack)
    try:
        if fields["format"] == 1:
            return unpack(pack(fields | {"selections": [fields["selection"]]}), Checkpoint)
        return unpack(fields["state"], Checkpoint)
    except (ValueError, KeyError):
        raise records.DamagedError(f"{path} is damaged. {remedy}") from None


@contextmanager
def checkpoints_beside(folder: Path, patience: float) -> Iterator[Checkpoints]:
    """Only one process at a time works on a run."""
    folder = folder.resolve()
    lock = folder.with_name(f".{folder.name}.lock")
    with files.locked(lock, f"Another process is still working on {folder}.", patience):
        yield Checkpoints(_path_beside(folder))


def _path_beside(folder: Path) -> Path:
    folder = folder.resolve()
    return folder.with_name(f"{folder.name}.checkpoint")


def format_1_summaries(settings: Settings) -> Summaries:
    """By site, if the settings resume a run that began in format 1. They tell how it read each
    column, where today's rules may decide otherwise."""
    path = _path_beside(Path(settings.out)) if settings.resume and settings.out else None
    if not (path and path.exists()):
        return {}
    stored = _read(path)
    if not unpack(stored.plan, Plan).greeting.splits_by_name:
        return {}
    return {site.name: site.summary for site in stored.introductions}


def changes(before: Settings, now: Settings) -> list[str]:
    """A run of one network goes on as one, whether or not it is told so again."""
    if before.blend and not now.blend:
        return ["blend = True"]
    old = before.flat()
    new = replace(now, blend=before.blend).flat()
    return [
        f"{key} = {old[key]!r}" for key in old if key not in FREE_TO_CHANGE and old[key] != new[key]
    ]
