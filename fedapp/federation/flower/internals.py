"""The names inside Flower that have no public equal. A test keeps them all here."""

import importlib
import threading
from types import SimpleNamespace
from typing import TypeVar

import httpx
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import TIMESTAMP_HEADER, ErrorCode, MessageTypeLegacy
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.compat.common import recorddict_compat as records
from flwr.proto import control_pb2 as control_calls
from flwr.proto import fleet_pb2 as fleet_calls
from flwr.proto import message_pb2 as object_calls
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import ObjectTree
from flwr.proto.node_pb2 import Node, NodeInfo
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER as PUBLIC_KEY_HEADER
from flwr.supercore.constant import FLEET_HTTP_SIGNATURE_HEADER as SIGNATURE_HEADER
from flwr.supercore.control.control_http_client import ControlHttpClient
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable import inflatable_protobuf_utils as object_transport
from flwr.supercore.inflatable import inflatable_utils as transfer
from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE
from flwr.supernode.fleet_http_client import FleetHttpClient

__all__ = [
    "PROTOBUF_MEDIA_TYPE", "PUBLIC_KEY_HEADER", "SIGNATURE_HEADER", "TIMESTAMP_HEADER",
    "ControlHttpClient", "FleetHttpClient", "Node", "NodeInfo",
    "SendNodeHeartbeatRequest", "control_calls", "fleet_calls", "message_from_proto",
    "object_calls", "objects", "records", "transfer",
]  # fmt: skip

GET_PROPERTIES = MessageTypeLegacy.GET_PROPERTIES
NODE_UNAVAILABLE = ErrorCode.NODE_UNAVAILABLE
LOST_ON_THE_WAY = (ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE)
pushed = threading.Event()  # the `ServerApp` tells the engine, which runs in the same process

Api = TypeVar("Api", FleetHttpClient, ControlHttpClient)


def api_client(api: type[Api], url: str, http: httpx.Client) -> Api:
    """Flower's own constructor takes no HTTP client, and the one it makes obeys any proxy."""
    client = api.__new__(api)
    vars(client).update(_base_url=url, _client=http, _interceptors=(), _retry_invoker=None)
    return client


def set_id(message: Message, message_id: str) -> None:
    vars(message.metadata)["_message_id"] = message_id


def pull_message(fleet: FleetHttpClient, node: Node, run_id: int, tree: ObjectTree) -> Message:
    """A message travels as a tree of parts, each named by its hash."""
    message: Message = transfer.pull_and_inflate_object_from_tree(
        tree,
        object_transport.make_pull_object_fn_protobuf(fleet.PullObject, node, run_id),
        object_transport.make_confirm_message_received_fn_protobuf(
            fleet.ConfirmMessageReceived, node, run_id
        ),
        return_type=Message,
    )
    set_id(message, tree.object_id)
    return message


def push_message(fleet: FleetHttpClient, node: Node, message: Message) -> None:
    with objects.no_object_id_recompute():
        set_id(message, message.object_id)
        accepted = fleet.PushMessages(
            fleet_calls.PushMessagesRequest(
                node=node,
                messages_list=[message_to_proto(remove_content_from_message(message))],
                message_object_trees=[objects.get_object_tree(message)],
            )
        )
        transfer.push_objects(
            objects.get_all_nested_objects(message),
            object_transport.make_push_object_fn_protobuf(
                fleet.PushObject, node, message.metadata.run_id, accepted.session_id
            ),
            object_ids_to_push=set(accepted.objects_to_push),
        )


def hasten_transfers(seconds: float) -> None:
    """A message is announced before its parts are uploaded. Left alone, its reader sleeps a
    second at the first missing part, and waits up to two hours if the sender has died."""
    patience = {"initial_backoff": 0.02, "backoff_cap": 0.5, "max_time": seconds}
    for function in (transfer.pull_objects, transfer.pull_and_inflate_object_from_tree):
        defaults = function.__kwdefaults__ or {}
        assert patience.keys() <= defaults.keys()
        defaults.update(patience, max_tries_per_object=None)


def hasten_simulation() -> None:
    """The simulation engine sleeps 0.1 s between looks for messages, which a sequential run would
    pay at every site, and a look takes time in the square of the nodes. Its loop stays, but looks
    only after `pushed`."""
    engine = vars(importlib.import_module("flwr.server.superlink.fleet.vce.vce_api"))
    look = engine["add_messages_to_queue"]

    def look_at_once(state: object, queue: object, nodes: object, stop: threading.Event) -> None:
        def sleep(seconds: float) -> None:
            while not (pushed.wait(seconds) or stop.is_set()):
                pass
            pushed.clear()

        look(state, queue, nodes, SimpleNamespace(is_set=stop.is_set, wait=sleep))

    engine["add_messages_to_queue"] = look_at_once
