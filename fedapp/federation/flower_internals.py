"""The names inside Flower that have no public equal. A test keeps them all here."""

from flwr.app.message import remove_content_from_message
from flwr.common.constant import ErrorCode, MessageTypeLegacy
from flwr.common.serde import message_to_proto
from flwr.compat.common import recorddict_compat as records
from flwr.proto import control_pb2 as control_calls
from flwr.proto import fleet_pb2 as fleet_calls
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node, NodeInfo
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER as PUBLIC_KEY_HEADER
from flwr.supercore.control.control_http_client import ControlHttpClient
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable import inflatable_protobuf_utils as object_calls
from flwr.supercore.inflatable import inflatable_utils as transfer
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

__all__ = [
    "GET_PROPERTIES", "NODE_UNAVAILABLE", "PUBLIC_KEY_HEADER", "ControlHttpClient",
    "FleetHttpClient", "Node", "NodeAuthHttpInterceptor", "NodeInfo", "SendNodeHeartbeatRequest",
    "control_calls", "fleet_calls", "hasten_transfers", "message_to_proto", "object_calls",
    "objects", "records", "remove_content_from_message", "transfer",
]  # fmt: skip

GET_PROPERTIES = MessageTypeLegacy.GET_PROPERTIES
NODE_UNAVAILABLE = ErrorCode.NODE_UNAVAILABLE


def hasten_transfers(seconds: float) -> None:
    """A message is announced before its parts are uploaded. Left alone, its reader sleeps a
    second at the first missing part, and waits up to two hours if the sender has died."""
    patience = {"initial_backoff": 0.02, "backoff_cap": 0.5, "max_time": seconds}
    for function in (transfer.pull_objects, transfer.pull_and_inflate_object_from_tree):
        defaults = function.__kwdefaults__ or {}
        assert patience.keys() <= defaults.keys()
        defaults.update(patience, max_tries_per_object=None)
