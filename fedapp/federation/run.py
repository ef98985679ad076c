"""What a finished run knows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from msgspec import Struct

from fedapp.federation.messages import Pooled, Verdict
from fedapp.learning.audit import Audit, audit
from fedapp.learning.layers import Layers
from fedapp.learning.metrics import Counts, Scores, Tally
from fedapp.settings import Settings
from fedapp.tables.schema import Schema
from fedapp.tables.summary import Summary


class Progress(Struct, frozen=True):
    """A step of a run, for whoever is watching."""

    text: str
    cycle: int = 0
    cycles: int = 0
    is_notice: bool = False  # it stays on the screen

    def is_minor(self) -> bool:
        """Whether a log can do without it, and so get some ten lines of cycles."""
        return bool(self.cycle % max(1, self.cycles // 10))


class Traffic(Struct):
    """What the server got from one site."""

    messages: int = 0
    size: int = 0


Watcher = Callable[[Progress], None]


@dataclass(frozen=True)
class Run:
    settings: Settings  # as the user gave them; they repeat the run
    chosen: Settings  # with everything that was left open filled in
    schema: Schema
    layers: Layers
    summaries: dict[str, Summary]
    fingerprints: dict[str, bytes]  # of each site's data, where they may be kept
    are_virtual: bool
    findings: list[str]
    traffic: dict[str, Traffic]
    missed: dict[str, list[int]]  # the cycles that a site was away for
    history: list[Tally]
    cycle: int
    verdicts: dict[str, Verdict]
    pooled: Pooled | None

    def scores(self) -> dict[str, Scores]:
        """Each way of training, on the same test rows."""
        verdicts = self.verdicts.values()
        found = {"federated": Scores.merge([verdict.federated for verdict in verdicts])}
        if self.pooled:
            found["pooled"] = self.pooled.scores
        if alone := [verdict.alone for verdict in verdicts if verdict.alone]:
            found["alone"] = Scores.merge(alone)
        return found

    @cached_property
    def audit(self) -> Audit | None:
        counts = [verdict.audit for verdict in self.verdicts.values() if verdict.audit]
        return audit(Counts.merge(counts)) if counts else None
