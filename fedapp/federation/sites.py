"""The server's view of the sites: typed calls by name, over any Flower `Grid`."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TypeVar

from flwr.app import Message, MessageType, RecordDict
from flwr.common import EvaluateIns, FitIns, FitRes, GetPropertiesIns, Parameters
from flwr.serverapp import Grid

from fedapp.arrays import pack, unpack
from fedapp.errors import FedappError, listed
from fedapp.federation import messages
from fedapp.federation.flower_internals import GET_PROPERTIES, records
from fedapp.federation.messages import PLAN, RECORD
from fedapp.federation.run import Traffic
from fedapp.settings import Settings

REFUSED = 100  # the error code of a site's considered "no"; Flower's own codes are small
UNNAMED = "node "  # how a simulated node goes until it has said who it is
POLL_SECONDS = 0.01
Reply = TypeVar("Reply")


class Sites:
    def __init__(self, grid: Grid, nodes: dict[str, int], settings: Settings) -> None:
        self.grid, self.nodes, self.settings = grid, nodes, settings
        self.plan = b""
        self.received: dict[int, Traffic] = defaultdict(Traffic)

    def traffic(self) -> dict[str, Traffic]:
        return {name: self.received[node] for name, node in self.nodes.items()}

    def introduce(self, greeting: messages.Greeting) -> list[messages.Introduction]:
        """From here on the nodes go by the sites' names, in their order."""
        content = records.getpropertiesins_to_recorddict(GetPropertiesIns({RECORD: pack(greeting)}))
        replies = {
            self.nodes[node]: unpack(
                records.recorddict_to_getpropertiesres(reply).properties[RECORD],
                messages.Introduction,
            )
            for node, reply in self._exchange(dict.fromkeys(self.nodes, (GET_PROPERTIES, content)))
        }
        self.nodes = dict(sorted((reply.name, node) for node, reply in replies.items()))
        return [replies[node] for node in self.nodes.values()]

    def fit(self, instructions: Mapping[str, FitIns]) -> dict[str, FitRes]:
        requests = {
            name: (MessageType.TRAIN, records.fitins_to_recorddict(ins, keep_input=True))
            for name, ins in instructions.items()
        }
        results = {
            name: records.recorddict_to_fitres(reply, keep_input=True)
            for name, reply in self._exchange(requests)
        }
        return dict(sorted(results.items()))

    def evaluate(
        self,
        names: list[str],
        parameters: Parameters,
        request: messages.Evaluation,
        kind: type[Reply],
    ) -> dict[str, Reply]:
        ins = EvaluateIns(parameters, {PLAN: self.plan, RECORD: pack(request)})
        content = records.evaluateins_to_recorddict(ins, keep_input=True)
        results = {
            name: unpack(records.recorddict_to_evaluateres(reply).metrics[RECORD], kind)
            for name, reply in self._exchange(dict.fromkeys(names, (MessageType.EVALUATE, content)))
        }
        return dict(sorted(results.items()))

    def _exchange(
        self, requests: Mapping[str, tuple[str, RecordDict]]
    ) -> Iterator[tuple[str, RecordDict]]:
        """Push all at once and poll: Flower's own `send_and_receive` sleeps for up to 3 s."""
        sent = [
            Message(content, self.nodes[name], kind) for name, (kind, content) in requests.items()
        ]
        waiting = dict(zip(self.grid.push_messages(sent), requests, strict=True))
        deadline = time.monotonic() + self.settings.site_timeout
        while waiting:
            for reply in self.grid.pull_messages(list(waiting)):
                name = waiting.pop(reply.metadata.reply_to_message_id)
                if reply.has_error():
                    raise FedappError(
                        f"Site {name}: {reply.error.reason}".removeprefix(
                            f"Site {UNNAMED}{self.nodes[name]}: "
                        )
                    )
                traffic = self.received[self.nodes[name]]
                traffic.messages += 1
                traffic.size += size_of(reply.content)
                yield name, reply.content
            if waiting and time.monotonic() > deadline:
                raise FedappError(f"No reply in time from {listed(waiting.values())}.")
            time.sleep(POLL_SECONDS if waiting else 0)


def size_of(content: RecordDict) -> int:
    arrays = (len(a.data) for record in content.array_records.values() for a in record.values())
    return sum(arrays) + sum(record.count_bytes() for record in content.config_records.values())
