"""The engine that calls each site in turn, in this process."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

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
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)

from fedapp.arithmetic import one_thread
from fedapp.errors import FedappError
from fedapp.federation.checkpoint import Checkpoints
from fedapp.federation.client import SiteClient
from fedapp.federation.link import Absence, Call, SiteRefusedError
from fedapp.federation.rounds import federate
from fedapp.federation.run import Run, Watcher
from fedapp.federation.simulated import simulated_clients
from fedapp.federation.sites import Sites
from fedapp.settings import Settings
from fedapp.tables.table import Table

OK = Status(Code.OK, "")


class LocalLink:
    """Makes no Flower `Message`, which takes longer than a small site's training."""

    def __init__(self, clients: Sequence[SiteClient]) -> None:
        self.clients = dict(enumerate(clients, 1))
        self._decoded: tuple[Parameters | None, NDArrays] = (None, [])

    def exchange(
        self, calls: Mapping[int, Call], read: Callable[[int, Any], Any]
    ) -> dict[int, Any]:
        results = {}
        for node, call in calls.items():
            try:
                reply = self._answer(self.clients[node], call)
            except FedappError as error:
                raise SiteRefusedError(node, str(error)) from None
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
            return FitRes(OK, ndarrays_to_parameters(weights), rows, metrics)
        return EvaluateRes(OK, *client.evaluate(self._decoded[1], call.config))


def run_locally(
    tables: dict[str, Table],
    settings: Settings,
    watch: Watcher,
    checkpoints: Checkpoints | None = None,
) -> Run:
    with one_thread():
        link = LocalLink(simulated_clients(tables, settings))
        nodes = {node: client.name for node, client in link.clients.items()}
        return federate(Sites(link, nodes), settings, watch, checkpoints or Checkpoints())
