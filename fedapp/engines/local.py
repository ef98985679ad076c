"""The engine that calls each site in turn, in this process."""

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from flwr.app import Context, Message, RecordDict
from flwr.common import (
    Code,
    EvaluateRes,
    FitIns,
    FitRes,
    GetPropertiesIns,
    GetPropertiesRes,
    NDArrays,
    Parameters,
    Status,
    ndarray_to_bytes,
    parameters_to_ndarrays,
)
from flwr.serverapp import Grid

from fedapp.arithmetic import one_thread
from fedapp.arrays import Array
from fedapp.errors import FedappError
from fedapp.federation.checkpoint import Checkpoints
from fedapp.federation.client import SiteClient
from fedapp.federation.client_app import client_app
from fedapp.federation.flower_internals import allow_messages, set_id
from fedapp.federation.link import Absence, Call, GridLink, Link, Refused
from fedapp.federation.rounds import federate
from fedapp.federation.run import Run, Watcher
from fedapp.federation.simulated import simulated_clients
from fedapp.federation.sites import Sites
from fedapp.settings import Settings
from fedapp.tables.table import Table

OK = Status(Code.OK, "")


class LocalLink:
    """Makes no Flower `Message`, which takes longer than a small site's training."""

    def __init__(self, clients: Mapping[int, SiteClient]) -> None:
        self.clients = clients
        self._decoded: tuple[Parameters | None, NDArrays] = (None, [])

    def exchange(
        self, calls: Mapping[int, Call], read: Callable[[int, Any], Any], refused: Refused
    ) -> dict[int, Any]:
        results = {}
        for node, call in calls.items():
            try:
                reply = self._answer(self.clients[node], call)
            except FedappError as error:
                results[node] = refused(node, str(error))
                continue
            try:
                results[node] = read(node, reply)
            except ValueError as error:
                results[node] = Absence.invalid(error)
        return results

    def _answer(self, client: SiteClient, call: Call) -> GetPropertiesRes | FitRes | EvaluateRes:
        if isinstance(call, GetPropertiesIns):
            return GetPropertiesRes(OK, client.get_properties(call.config))
        if call.parameters is not self._decoded[0]:
            self._decoded = call.parameters, parameters_to_ndarrays(call.parameters)
        if isinstance(call, FitIns):
            weights, rows, metrics = client.fit(self._decoded[1], call.config)
            return FitRes(OK, Parameters(list(map(_npy, weights)), "numpy.ndarray"), rows, metrics)
        return EvaluateRes(OK, *client.evaluate(self._decoded[1], call.config))


def _npy(array: Array) -> bytes:
    """What `ndarrays_to_parameters` gives, with one copy in place of three."""
    return b"".join([_npy_header(array.shape, array.dtype), array.data])


@lru_cache(maxsize=1)
def _npy_header(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    return ndarray_to_bytes(blank := np.empty(shape, dtype))[: -blank.nbytes]


class LocalGrid(Grid):
    """The same loop with real messages, which Flower's secure aggregation is made of."""

    def __init__(self, clients: Mapping[int, SiteClient]) -> None:
        allow_messages()
        wrapped = {node: client.to_client() for node, client in clients.items()}
        self.app = client_app(lambda context: wrapped[context.node_id])
        self.contexts = {node: Context(1, node, {}, RecordDict(), {}) for node in clients}
        self.inbox: dict[str, Message] = {}

    def get_node_ids(self) -> Iterable[int]:
        return self.contexts

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        self.inbox = {str(message.metadata.dst_node_id): message for message in messages}
        for message_id, message in self.inbox.items():
            set_id(message, message_id)
        return list(self.inbox)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        for message_id in message_ids:
            message = self.inbox.pop(message_id)
            message.content = copy.deepcopy(message.content)  # a site changes what it is sent
            yield self.app(message, self.contexts[message.metadata.dst_node_id])

    def _unused(self, *_: object, **__: object) -> Any:
        raise NotImplementedError("A link only pushes and pulls.")

    set_run = run = create_message = send_and_receive = _unused  # type: ignore[assignment]


def local_sites(tables: dict[str, Table], settings: Settings) -> Sites:
    clients = dict(enumerate(simulated_clients(tables, settings), 1))
    link: Link = LocalLink(clients)
    if settings.secure_aggregation:
        link = GridLink(LocalGrid(clients), settings.site_timeout, poll_seconds=0)
    return Sites(link, {node: client.name for node, client in clients.items()}, settings.quorum)


def run_locally(tables: dict[str, Table], settings: Settings, watch: Watcher) -> Run:
    """In memory, without a checkpoint or a run folder."""
    with one_thread():
        return federate(local_sites(tables, settings), settings, watch, Checkpoints())
