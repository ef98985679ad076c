"""The server's view of the sites: typed calls by name, with checked replies."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

from flwr.common import (
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    GetPropertiesIns,
    GetPropertiesRes,
    Parameters,
    ndarrays_to_parameters,
)

from fedapp.arrays import Array, pack, unpack
from fedapp.errors import FedappError, RefusalError, listed
from fedapp.federation import checks, messages
from fedapp.federation.checkpoint import Checkpoint
from fedapp.federation.link import Absence, Call, Link
from fedapp.federation.messages import IDENTIFY, PLAN, RECORD
from fedapp.federation.run import Traffic
from fedapp.learning.metrics import Tally
from fedapp.tables.summary import Summary
from fedapp.version import __version__

Reply = TypeVar("Reply")


class Sites:
    def __init__(
        self,
        link: Link,
        nodes: Mapping[int, str],
        quorum: int = 0,
        notify: Callable[[str], None] = print,
    ) -> None:
        """`nodes` gives each node's site. An empty name is learnt from the site itself."""
        self.link, self.names, self.quorum, self.notify = link, dict(nodes), quorum, notify
        self.nodes: dict[str, int] = {}
        self.summaries: dict[str, Summary] = {}
        self.traffic: dict[str, Traffic] = {}
        self.missed: dict[str, list[int]] = {}
        self.plan, self.cycle, self.is_unweighted = b"", 0, False
        self.absent: dict[str, str] = {}  # in this cycle, and why

    def introduce(self, greeting: messages.Greeting) -> list[messages.Introduction]:
        def read(node: int, reply: GetPropertiesRes) -> messages.Introduction:
            introduction = unpack(reply.properties[RECORD], messages.Introduction)
            checks.check_introduction(introduction, greeting.privacy.hides("summaries"))
            self._learn_name(node, introduction.name)
            self.count(node, reply.properties[RECORD])
            return introduction

        call = GetPropertiesIns({RECORD: pack(greeting)})
        introductions = self._exchange(dict.fromkeys(self.names, call), read)
        return list(introductions.values())

    def identify(self, is_private: bool) -> dict[str, bytes]:
        """The fingerprints of the sites that answer."""

        def read(node: int, reply: GetPropertiesRes) -> bytes:
            identity = unpack(reply.properties[RECORD], messages.Identity)
            self._learn_name(node, identity.name)
            return identity.fingerprint

        call = GetPropertiesIns({IDENTIFY: pack(messages.Identify(__version__, is_private))})
        replies = self.link.exchange(dict.fromkeys(self.names, call), read, self.refused)
        return {self.names[node]: r for node, r in replies.items() if not isinstance(r, Absence)}

    def _learn_name(self, node: int, name: str) -> None:
        self.names[node] = self.names[node] or name
        checks.require(name == self.names[node], "another site's name")

    def enrol(self, state: Checkpoint) -> None:
        """The run's sites are those that were there when it began."""
        self.plan, self.is_unweighted = state.plan, state.settings["weighting"] == "equal"
        known = {name: node for node, name in self.names.items()}
        self.summaries = {site.name: site.summary for site in state.introductions}
        # A site that was revoked since gets an id that no node has.
        self.nodes = {name: known.get(name, -index) for index, name in enumerate(self.summaries)}
        self.names |= {node: name for name, node in self.nodes.items()}
        self.traffic, self.missed = self.traffic | state.traffic, state.missed
        state.traffic = self.traffic

    def begin(self, cycle: int) -> None:
        """Start counting absences afresh, for a cycle or, with 0, for what follows the last."""
        self.cycle, self.absent = cycle, {}

    def absences(self, examined: Collection[str]) -> list[str]:
        found = [
            f"{name} missed cycles {listed(cycles, 20)}." for name, cycles in self.missed.items()
        ]
        if untested := [name for name in self.nodes if name not in examined]:
            found.append(f"Away at the end, and so without test results: {listed(untested)}.")
        if strangers := [name for name in self.names.values() if name not in self.nodes]:
            found.append(
                f"Away at the start, and so no part of the run: {listed(sorted(strangers))}."
            )
        return found

    def fit(
        self, calls: Mapping[str, FitIns], like: Parameters, size: int
    ) -> dict[str, tuple[FitRes, Tally]]:
        def read(node: int, reply: FitRes) -> tuple[FitRes, Tally]:
            checks.check_update(reply, like, size)
            return self.read_visit(node, reply, reply.parameters.tensors)

        return self._exchange({self.nodes[name]: call for name, call in calls.items()}, read)

    def read_visit(self, node: int, reply: FitRes, weights: list[bytes]) -> tuple[FitRes, Tally]:
        summary, record = self.summaries[self.names[node]], reply.metrics[RECORD]
        checks.check_effort(reply, 1 if self.is_unweighted else summary.training_rows)
        visited = unpack(record, messages.Visited)
        checks.check_tally(visited.validation, summary.validation_rows)
        self.count(node, record, *weights)
        reply.metrics = {"steps": visited.steps}
        return reply, visited.validation

    def validate(self, done: Collection[str], weights: Array, cycle: int) -> dict[str, Tally]:
        """Ask the sites that have not judged these weights in the course of training."""
        if not (
            names := [name for name in self.nodes if name not in done and name not in self.absent]
        ):
            return {}

        def check(tally: Tally, summary: Summary) -> None:
            checks.check_tally(tally, summary.validation_rows)

        return self._evaluate(
            names, ndarrays_to_parameters([weights]), messages.Validate(cycle), Tally, check
        )

    def examine(
        self, model: Parameters, request: messages.Examine, classes: int
    ) -> dict[str, messages.Verdict]:
        def check(verdict: messages.Verdict, summary: Summary) -> None:
            checks.check_verdict(verdict, summary, classes)

        self.begin(0)
        return self._evaluate(self.nodes, model, request, messages.Verdict, check)

    def pool(self, model: Parameters, request: messages.Pool) -> messages.Pooled:
        """The simulation answers this, through any of its nodes, so it is no site's traffic."""

        def read(_: int, reply: EvaluateRes) -> messages.Pooled:
            return unpack(reply.metrics[RECORD], messages.Pooled)

        call = EvaluateIns(model, {PLAN: self.plan, RECORD: pack(request)})
        (pooled,) = self._exchange({min(self.names): call}, read).values()
        return pooled

    def _evaluate(
        self,
        names: Iterable[str],
        model: Parameters,
        request: messages.Evaluation,
        kind: type[Reply],
        check: Callable[[Reply, Summary], None],
    ) -> dict[str, Reply]:
        def read(node: int, reply: EvaluateRes) -> Reply:
            record = unpack(reply.metrics[RECORD], kind)
            check(record, self.summaries[self.names[node]])
            self.count(node, reply.metrics[RECORD])
            return record

        call = EvaluateIns(model, {PLAN: self.plan, RECORD: pack(request)})
        return self._exchange({self.nodes[name]: call for name in names}, read)

    def count(self, node: int, *parts: Any) -> None:
        traffic = self.traffic.setdefault(self.names[node], Traffic())
        traffic.messages += 1
        traffic.size += sum(map(len, parts))

    def _exchange(
        self, calls: Mapping[int, Call], read: Callable[[int, Any], Reply]
    ) -> dict[str, Reply]:
        """Replies come in the order of the sites' names, so that sums do not depend on timing."""
        replies = self.link.exchange(calls, read, self.refused)
        named = {self.names[node] or f"node {node}": reply for node, reply in replies.items()}
        if absent := {n: reply.reason for n, reply in named.items() if isinstance(reply, Absence)}:
            self.excuse(absent)
        return {name: named[name] for name in sorted(named) if name not in absent}

    def refused(self, node: int, reason: str) -> Absence:
        """Once a run is under way, no one site can end it if the quorum can do without."""
        name = self.names[node]
        if not (self.nodes and self.can_spare({name: reason})):
            raise RefusalError(f"Site {name}: {reason}" if name else reason)
        return Absence(f"it refused: {reason.removesuffix('.')}")

    def can_spare(self, absent: Mapping[str, str]) -> bool:
        everyone = len(self.nodes or self.names)
        return everyone - len({*self.absent, *absent}) >= (self.quorum or everyone)

    def excuse(self, absent: dict[str, str]) -> None:
        self.absent |= absent
        if not self.can_spare(absent):
            reasons = listed((f"{name} ({self.absent[name]})" for name in sorted(self.absent)), 20)
            raise FedappError(
                f"No answer from {reasons}. Bring the sites back, or lower the number that must "
                "answer with --quorum. Then add --resume."
            )
        for name in absent if self.cycle else ():
            cycles = self.missed.setdefault(name, [])
            if cycles[-1:] != [self.cycle - 1]:
                self.notify(f"Going on without {name}: {absent[name]}.")
            cycles.append(self.cycle)
