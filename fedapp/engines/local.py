"""The engine that calls the sites directly, and trains a round's sites together."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from fedapp.engines.crew import Answers, Crew, answers
from fedapp.engines.forks import can_fork
from fedapp.engines.simulated import simulated_clients
from fedapp.errors import FedappError
from fedapp.federation.link import Absence, Read, Refused
from fedapp.federation.protocol import RECORD, Call, Reply
from fedapp.federation.server.sites import Sites
from fedapp.federation.server.steps import federate
from fedapp.federation.site.client import SiteClient
from fedapp.learning.cores import computing
from fedapp.runs.checkpoint import Checkpoints
from fedapp.runs.progress import Watcher
from fedapp.runs.run import Run
from fedapp.settings import Settings
from fedapp.tables.table import Table

# A larger table has long batches, which leave Python's lock free, and little memory to spare.
MOST_FORKED_CELLS = 20_000_000


class LocalLink:
    """Makes no Flower `Message`, which takes longer than a small site's training."""

    def __init__(self, clients: Mapping[int, SiteClient], answers: Answers = answers) -> None:
        self.clients = clients
        self.answers = answers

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
        for node, reply in self.answers(self.clients, together) if together else replies:
            try:
                results[node] = read(node, reply)
            except ValueError as error:
                results[node] = Absence.invalid(error)
        return results


@contextmanager
def local_sites(
    tables: dict[str, Table], settings: Settings, splits_up: bool = True
) -> Iterator[Sites]:
    """Within this, all work may use the cores that the settings allow."""
    clients = dict(enumerate(simulated_clients(tables, settings, splits_up), 1))
    names = {node: client.name for node, client in clients.items()}
    cells = sum(own.rows * (len(own.number_names) + len(own.texts)) for own in tables.values())
    forks = cells <= MOST_FORKED_CELLS and can_fork()
    with computing(settings.workers), closing(Crew()) as crew:
        link = LocalLink(clients, crew.answers if forks else answers)
        yield Sites(link, names, are_simulated=True, quorum=settings.quorum)


def run_locally(tables: dict[str, Table], settings: Settings, watch: Watcher) -> Run:
    """In memory, without a checkpoint or a run folder."""
    with local_sites(tables, settings) as sites:
        return federate(sites, settings, watch, Checkpoints())
