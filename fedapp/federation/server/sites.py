"""The server's view of the sites: calls by name, checked replies, and who is away."""

from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from fedapp.arrays import pack, unpack
from fedapp.errors import FedappError, RefusalError, listed
from fedapp.federation import protocol
from fedapp.federation.link import Absence, Link
from fedapp.federation.protocol import GREETING, RECORD, Call, Reply
from fedapp.federation.server import checks
from fedapp.runs.checkpoint import Checkpoint
from fedapp.runs.run import Traffic
from fedapp.settings import Settings
from fedapp.tables.summary import Summary
from fedapp.version import __version__

Answer = TypeVar("Answer")


class Sites:
    def __init__(
        self,
        link: Link,
        nodes: Mapping[int, str],
        *,
        are_simulated: bool,
        quorum: int = 0,
        notify: Callable[[str], None] = print,
    ) -> None:
        """`nodes` gives each node's site. An empty name is learnt from the site itself."""
        self.link = link
        self.names = dict(nodes)
        self.are_simulated = are_simulated
        self.quorum, self.notify = quorum, notify
        self.nodes: dict[str, int] = {}
        self.summaries: dict[str, Summary] = {}
        self.public_keys: dict[str, bytes] = {}
        self.traffic: dict[str, Traffic] = {}
        self.missed: dict[str, list[int]] = {}
        self.cycle = 0
        self.absent: dict[str, str] = {}  # in this cycle, and why

    def introduce(self, greeting: protocol.Greeting) -> list[protocol.Introduction]:
        def read(node: int, reply: Reply) -> protocol.Introduction:
            introduction = unpack(reply.record, protocol.Introduction)
            checks.check_introduction(introduction, greeting.privacy.hides("summaries"))
            self._learn(node, introduction.name, introduction.public_key)
            self._count(node, reply)
            return introduction

        call = Call("get_properties", {GREETING: pack(greeting)})
        return list(self._exchange(dict.fromkeys(self.names, call), read).values())

    def identify(self, settings: Settings) -> dict[str, bytes]:
        """The fingerprints of the sites that answer."""

        def read(node: int, reply: Reply) -> bytes:
            identity = unpack(reply.record, protocol.Identity)
            self._learn(node, identity.name, identity.public_key)
            return identity.fingerprint

        request = protocol.Identify(
            __version__, bool(settings.dp_epsilon), settings.task, settings.time
        )
        calls = dict.fromkeys(self.names, Call("get_properties", {RECORD: pack(request)}))
        replies = self.link.exchange(calls, read, self._refused)
        return {self.names[node]: r for node, r in replies.items() if not isinstance(r, Absence)}

    def enrol(self, state: Checkpoint) -> None:
        """The run's sites are those that were there when it began."""
        known = {name: node for node, name in self.names.items()}
        self.summaries = {site.name: site.summary for site in state.introductions}
        stored_keys = {site.name: site.public_key for site in state.introductions}
        self.public_keys = stored_keys | self.public_keys
        # A site that was revoked since gets an id that no node has.
        self.nodes = {name: known.get(name, -index) for index, name in enumerate(self.summaries)}
        self.names |= {node: name for name, node in self.nodes.items()}
        self.traffic = self.traffic | state.traffic
        self.missed = state.missed
        state.traffic = self.traffic

    def begin(self, cycle: int) -> None:
        """Start counting absences afresh, for a cycle or, with 0, for what follows the last."""
        self.cycle = cycle
        self.absent = {}

    def present(self) -> list[str]:
        """The sites that are worth asking."""
        gone = self.link.gone()
        lost = (n for n, node in self.nodes.items() if node in gone or not self.public_keys[n])
        self._excuse({name: "it is offline" for name in lost if name not in self.absent})
        return [name for name in self.nodes if name not in self.absent]

    def ask(
        self, calls: Mapping[str, Call], read: Callable[[str, Reply], Answer], excuses: bool = True
    ) -> dict[str, Answer]:
        """Without `excuses`, a site that does not answer is merely left out of the result."""

        def counted(node: int, reply: Reply) -> Answer:
            answer = read(self.names[node], reply)
            self._count(node, reply)
            return answer

        by_node = {self.nodes[name]: call for name, call in calls.items()}
        return self._exchange(by_node, counted, excuses)

    def ask_simulation(self, call: Call, kind: type[Answer]) -> Answer:
        """It answers through any of its nodes, so this is no site's traffic."""
        calls = {min(self.names): call}
        (answer,) = self._exchange(calls, lambda _, reply: unpack(reply.record, kind)).values()
        return answer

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

    def _learn(self, node: int, name: str, public_key: bytes) -> None:
        self.names[node] = self.names[node] or name
        checks.require(name == self.names[node], "another site's name")
        checks.require(len(public_key) == 32, "an impossible key")
        self.public_keys[name] = public_key

    def _count(self, node: int, reply: Reply) -> None:
        traffic = self.traffic.setdefault(self.names[node], Traffic())
        traffic.messages += 1
        traffic.size += reply.size

    def _exchange(
        self, calls: Mapping[int, Call], read: Callable[[int, Reply], Answer], excuses: bool = True
    ) -> dict[str, Answer]:
        """Answers come in the order of the sites' names, so that nothing depends on timing."""
        replies = self.link.exchange(calls, read, self._refused)
        named = {self.names[node] or f"node {node}": reply for node, reply in replies.items()}
        absent = {name: reply.reason for name, reply in named.items() if isinstance(reply, Absence)}
        self._excuse(absent if excuses else {})
        return {name: named[name] for name in sorted(named) if name not in absent}

    def _refused(self, node: int, reason: str) -> Absence:
        """Once a run is under way, no one site can end it if the quorum can do without."""
        name = self.names[node]
        if not (self.nodes and self._can_spare({name: reason})):
            away = listed(f"{site} ({why})" for site, why in self.absent.items())
            reason += f" The run is without {away}." if away else ""
            raise RefusalError(f"Site {name}: {reason}" if name else reason)
        return Absence(f"it refused: {reason.removesuffix('.')}")

    def _can_spare(self, absent: Mapping[str, str]) -> bool:
        everyone = len(self.nodes or self.names)
        return everyone - len({*self.absent, *absent}) >= (self.quorum or everyone)

    def _excuse(self, absent: dict[str, str]) -> None:
        self.absent |= absent
        if absent and not self._can_spare(absent):
            reasons = listed((f"{name} ({self.absent[name]})" for name in sorted(self.absent)), 20)
            raise FedappError(
                f"No answer from {reasons}. Bring the sites back, or lower the number that must "
                "answer with --quorum. Then add --resume."
            )
        for name in absent if self.cycle else ():
            cycles = self.missed.setdefault(name, [])
            if cycles[-1:] == [self.cycle]:
                continue
            if cycles[-1:] != [self.cycle - 1]:
                self.notify(f"Going on without {name}: {absent[name]}.")
            cycles.append(self.cycle)
