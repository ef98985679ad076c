"""A site's SuperNode: Flower's Fleet protocol, spoken by the process that holds the table.

Flower's own `flower-supernode` fetches the coordinator's bundle, and starts a process on it for
each message. This one never asks for the bundle or the run config, and opens no port.
"""

import logging
import threading
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NoReturn

import httpx
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message

from fedapp import files
from fedapp.deployment import keys
from fedapp.deployment.consortium import Kit
from fedapp.deployment.diagnosis import Clock, connection_to
from fedapp.deployment.gateway import key_header
from fedapp.federation.flower import internals as flower
from fedapp.federation.flower.internals import fleet_calls

HEARTBEAT_SECONDS = 10  # Flower's least; it takes a node for offline after two
TRANSFER_SECONDS = 600
log = logging.getLogger(__name__)


class SuperNode:
    def __init__(self, kit: Kit, folder: Path, clock: Clock) -> None:
        self.key, self.public_key = keys.private_key(kit.key), keys.public_half(kit.key)
        self.clock = clock
        self.id_file = folder / "node-id"
        self.http = connection_to(kit)
        self.http.auth = self._sign
        self.fleet = flower.api_client(flower.FleetHttpClient, f"https://{kit.address}", self.http)
        flower.hasten_transfers(TRANSFER_SECONDS)

    def serve(
        self, answer: Callable[[Message], Message], on_connect: Callable[[], None]
    ) -> NoReturn:
        """Answer messages until the connection fails with an `httpx.HTTPError`."""
        with self.http, self._session() as node:
            on_connect()
            while True:  # the gateway answers only once there may be a message, or after a while
                if message := self._receive(node):
                    self._send(node, answer(message))

    def _sign(self, request: httpx.Request) -> httpx.Request:
        """By the coordinator's clock, as Flower refuses a signature from over 5 s ahead."""
        now = datetime.fromtimestamp(self.clock(), UTC).isoformat()
        signature = self.key.sign(now.encode(), ec.ECDSA(hashes.SHA256()))
        request.headers[flower.PUBLIC_KEY_HEADER] = key_header(self.public_key)
        request.headers[flower.TIMESTAMP_HEADER] = now
        request.headers[flower.SIGNATURE_HEADER] = b64encode(signature).decode()
        return request

    @contextmanager
    def _session(self) -> Iterator[flower.Node]:
        """A new activation tells the server to send again whatever this site had not answered."""
        # After a crash the node still counts as online. Without its id, that lapses in 20 s.
        with suppress(FileNotFoundError, ValueError):
            self._deactivate(int(self.id_file.read_bytes()))
        request = fleet_calls.ActivateNodeRequest(
            public_key=self.public_key.encode(), heartbeat_interval=HEARTBEAT_SECONDS
        )
        node = flower.Node(node_id=self.fleet.ActivateNode(request).node_id)
        ended = threading.Event()
        files.write(self.id_file, str(node.node_id).encode())
        threading.Thread(target=self._beat, args=[node, ended], daemon=True).start()
        try:
            yield node
        except httpx.TransportError:
            raise  # saying goodbye would only wait for the same broken connection
        except BaseException:
            ended.set()
            self._deactivate(node.node_id)
            raise
        finally:
            ended.set()

    def _deactivate(self, node_id: int) -> None:
        with suppress(httpx.HTTPError):
            self.fleet.DeactivateNode(fleet_calls.DeactivateNodeRequest(node_id=node_id))

    def _beat(self, node: flower.Node, ended: threading.Event) -> None:
        request = flower.SendNodeHeartbeatRequest(node=node, heartbeat_interval=HEARTBEAT_SECONDS)
        while not ended.wait(HEARTBEAT_SECONDS / 2):
            with suppress(httpx.HTTPError, RuntimeError):  # the connection may just have closed
                self.fleet.SendNodeHeartbeat(request)

    def _receive(self, node: flower.Node) -> Message | None:
        pulled = self.fleet.PullMessages(fleet_calls.PullMessagesRequest(node=node))
        if not pulled.messages_list:
            return None
        run_id = pulled.messages_list[0].metadata.run_id
        tree = pulled.message_object_trees[0]
        with _unless_withdrawn():
            return flower.pull_message(self.fleet, node, run_id, tree)
        return None

    def _send(self, node: flower.Node, reply: Message) -> None:
        with _unless_withdrawn():
            flower.push_message(self.fleet, node, reply)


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
