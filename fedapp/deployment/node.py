"""A site's SuperNode: Flower's Fleet protocol, spoken by the process that holds the table.

Flower's own `flower-supernode` fetches the coordinator's bundle, and starts a process on it for
each message. This one never asks for the bundle or the run config, and opens no port.
"""

import logging
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import httpx
from flwr.app import Message

from fedapp import files
from fedapp.deployment import keys
from fedapp.deployment.consortium import Kit
from fedapp.federation import flower_internals as flower
from fedapp.federation.flower_internals import fleet_calls, object_calls, objects, transfer

HEARTBEAT_SECONDS = 10  # Flower's least; it takes a node for offline after two
TRANSFER_SECONDS = 600
log = logging.getLogger(__name__)


def trust(kit: Kit) -> ssl.SSLContext:
    """The consortium's authority, and no other."""
    return ssl.create_default_context(cadata=kit.authority)


class SuperNode:
    def __init__(self, kit: Kit, folder: Path) -> None:
        key = keys.private_key(kit.key)
        signing = flower.NodeAuthHttpInterceptor(key, key.public_key())
        self.fleet = flower.FleetHttpClient(
            f"https://{kit.address}", interceptors=[signing], verify=trust(kit)
        )
        self.public_key, self.id_file = keys.public_half(kit.key).encode(), folder / "node-id"
        flower.hasten_transfers(TRANSFER_SECONDS)

    def serve(
        self, answer: Callable[[Message], Message], on_connect: Callable[[], None]
    ) -> NoReturn:
        """Answer messages until the connection fails with an `httpx.HTTPError`."""
        with self._session() as node:
            on_connect()
            busy = 0.0
            while True:
                if message := self._receive(node):
                    self._send(node, answer(message))
                    busy = time.monotonic()
                else:
                    # Quick while a run is on, and light on the coordinator otherwise.
                    time.sleep(min(0.03 + (time.monotonic() - busy) / 20, 1))

    @contextmanager
    def _session(self) -> Iterator[flower.Node]:
        """A new activation tells the server to send again whatever this site had not answered."""
        if self.id_file.exists():
            self._deactivate(
                int(self.id_file.read_text())
            )  # after a crash, it still counts as online
        request = fleet_calls.ActivateNodeRequest(
            public_key=self.public_key, heartbeat_interval=HEARTBEAT_SECONDS
        )
        node, ended = (
            flower.Node(node_id=self.fleet.ActivateNode(request).node_id),
            threading.Event(),
        )
        files.write(self.id_file, str(node.node_id).encode())
        threading.Thread(target=self._beat, args=[node, ended], daemon=True).start()
        try:
            yield node
        finally:
            ended.set()
            self._deactivate(node.node_id)

    def _deactivate(self, node_id: int) -> None:
        with suppress(httpx.HTTPError):
            self.fleet.DeactivateNode(fleet_calls.DeactivateNodeRequest(node_id=node_id))

    def _beat(self, node: flower.Node, ended: threading.Event) -> None:
        request = flower.SendNodeHeartbeatRequest(node=node, heartbeat_interval=HEARTBEAT_SECONDS)
        while not ended.wait(HEARTBEAT_SECONDS / 2):
            with suppress(httpx.HTTPError):
                self.fleet.SendNodeHeartbeat(request)

    def _receive(self, node: flower.Node) -> Message | None:
        pulled = self.fleet.PullMessages(fleet_calls.PullMessagesRequest(node=node))
        if not pulled.messages_list:
            return None
        run_id, tree = pulled.messages_list[0].metadata.run_id, pulled.message_object_trees[0]
        with _unless_withdrawn():
            message: Message = transfer.pull_and_inflate_object_from_tree(
                tree,
                object_calls.make_pull_object_fn_protobuf(self.fleet.PullObject, node, run_id),
                object_calls.make_confirm_message_received_fn_protobuf(
                    self.fleet.ConfirmMessageReceived, node, run_id
                ),
                return_type=Message,
            )
            vars(message.metadata)["_message_id"] = tree.object_id
            return message
        return None

    def _send(self, node: flower.Node, reply: Message) -> None:
        vars(reply.metadata)["_message_id"] = reply.object_id
        with _unless_withdrawn(), objects.no_object_id_recompute():
            request = fleet_calls.PushMessagesRequest(
                node=node,
                messages_list=[flower.message_to_proto(flower.remove_content_from_message(reply))],
                message_object_trees=[objects.get_object_tree(reply)],
            )
            accepted = self.fleet.PushMessages(request)
            transfer.push_objects(
                objects.get_all_nested_objects(reply),
                object_calls.make_push_object_fn_protobuf(
                    self.fleet.PushObject, node, reply.metadata.run_id, accepted.session_id
                ),
                object_ids_to_push=set(accepted.objects_to_push),
            )


@contextmanager
def _unless_withdrawn() -> Iterator[None]:
    """A message may outlive its run, or be malformed. Neither is a fault of the connection."""
    try:
        yield
    except Exception as error:
        is_over = isinstance(error, httpx.HTTPStatusError) and error.response.status_code == 403
        if isinstance(error, httpx.HTTPError) and not is_over:
            raise
        log.info("Dropped a message that has expired or is malformed (%s).", type(error).__name__)
