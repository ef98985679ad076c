"""Calls as Flower messages, over a `Grid`."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from flwr.app import Message, MessageType, RecordDict
from flwr.common import (
    EvaluateIns,
    FitIns,
    GetPropertiesIns,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.serverapp import Grid

from fedapp.federation.flower.internals import (
    GET_PROPERTIES,
    LOST_ON_THE_WAY,
    NODE_UNAVAILABLE,
    pushed,
    records,
)
from fedapp.federation.flower.signals import Signals
from fedapp.federation.link import Absence, Read, Refused
from fedapp.federation.protocol import RECORD, Call, Reply

REFUSED = 100  # the error code of a site's considered "no"; Flower's own codes are small
ATTEMPTS = 3
POLL_SECONDS, ROLL_CALL_SECONDS = 0.005, 0.5
LONGEST_POLL = 1.0  # seconds; what a poll takes beyond this is the coordinator's own delay


@dataclass
class _Delivery:
    kind: str
    content: RecordDict
    message_id: str = ""  # of the copy that is under way; replies to earlier copies are ignored
    session: str = ""  # the node's when that copy was sent
    failures: int = 0
    reason: str = "it is offline"


class GridLink:
    """Flower messages. One is sent again if its site fails or restarts, within the time limit."""

    def __init__(self, grid: Grid, seconds: float, signals: Signals | None = None) -> None:
        """Time counts against a site only while the coordinator itself can be reached."""
        self.grid, self.seconds, self.signals = grid, seconds, signals
        self.away: set[int] = set()
        self._sessions: dict[int, str] = {}
        self._roll_call = -float("inf")

    def gone(self) -> Collection[int]:
        if self.away:
            self._call_roll()
        return self.away - self._sessions.keys()

    def exchange(self, calls: Mapping[int, Call], read: Read, refused: Refused) -> dict[int, Any]:
        """Push all at once and poll, as Flower's `send_and_receive` sleeps for 3 s at a time."""
        seconds_left = self.seconds
        polled = time.monotonic()
        # Many sites get the very same call, which is then packed once.
        packed = {key: _request(call) for key, call in {id(c): c for c in calls.values()}.items()}
        waiting = {node: _Delivery(*packed[id(call)]) for node, call in calls.items()}
        results: dict[int, Any] = {}
        while waiting:
            self._send(waiting, seconds_left)
            rung = self.signals.replied.last_ring() if self.signals else 0
            under_way = {d.message_id: node for node, d in waiting.items() if d.message_id}
            for reply in self.grid.pull_messages(list(under_way)) if under_way else ():
                if (node := under_way.pop(reply.metadata.reply_to_message_id, None)) is not None:
                    if reply.has_error() and reply.error.code == REFUSED:
                        results[node] = refused(node, reply.error.reason or "")
                    else:
                        self._receive(node, waiting[node], reply, read, results)
            if not self.signals or self.signals.is_reachable():
                seconds_left -= min(time.monotonic() - polled, LONGEST_POLL)
            polled = time.monotonic()
            for node, delivery in list(waiting.items()):
                # A site that was missed before is not waited for again until it is back.
                is_gone = node in self.away and node not in self._sessions
                if node in results:
                    self.away.discard(node)
                elif seconds_left <= 0 or is_gone or delivery.failures >= ATTEMPTS:
                    self.away.add(node)
                    results[node] = Absence(delivery.reason)
                else:
                    continue
                del waiting[node]
            if waiting:
                self._wait_for_a_reply(rung, len(waiting))
        return results

    def _wait_for_a_reply(self, rung: int, awaited: int) -> None:
        """Until the gateway rings, or it is time to look who is online."""
        deadline = time.monotonic() + ROLL_CALL_SECONDS
        time.sleep(min(awaited, 10) / 1000)  # a look takes longer with more replies to look for
        while self.signals and self.signals.replied.last_ring() == rung:
            if time.monotonic() > deadline:
                break
            time.sleep(POLL_SECONDS)

    def _call_roll(self) -> None:
        if time.monotonic() - self._roll_call > ROLL_CALL_SECONDS:
            self._sessions = {
                node.node_id: node.last_activated_at for node in self.grid.get_nodes()
            }
            self._roll_call = time.monotonic()

    def _send(self, waiting: dict[int, _Delivery], seconds_left: float) -> None:
        self._call_roll()
        due = {
            node: delivery
            for node, delivery in waiting.items()
            if node in self._sessions
            and (not delivery.message_id or delivery.session != self._sessions[node])
        }
        if due:
            # A message that outlived the wait would keep a returning site busy for nothing.
            lifetime = seconds_left + 1
            messages = [Message(d.content, node, d.kind, ttl=lifetime) for node, d in due.items()]
            for node, message_id in zip(due, self.grid.push_messages(messages), strict=False):
                due[node].message_id = message_id
                due[node].session = self._sessions[node]
                due[node].reason = f"it did not reply within {self.seconds:g} s"
            pushed.set()
            if self.signals:
                self.signals.sent.ring()

    def _receive(
        self,
        node: int,
        delivery: _Delivery,
        reply: Message,
        read: Read,
        results: dict[int, Any],
    ) -> None:
        delivery.message_id = ""
        if reply.has_content():
            try:
                results[node] = read(node, _reply(delivery.kind, reply.content))
                return
            except (ValueError, KeyError, TypeError, EOFError) as error:
                delivery.reason = Absence.invalid(error).reason
        elif reply.error.code in LOST_ON_THE_WAY:
            return
        elif reply.error.code == NODE_UNAVAILABLE:
            delivery.reason = "it is offline"
            self._sessions.pop(node, None)
            return
        else:
            delivery.reason = f"it failed: {reply.error.reason}"
        delivery.failures += 1


def _request(call: Call) -> tuple[str, RecordDict]:
    if call.method == "get_properties":
        return GET_PROPERTIES, records.getpropertiesins_to_recorddict(GetPropertiesIns(call.config))
    parameters = ndarrays_to_parameters([call.weights])
    if call.method == "fit":
        return MessageType.TRAIN, records.fitins_to_recorddict(
            FitIns(parameters, call.config), True
        )
    instruction = EvaluateIns(parameters, call.config)
    return MessageType.EVALUATE, records.evaluateins_to_recorddict(instruction, True)


def _reply(kind: str, content: RecordDict) -> Reply:
    record: Any
    if kind == MessageType.TRAIN:
        result = records.recorddict_to_fitres(content, keep_input=True)
        record = result.metrics[RECORD]
        return Reply(record, parameters_to_ndarrays(result.parameters))
    if kind == MessageType.EVALUATE:
        record = records.recorddict_to_evaluateres(content).metrics[RECORD]
    else:
        record = records.recorddict_to_getpropertiesres(content).properties[RECORD]
    return Reply(record)
