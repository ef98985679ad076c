"""A simulation on either engine, from settings to the run folder."""

from dataclasses import replace
from pathlib import Path

from fedapp.federation.run import Progress, Watcher
from fedapp.federation.run_folder import claim_folder
from fedapp.federation.simulated import load_tables, simulated_clients
from fedapp.federation.strategy import check_strategy
from fedapp.settings import Settings
from fedapp.tables.datasets import with_absolute_paths


def simulate(settings: Settings, watch: Watcher) -> Path:
    check_strategy(settings)
    folder = claim_folder(settings)
    watch(Progress("Reading the data"))
    tables = load_tables(settings)
    settings = replace(with_absolute_paths(settings), out=str(folder.absolute()))
    if settings.engine == "ray":
        from fedapp.engines.ray import run_on_ray

        nodes = len(simulated_clients(tables, settings))
        del tables
        run_on_ray(settings, nodes, watch)
    else:
        from fedapp.arithmetic import one_thread
        from fedapp.engines.conduct import conduct
        from fedapp.engines.local import local_sites

        with one_thread():
            conduct(settings, watch, lambda _: local_sites(tables, settings))
    return folder
