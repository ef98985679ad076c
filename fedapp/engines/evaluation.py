"""Evaluating a stored model on files at hand, each as a site of its own."""

from dataclasses import replace
from pathlib import Path

from fedapp.engines.local import local_sites
from fedapp.engines.simulated import load_tables, sources_of
from fedapp.engines.to_folder import evaluate_to_folder
from fedapp.runs.earlier import earlier_run
from fedapp.runs.folder import check_free_to_evaluate
from fedapp.runs.progress import Progress, Watcher
from fedapp.settings import Settings
from fedapp.tables.datasets import with_absolute_paths
from fedapp.tables.reading.cells import Cells
from fedapp.tables.reading.files import read_cells
from fedapp.tables.reading.layout import distinct_names
from fedapp.tables.spellings import key


def evaluate(given: Settings, watch: Watcher, cells: Cells | None = None) -> None:
    """`cells` takes the place of the file that the settings name."""
    earlier = earlier_run(given.start_from)
    settings = earlier.handed_down(given)
    stored = earlier.model.settings
    check_free_to_evaluate(Path(settings.out), settings.overwrite)
    watch(Progress("Reading the data"))
    kinds = earlier.model.blend.task.schema.kinds
    sources = {
        name: read_cells(source, settings, kinds) if isinstance(source, Path) else source
        for name, source in ({cells.source: cells} if cells else sources_of(settings)).items()
    }

    def if_there(column: str) -> str:
        headers = (map(key, distinct_names(own, settings)) for own in sources.values())
        return column if all(key(column) in own for own in headers) else ""

    settings = replace(
        settings if cells else with_absolute_paths(settings),
        site_column=given.site_column or if_there(stored.site_column) * (len(sources) == 1),
        id_column=given.id_column or if_there(stored.id_column),
        split_seed=stored.seed if earlier.was_split_up else stored.split_seed,
        min_count=1,  # whoever has the files needs nothing withheld
    )
    tables = load_tables(settings, sources)
    if not any(table.digest in earlier.fingerprints.values() for table in tables.values()):
        settings = replace(settings, test_size=0.0, validation_size=0.0)
    with local_sites(tables, settings, splits_up=False) as sites:
        evaluate_to_folder(settings, watch, lambda _: sites)
