"""A site's record of the privacy budget that it has spent, across runs and restarts."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from fedapp import files
from fedapp.arrays import pack, unpack
from fedapp.errors import RefusalError

FORMAT = 1
Reply = TypeVar("Reply")


class Charge(msgspec.Struct, frozen=True):
    epsilon: float
    delta: float


class Book(msgspec.Struct):
    format: int = FORMAT
    runs: dict[str, Charge] = {}


class Ledger:
    """Runs add up, by basic composition. Each is charged before anything of it leaves."""

    def __init__(self, folder: Path) -> None:
        self.path, self.replies = folder / "ledger.json", folder / "replies"
        remedy = "Restore it from a backup: without it, the budget would start afresh."
        is_new = not (self.path.exists() or self.replies.exists())
        self.book = Book() if is_new else files.read_record(self.path, Book, FORMAT, remedy)

    def spent(self, without: str = "") -> float:
        return sum(charge.epsilon for run, charge in self.book.runs.items() if run != without)

    def charge(self, run: str, epsilon: float, delta: float) -> None:
        if run not in self.book.runs or self.book.runs[run].epsilon < epsilon:
            book = Book(FORMAT, self.book.runs | {run: Charge(epsilon, delta)})
            files.write_record(self.path, book)
            self.book = book

    def once(self, run: str, step: str, kind: type[Reply], compute: Callable[[], Reply]) -> Reply:
        """Asked again, as after a crash, a site repeats its reply. Fresh noise would cost more."""
        if not (path := self.replies / run / step).exists():
            files.write(path, pack(compute()))
        return unpack(path.read_bytes(), kind)

    def hold_to(self, run: str, plan: bytes) -> None:
        """The noise is set for one plan, so a run cannot change it on the way."""
        if self.once(run, "plan", str, lambda: name_of(plan)) != name_of(plan):
            raise RefusalError("The run has changed its plan, which would void the privacy budget.")


def name_of(content: bytes) -> str:
    """A name for a file that whoever chose the content has no say in."""
    return hashlib.sha256(content).hexdigest()[:24]
