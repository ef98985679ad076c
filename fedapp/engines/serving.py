"""The `ServerApp`, and the simulated clients, as Flower's own processes run them."""

import os
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

from flwr.app import Context
from flwr.client import Client
from flwr.serverapp import Grid, ServerApp

from fedapp.engines.events import EVALUATES, EVENTS, Events
from fedapp.engines.simulated import load_tables, simulated_clients
from fedapp.engines.to_folder import evaluate_to_folder, train_to_folder
from fedapp.errors import FedappError, RefusalError, listed
from fedapp.federation.flower.internals import hasten_transfers
from fedapp.federation.flower.link import GridLink
from fedapp.federation.flower.signals import Signals
from fedapp.federation.protocol import Call
from fedapp.federation.server.sites import Sites
from fedapp.reports.console import show_run
from fedapp.runs import folder as run_folder
from fedapp.runs.earlier import handed_down
from fedapp.runs.progress import Progress, Watcher
from fedapp.settings import Settings
from fedapp.tables.datasets import DATASETS, settings_for

EXAMPLE = "wdbc"  # what a bare `flwr run .` trains on
LOCAL_TRANSFER_SECONDS = 60  # for a whole reply, from the gateway to the SuperLink
server_app = ServerApp()


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    events = Events(str(context.run_config.get(EVENTS, "")))
    try:
        settings = _settings(context.run_config)
        folder = Path(settings.out or Path(os.environ["FEDAPP_RUNS"], str(context.run_id)))
        settings = replace(settings, out=str(folder))

        def connect(patience: float) -> Sites:
            if signals := Signals.of_this_process():
                return _real_sites(grid, signals, settings, events.watch, patience)
            return _simulated_sites(grid, settings)

        to_folder = evaluate_to_folder if context.run_config.get(EVALUATES) else train_to_folder
        to_folder(settings, events.watch, connect)
        show_run(run_folder.load_metrics(folder), folder)
    except (FedappError, OSError) as error:
        # `flwr run --stream` exits with 0 whatever happens, so the outcome is spelt out.
        events.fail(str(error))
        raise FedappError(str(error)) from None
    events.finish()


def _settings(run_config: Mapping[str, Any]) -> Settings:
    values = {key: value for key, value in run_config.items() if key not in (EVENTS, EVALUATES)}
    values["data"] = "" if Signals.of_this_process() else values["data"] or EXAMPLE
    settings = settings_for(values)
    for path in (*settings.data, settings.out, settings.start_from):
        if path and path not in DATASETS and not Path(path).is_absolute():
            raise FedappError(
                f"Give {path!r} as an absolute path. `flwr run` hands the run to a background "
                "process, which does not know your working folder."
            )
    return handed_down(settings)


def _real_sites(
    grid: Grid, signals: Signals, settings: Settings, watch: Watcher, patience: float
) -> Sites:
    def notify(text: str) -> None:
        watch(Progress(text, is_notice=True))

    roster = signals.roster()
    if len(roster) < max(settings.quorum, 1):
        raise FedappError(
            f"The consortium has only {len(roster)} sites. Add some, or lower --quorum."
        )
    hasten_transfers(LOCAL_TRANSFER_SECONDS)
    link = GridLink(grid, settings.site_timeout, signals)
    deadline = time.monotonic() + patience
    missing = list[str]()
    while True:
        online = set(grid.get_node_ids())
        before = missing
        missing = sorted(name for name, node in roster.items() if node not in online)
        if not missing or time.monotonic() > deadline:
            break
        if missing != before:
            notify(f"Waiting for {listed(missing, 20)}.")
        time.sleep(0.25)
    link.away = {roster[name] for name in missing}
    names = {node: name for name, node in roster.items()}
    return Sites(link, names, are_simulated=False, quorum=settings.quorum, notify=notify)


def _simulated_sites(grid: Grid, settings: Settings) -> Sites:
    """The engine registers its nodes while the server runs, and has all once any replies."""
    while not (nodes := list(grid.get_node_ids())):
        time.sleep(0.05)
    link = GridLink(grid, settings.site_timeout)
    link.exchange(dict.fromkeys(nodes, Call("get_properties", {})), lambda *_: None, _refuse)
    nodes = list(grid.get_node_ids())
    link.seconds *= len(nodes)  # sites queue for Ray's workers, so one may wait for all others
    return Sites(link, dict.fromkeys(nodes, ""), are_simulated=True)


def _refuse(_: int, reason: str) -> NoReturn:
    raise RefusalError(reason)


def simulated_client(context: Context) -> Client:
    node = context.node_config
    clients = _clients(tuple(context.run_config.items()), int(node["num-partitions"]))
    return clients[int(node["partition-id"])]


@lru_cache(maxsize=1)
def _clients(run_config: tuple[tuple[str, Any], ...], nodes: int) -> list[Client]:
    """Any of Ray's workers may get any site's message, so each reads the data once, for all."""
    settings = _settings(dict(run_config))
    if settings.clients not in (0, nodes):
        raise FedappError(
            f"The settings ask for {settings.clients} clients, but Flower runs {nodes} nodes. "
            f'Add --federation-config "num-supernodes={settings.clients}".'
        )
    settings = replace(settings, clients=nodes)
    return [client.to_client() for client in simulated_clients(load_tables(settings), settings)]
