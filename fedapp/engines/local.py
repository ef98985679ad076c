"""The engine that calls each site's `ClientApp` in turn, in this process."""

from collections.abc import Iterable, Sequence
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid

from fedapp.arithmetic import one_thread
from fedapp.federation.client import SiteClient
from fedapp.federation.client_app import client_app
from fedapp.federation.flower_internals import allow_messages
from fedapp.federation.rounds import federate
from fedapp.federation.run import Run, Watcher
from fedapp.federation.simulated import simulated_clients
from fedapp.federation.sites import Sites
from fedapp.settings import Settings
from fedapp.tables.table import Table


class LocalGrid(Grid):
    def __init__(self, sites: Sequence[SiteClient]) -> None:
        allow_messages()
        clients = [site.to_client() for site in sites]
        self.app = client_app(lambda context: clients[context.node_id - 1])
        nodes = range(1, len(sites) + 1)
        self.contexts = {node: Context(0, node, {}, RecordDict(), {}) for node in nodes}
        self.inbox: dict[str, Message] = {}

    def get_node_ids(self) -> Iterable[int]:
        return list(self.contexts)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        self.inbox = {str(message.metadata.dst_node_id): message for message in messages}
        return list(self.inbox)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        for message_id in message_ids:
            message = self.inbox.pop(message_id)
            reply = self.app(message, self.contexts[message.metadata.dst_node_id])
            vars(reply.metadata)["_reply_to_message_id"] = message_id
            yield reply

    def _unused(self, *_: object, **__: object) -> Any:
        raise NotImplementedError("The round loop only pushes and pulls.")

    set_run = run = create_message = send_and_receive = _unused  # type: ignore[assignment]


def run_locally(tables: dict[str, Table], settings: Settings, watch: Watcher) -> Run:
    with one_thread():
        clients = simulated_clients(tables, settings)
        nodes = {client.name: node for node, client in enumerate(clients, 1)}
        return federate(Sites(LocalGrid(clients), nodes, settings), settings, watch)
