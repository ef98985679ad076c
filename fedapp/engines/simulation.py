"""A simulation on either engine, from settings to the run folder."""

from dataclasses import replace
from pathlib import Path

from fedapp.engines.simulated import load_tables, simulated_clients
from fedapp.federation.server.strategy import check_strategy
from fedapp.runs.folder import claim_folder
from fedapp.runs.progress import Progress, Watcher
from fedapp.settings import Settings
from fedapp.tables.cells import Cells
from fedapp.tables.datasets import with_absolute_paths


def simulate(settings: Settings, watch: Watcher, cells: Cells | None = None) -> Path:
    """`cells` takes the place of the file that the settings name."""
    check_strategy(settings)
    folder = claim_folder(settings)
    watch(Progress("Reading the data"))
    tables = load_tables(settings, cells)
    for name, table in tables.items():
        few = sum(count for count in table.unlabelled.values() if count < settings.min_count)
        if few and (table.sites is not None or len(tables) > 1):  # no summary will tell of these
            watch(Progress(f"Note: left out {few} rows of {name} without a label.", is_notice=True))
    settings = settings if cells else with_absolute_paths(settings)
    settings = replace(settings, out=str(folder.absolute()))
    if settings.engine == "ray":
        from fedapp.engines.ray import run_on_ray

        nodes = len(simulated_clients(tables, settings))
        del tables
        run_on_ray(settings, nodes, watch)
    else:
        from fedapp.engines.local import local_sites
        from fedapp.engines.to_folder import train_to_folder
        from fedapp.learning.cores import computing

        with computing(settings.workers):
            train_to_folder(settings, watch, lambda _: local_sites(tables, settings))
    return folder
