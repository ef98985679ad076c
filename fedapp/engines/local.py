"""The engine that calls the sites in this process, and trains a round's sites together."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from fedapp.engines.simulated import simulated_clients
from fedapp.errors import FedappError
from fedapp.federation.link import Absence, Read, Refused
from fedapp.federation.protocol import RECORD, Call, Reply
from fedapp.federation.server.sites import Sites
from fedapp.federation.server.steps import federate
from fedapp.federation.site.client import SiteClient, evaluate_together, fit_together
from fedapp.learning.cores import computing
from fedapp.runs.checkpoint import Checkpoints
from fedapp.runs.progress import Watcher
from fedapp.runs.run import Run
from fedapp.settings import Settings
from fedapp.tables.table import Table


class LocalLink:
    """Makes no Flower `Message`, which takes longer than a small site's training."""

    def __init__(self, clients: Mapping[int, SiteClient]) -> None:
        self.clients = clients

    def gone(self) -> Collection[int]:
        return ()

    def exchange(self, calls: Mapping[int, Call], read: Read, refused: Refused) -> dict[int, Any]:
        results: dict[int, Any] = {}
        replies: list[tuple[int, Reply]] = []
        together: dict[int, Call] = {}
        for node, call in calls.items():
            try:
                if call.method == "get_properties":
                    record: Any = self.clients[node].get_properties(call.config)[RECORD]
                    replies.append((node, Reply(record)))
                else:
                    self.clients[node].prepare(call)
                    together[node] = call
            except FedappError as error:
                results[node] = refused(node, str(error))
        for node, reply in self._answers(together) if together else replies:
            try:
                results[node] = read(node, reply)
            except ValueError as error:
                results[node] = Absence.invalid(error)
        return results

    def _answers(self, calls: dict[int, Call]) -> Iterable[tuple[int, Reply]]:
        nodes = list(calls)
        answer = fit_together if calls[nodes[0]].method == "fit" else evaluate_together
        for index, reply in answer([self.clients[node] for node in nodes], list(calls.values())):
            yield nodes[index], reply


def local_sites(tables: dict[str, Table], settings: Settings, splits_up: bool = True) -> Sites:
    clients = dict(enumerate(simulated_clients(tables, settings, splits_up), 1))
    names = {node: client.name for node, client in clients.items()}
    return Sites(LocalLink(clients), names, are_simulated=True, quorum=settings.quorum)


def run_locally(tables: dict[str, Table], settings: Settings, watch: Watcher) -> Run:
    """In memory, without a checkpoint or a run folder."""
    with computing(settings.workers):
        return federate(local_sites(tables, settings), settings, watch, Checkpoints())
