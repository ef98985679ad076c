"""The names inside Flower that have no public equal. A test keeps them all here."""

import hashlib
import importlib
import math
import threading
from collections.abc import Sized
from types import SimpleNamespace

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from flwr.app.message import remove_content_from_message
from flwr.common import NDArrays
from flwr.common.constant import ErrorCode, MessageTypeLegacy
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS as SECAGG
from flwr.common.secure_aggregation.secaggplus_constants import Key as SecAggKey
from flwr.common.secure_aggregation.secaggplus_constants import Stage as SecAggStage
from flwr.common.serde import message_to_proto
from flwr.compat.common import recorddict_compat as records
from flwr.proto import control_pb2 as control_calls
from flwr.proto import fleet_pb2 as fleet_calls
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node, NodeInfo
from flwr.server.workflow import constant as workflow
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER as PUBLIC_KEY_HEADER
from flwr.supercore.control.control_http_client import ControlHttpClient
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable import inflatable_protobuf_utils as object_calls
from flwr.supercore.inflatable import inflatable_utils as transfer
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

__all__ = [
    "FIT_CONFIG",
    "GET_PROPERTIES",
    "NODE_UNAVAILABLE",
    "PUBLIC_KEY_HEADER",
    "SECAGG",
    "ControlHttpClient",
    "FleetHttpClient",
    "Node",
    "NodeAuthHttpInterceptor",
    "NodeInfo",
    "SecAggKey",
    "SecAggStage",
    "SendNodeHeartbeatRequest",
    "allow_messages",
    "control_calls",
    "fleet_calls",
    "hasten_simulation", "hasten_transfers",
    "message_to_proto",
    "object_calls",
    "objects",
    "records",
    "remove_content_from_message",
    "strengthen_masks",
    "transfer",
    "workflow_state",
]  # fmt: skip

FIT_CONFIG = "fitins.config"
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


def hasten_simulation() -> None:
    """The simulation engine sleeps 0.1 s between looks for messages, which a sequential run would
    pay at every site. Its loop stays, with a stop event that sleeps less."""
    engine = vars(importlib.import_module("flwr.server.superlink.fleet.vce.vce_api"))
    look = engine["add_messages_to_queue"]

    def look_often(state: object, queue: object, nodes: Sized, stop: threading.Event) -> None:
        pause = max(0.01, len(nodes) / 2000)  # a look takes longer with more nodes
        look(
            state,
            queue,
            nodes,
            SimpleNamespace(is_set=stop.is_set, wait=lambda _: stop.wait(pause)),
        )

    engine["add_messages_to_queue"] = look_often


def allow_messages() -> None:
    """A `Message` asks which task makes it, and outside Flower's own processes there is none."""
    TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1


def workflow_state() -> RecordDict:
    """What a workflow expects in its context."""
    return RecordDict(
        {
            workflow.MAIN_CONFIGS_RECORD: ConfigRecord({workflow.Key.CURRENT_ROUND: 1}),
            workflow.MAIN_PARAMS_RECORD: ArrayRecord(),
        }
    )


def strengthen_masks() -> None:
    """Flower folds each mask's seed to 32 bits for a Mersenne Twister, few enough for a server to
    try them all. The standard library's SHAKE expands the whole seed instead."""
    for name in (
        "client.mod.secure_aggregation.secaggplus_mod",
        "server.workflow.secure_aggregation.secaggplus_workflow",
    ):
        module = vars(importlib.import_module(f"flwr.{name}"))
        assert "pseudo_rand_gen" in module
        module["pseudo_rand_gen"] = _masks


def _masks(seed: bytes, modulus: int, shapes: list[tuple[int, ...]]) -> NDArrays:
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    words = np.frombuffer(hashlib.shake_128(seed).digest(8 * ends[-1]), "<i8") & (modulus - 1)
    return [
        part.reshape(shape) for part, shape in zip(np.split(words, ends[:-1]), shapes, strict=True)
    ]
