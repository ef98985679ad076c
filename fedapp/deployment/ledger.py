"""A site's record of the privacy budget that it has spent, across runs and restarts."""

import hashlib
from pathlib import Path
from typing import TypeVar

import msgspec

from fedapp import files, records
from fedapp.arrays import pack, unpack
from fedapp.errors import RefusalError

FORMAT = 2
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
        self.book: Book = Book() if is_new else records.read(self.path, FORMAT, remedy, Book)

    def spent(self, without: str = "") -> float:
        return sum(charge.epsilon for run, charge in self.book.runs.items() if run != without)

    def charge(self, run: str, epsilon: float, delta: float) -> None:
        if run not in self.book.runs or self.book.runs[run].epsilon < epsilon:
            book = Book(FORMAT, self.book.runs | {run: Charge(epsilon, delta)})
            records.write(self.path, records.sealed(msgspec.to_builtins(book)))
            self.book = book

    def once(self, run: str, step: str, kind: type[Reply], value: Reply) -> Reply:
        """Asked again, as after a crash, a site repeats its reply. Fresh noise would cost more."""
        path = self.replies / run / f"{step}.reply"
        bare = self.replies / run / step
        if not (path.exists() or bare.exists()):
            files.write(path, pack(records.sealed({"format": FORMAT, "reply": pack(value)})))
        try:
            if bare.exists():
                return unpack(_upgraded(step, bare.read_bytes()), kind)
            return unpack(records.read(path, FORMAT, "", syntax=msgspec.msgpack)["reply"], kind)
        except (ValueError, KeyError, TypeError):
            raise RefusalError(
                f"Its stored reply, replies/{run}/{step}, is damaged, and a fresh one would pass "
                "the privacy budget. Restore it from a backup, or start a new run."
            ) from None

    def hold_to(self, run: str, plan: bytes) -> None:
        """The noise is set for one plan, so a run cannot change it on the way."""
        if self.once(run, "plan", str, name_of(plan)) != name_of(plan):
            raise RefusalError("The run has changed its plan, which would void the privacy budget.")


def _upgraded(step: str, content: bytes) -> bytes:
    """Format 1 stored a reply alone, and its verdict had more around the noised tally."""
    return (
        pack(msgspec.msgpack.decode(content)["federated"]["tally"])
        if step == "verdict"
        else content
    )


def name_of(content: bytes) -> str:
    """A name for a file that whoever chose the content has no say in."""
    return hashlib.sha256(content).hexdigest()[:24]
