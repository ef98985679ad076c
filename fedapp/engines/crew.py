"""Answering a round's calls for simulated sites, in this process or with forks of it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import numpy as np

from fedapp.arrays import Array
from fedapp.engines.forks import Fork
from fedapp.federation.protocol import PLAN, Call, Reply
from fedapp.federation.site.client import SiteClient, evaluate_together, fit_together
from fedapp.federation.site.work import OpenPlan
from fedapp.learning.cores import cores, on_cores

MOST_PROCESSES = 8  # each costs the server a transfer of the weights; threads take further cores
VISIT_ROWS = 100  # a visit's own cost is about that of so many rows
BUNDLE_BYTES = 16 << 20  # with many classes, each site's test sums take megabytes
# All are by the sites' nodes.
Clients = Mapping[int, SiteClient]
Calls = Mapping[int, Call]
Answers = Callable[[Clients, Calls], Iterator[tuple[int, Reply]]]


@dataclass
class Bundle:
    """Replies that are passed on together. To pass on each update would take longer than a small
    site's training, so those that the server only adds up, which are integers, are added here."""

    replies: dict[int, Reply] = field(default_factory=dict)
    total: Array | None = None

    def fill(self, pending: Iterator[tuple[int, Reply]]) -> None:
        size = 0
        for node, reply in pending:
            if reply.arrays and reply.arrays[0].dtype == np.int64:
                self._add(reply.arrays.pop())
            self.replies[node] = reply
            if (size := size + reply.size) > BUNDLE_BYTES:
                break

    def _add(self, update: Array) -> None:
        if self.total is None:
            self.total = update
        else:
            self.total += update

    def __iter__(self) -> Iterator[tuple[int, Reply]]:
        """The first site brings the sum, and the others zeros."""
        if self.total is None:
            yield from self.replies.items()
            return
        zeros = np.broadcast_to(np.int64(0), self.total.shape)
        for index, (node, reply) in enumerate(self.replies.items()):
            yield node, Reply(reply.record, [zeros if index else self.total])


def answers(clients: Clients, calls: Calls) -> Iterator[tuple[int, Reply]]:
    nodes = list(calls)
    answer = fit_together if calls[nodes[0]].method == "fit" else evaluate_together
    for index, reply in answer([clients[node] for node in nodes], list(calls.values())):
        yield nodes[index], reply


class Crew:
    """A site stays with one process, which so keeps what it has worked out for it."""

    def __init__(self) -> None:
        self.plan = b""
        self.loads: dict[int, int] = {}
        self.groups: list[list[int]] = []  # this process's own, and then each fork's
        self.forks: list[Fork[[Calls, int], Bundle]] = []

    def answers(self, clients: Clients, calls: Calls) -> Iterator[tuple[int, Reply]]:
        if len(calls) == 1 or cores() == 1:
            yield from answers(clients, calls)
            return
        first = min(calls)
        if calls[first].config[PLAN] != self.plan:
            self._fork(clients, clients[first].prepare(calls[first]).opened)
        own, *others = (self._part(calls, group) for group in self.groups)
        busy = [(fork, part) for fork, part in zip(self.forks, others, strict=True) if part[0]]
        for fork, part in busy:
            fork.start(*part)
        for bundle in chain(_bundles(clients, *own), *(fork.results() for fork, _ in busy)):
            yield from bundle

    def close(self) -> None:
        while self.forks:
            self.forks.pop().close()

    def _fork(self, clients: Clients, opened: OpenPlan) -> None:
        """Anew for each plan, so that all share the rows that were encoded for it."""
        self.close()
        self.plan = opened.packed
        self.loads = {
            node: VISIT_ROWS + len(client.split(opened.plan.greeting).training)
            for node, client in clients.items()
        }
        self.groups = _even_groups(self.loads, min(cores(), len(clients), MOST_PROCESSES))
        self.forks += (Fork(partial(_bundles, clients)) for _ in self.groups[1:])

    def _part(self, calls: Calls, group: list[int]) -> tuple[Calls, int]:
        """A group's calls, and its share of the cores."""
        own = {node: calls[node] for node in group if node in calls}
        share = sum(self.loads[node] for node in own) / sum(self.loads[node] for node in calls)
        return own, max(round(share * cores()), 1)


def _bundles(clients: Clients, calls: Calls, threads: int) -> Iterator[Bundle]:
    pending = answers(clients, calls)
    left = len(calls)
    while left:
        bundle = Bundle()
        with on_cores(threads):
            bundle.fill(pending)
        left -= len(bundle.replies)
        yield bundle


def _even_groups(loads: Mapping[int, int], count: int) -> list[list[int]]:
    """
    >>> _even_groups({1: 50, 2: 30, 3: 90, 4: 20}, 2)
    [[3], [1, 2, 4]]
    """
    groups: list[list[int]] = [[] for _ in range(count)]
    totals = np.zeros(count)
    for node in sorted(loads, key=loads.__getitem__, reverse=True):
        lightest = totals.argmin()
        groups[lightest].append(node)
        totals[lightest] += loads[node]
    return groups
