"""The server's view of the sites: typed calls by name, with checked replies."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from flwr.common import (
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    GetPropertiesIns,
    GetPropertiesRes,
    Parameters,
)

from fedapp.arrays import pack, unpack
from fedapp.errors import FedappError, listed
from fedapp.federation import checks, messages
from fedapp.federation.link import Absence, Call, Link, SiteRefusedError
from fedapp.federation.messages import PLAN, RECORD
from fedapp.federation.run import Traffic
from fedapp.learning.metrics import Tally
from fedapp.tables.summary import Summary

Reply = TypeVar("Reply")


class Sites:
    def __init__(self, link: Link, nodes: Mapping[int, str]) -> None:
        """`nodes` gives each node's site. An empty name is learnt from the site itself."""
        self.link, self.names = link, dict(nodes)
        self.nodes: dict[str, int] = {}
        self.summaries: dict[str, Summary] = {}
        self.traffic: dict[str, Traffic] = defaultdict(Traffic)
        self.plan = b""

    def introduce(self, greeting: messages.Greeting) -> list[messages.Introduction]:
        def read(node: int, reply: GetPropertiesRes) -> messages.Introduction:
            introduction = unpack(reply.properties[RECORD], messages.Introduction)
            checks.check_introduction(introduction)
            self.names[node] = self.names[node] or introduction.name
            checks.require(introduction.name == self.names[node], "another site's name")
            self._count(node, reply.properties[RECORD])
            return introduction

        call = GetPropertiesIns({RECORD: pack(greeting)})
        introductions = self._exchange(dict.fromkeys(self.names, call), read)
        self.nodes = dict(sorted((name, node) for node, name in self.names.items()))
        self.summaries = {name: site.summary for name, site in introductions.items()}
        return list(introductions.values())

    def fit(
        self, calls: Mapping[str, FitIns], like: Parameters, size: int
    ) -> dict[str, tuple[FitRes, Tally]]:
        def read(node: int, reply: FitRes) -> tuple[FitRes, Tally]:
            summary, record = self.summaries[self.names[node]], reply.metrics.pop(RECORD)
            checks.check_update(reply, like, size, summary.training_rows)
            visited = unpack(record, messages.Visited)
            checks.check_tally(visited.validation, summary.validation_rows)
            self._count(node, record, *reply.parameters.tensors)
            return reply, visited.validation

        return self._exchange({self.nodes[name]: call for name, call in calls.items()}, read)

    def validate(self, names: Iterable[str], model: Parameters, cycle: int) -> dict[str, Tally]:
        def check(tally: Tally, summary: Summary) -> None:
            checks.check_tally(tally, summary.validation_rows)

        return self._evaluate(names, model, messages.Validate(cycle), Tally, check)

    def examine(
        self, model: Parameters, request: messages.Examine, classes: int
    ) -> dict[str, messages.Verdict]:
        def check(verdict: messages.Verdict, summary: Summary) -> None:
            checks.check_verdict(verdict, summary, classes)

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
            self._count(node, reply.metrics[RECORD])
            return record

        call = EvaluateIns(model, {PLAN: self.plan, RECORD: pack(request)})
        return self._exchange({self.nodes[name]: call for name in names}, read)

    def _count(self, node: int, *parts: Any) -> None:
        traffic = self.traffic[self.names[node]]
        traffic.messages += 1
        traffic.size += sum(map(len, parts))

    def _exchange(
        self, calls: Mapping[int, Call], read: Callable[[int, Any], Reply]
    ) -> dict[str, Reply]:
        """Replies come in the order of the sites' names, so that sums do not depend on timing."""
        try:
            replies = self.link.exchange(calls, read)
        except SiteRefusedError as error:
            name = self.names[error.node]
            raise FedappError(f"Site {name}: {error}" if name else str(error)) from None
        named = {self.names[node] or f"node {node}": reply for node, reply in replies.items()}
        if absent := {n: reply.reason for n, reply in named.items() if isinstance(reply, Absence)}:
            raise FedappError(
                f"No answer from {listed(f'{n} ({absent[n]})' for n in sorted(absent))}."
            )
        return dict(sorted(named.items()))
