"""A simulation on either engine, from settings to the run folder."""

from dataclasses import replace
from pathlib import Path

from fedapp.engines.simulated import load_tables, simulated_clients
from fedapp.federation.server.strategy import check_strategy
from fedapp.runs.earlier import handed_down
from fedapp.runs.folder import claim_folder
from fedapp.runs.progress import Progress, Watcher
from fedapp.settings import Settings
from fedapp.tables.datasets import with_absolute_paths
from fedapp.tables.findings import folded
from fedapp.tables.reading.cells import Cells
from fedapp.tables.table import Table


def simulate(settings: Settings, watch: Watcher, cells: Cells | None = None) -> Path:
    """`cells` takes the place of the file that the settings name."""
    settings = handed_down(settings)
    check_strategy(settings)
    folder = claim_folder(settings)
    watch(Progress("Reading the data"))
    tables = load_tables(settings, {cells.source: cells} if cells else None)
    for note in folded([note for table in tables.values() for note in table.notes], "cases"):
        watch(Progress(f"Note: {note}", is_notice=True))
    for name, table in tables.items():
        if rows := _untold_rows(table, settings.min_count, len(tables)):
            watch(
                Progress(f"Note: left out {rows} rows of {name} without a label.", is_notice=True)
            )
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

        with local_sites(tables, settings) as sites:
            train_to_folder(settings, watch, lambda _: sites)
    return folder


def _untold_rows(table: Table, min_count: int, files: int) -> int:
    """Unlabelled rows of which no summary will tell: too few, or of a site that has no others."""
    if table.sites is None and files == 1:
        return 0
    sites = {""} if table.sites is None else set(table.sites.categories)
    return sum(n for site, n in table.unlabelled.items() if n < min_count or site not in sites)
