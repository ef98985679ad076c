"""Real sites' clients and a real coordinator's steps, in one process, with all replies kept."""

from fedapp.deployment.guarded import GuardedClient
from fedapp.deployment.site import open_data
from fedapp.engines.local import LocalLink
from fedapp.federation.link import Absence
from fedapp.federation.server.sites import Sites
from fedapp.federation.server.steps import evaluate, federate
from fedapp.learning.cores import computing
from fedapp.runs.checkpoint import Checkpoints
from fedapp.runs.earlier import handed_down
from fedapp.settings import SiteSettings
from tests.helpers import QUICK, settings_of


class Wire(LocalLink):
    """Each site answers alone. `is_lost` says which replies arrive too late to be used."""

    def __init__(self, clients, is_lost):
        super().__init__(clients)
        self.is_lost, self.seen = is_lost, []

    def exchange(self, calls, read, refused):
        def tapped(node, reply):
            name = self.clients[node].name
            self.seen.append((name, calls[node], reply))
            return Absence("lost") if self.is_lost(name, calls[node]) else read(node, reply)

        answer = super().exchange
        return {node: answer({node: call}, tapped, refused)[node] for node, call in calls.items()}


class Guarded:
    """The sites are started anew for each use."""

    def __init__(self, paths, **terms):
        self.paths = paths
        self.settings = SiteSettings.parse(
            {"label": "outcome"} | {key.replace("_", "-"): value for key, value in terms.items()}
        )

    def folder(self, index=0):
        return self.paths[index].with_suffix(".site")

    def client(self, index=0):
        data = open_data(self.paths[index].stem, self.paths[index], self.settings)
        return GuardedClient(data, self.settings, self.folder(index))

    def train(self, is_lost=lambda *_: False, checkpoint=None, **options):
        settings = settings_of(**QUICK | options)
        with computing():
            sites = self.connect(settings, is_lost)
            return federate(sites, settings, lambda _: None, Checkpoints(checkpoint))

    def evaluate(self, folder, **options):
        settings = handed_down(settings_of(start_from=folder, **options))
        with computing():
            return evaluate(self.connect(settings, lambda *_: False), settings, lambda _: None)

    def connect(self, settings, is_lost):
        clients = {node: self.client(node - 1) for node in range(1, len(self.paths) + 1)}
        self.wire = Wire(clients, is_lost)
        names = {node: client.name for node, client in clients.items()}
        return Sites(self.wire, names, are_simulated=False, quorum=settings.quorum)
