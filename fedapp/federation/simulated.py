"""Making sites out of a user's files, or out of one table."""

import weakref
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import msgspec
import numpy as np
from flwr.common import Config, Scalar

from fedapp.errors import FedappError, listed, suggestion
from fedapp.federation.client import Holding, SiteClient
from fedapp.federation.messages import Greeting, Origin, Pooled
from fedapp.federation.workbench import workbench_cache
from fedapp.learning.metrics import Scores, Tally, score
from fedapp.learning.rows import Rows
from fedapp.settings import MAX_CLIENTS, Holdout, Reading, Recipe, Settings, Simulation
from fedapp.tables.cells import frame_cells, stem
from fedapp.tables.datasets import DATASETS
from fedapp.tables.encoding import concatenate
from fedapp.tables.reading import check_named_columns, labelled_table, read_table
from fedapp.tables.splits import Split, group, hold_out, partition
from fedapp.tables.summary import Summary
from fedapp.tables.table import Table
from fedapp.tables.telltale import telltale_columns

DEFAULT_CLIENTS = 4


class SimulatedClient(SiteClient):
    """A site that can reach the others' rows, as the pooled baseline needs."""

    everyone: list["SimulatedClient"]

    def get_properties(self, config: Config) -> dict[str, Scalar]:
        """An empty call asks only whether the engine is up."""
        return super().get_properties(config) if config else {}

    def summary(self, greeting: Greeting) -> Summary:
        """A virtual site may have too few rows or classes to notice a telltale column."""
        summary = super().summary(greeting)
        if self.holding.origin != "partition" or summary.noised or self != self.everyone[0]:
            return summary
        whole = hold_out(self.table, np.arange(self.table.rows), greeting.holdout)
        return msgspec.structs.replace(
            summary, telltale=telltale_columns(self.table, whole.training)
        )

    def pool(self, config: Config, recipe: Recipe) -> Pooled:
        sites = [site.prepare(config) for site in self.everyone]
        bench = sites[0].bench
        # The same test rows as the federation's: not those of a site that withholds its scores.
        tests = [
            site.test for site in sites if len(site.test) >= self.min_count(bench.plan.greeting)
        ]
        training, validation = (
            _joined([s.training for s in sites]),
            _joined([s.validation for s in sites]),
        )
        selection = bench.train_alone(training, validation, recipe, "pooled")
        layers = bench.model.layers
        scores = [score(layers.log_probabilities(test.inputs), test.labels) for test in tests]
        return Pooled(
            Scores.merge([Scores.only(layers.classes, Tally()), *scores]), selection.history
        )


def _joined(parts: list[Rows]) -> Rows:
    return Rows(
        concatenate([rows.inputs for rows in parts]),
        np.concatenate([rows.labels for rows in parts]),
    )


def load_tables(settings: Settings) -> dict[str, Table]:
    """Read what `data` names: each file under its stem, or the named dataset."""
    tables = _read_all(settings)
    check_named_columns(settings, tables.values())
    return tables


def _read_all(settings: Settings) -> dict[str, Table]:
    reading, data, is_private = settings.part(Reading), settings.data, bool(settings.dp_epsilon)
    if not data:
        raise FedappError(f"Name the data: your files, or one of {listed(DATASETS, 20)}.")
    if len(data) == 1 and data[0] in DATASETS:
        return {data[0]: named_table(data[0], reading, settings.site_column, is_private)}
    if len(data) == 1 and not (Path(data[0]).suffix or Path(data[0]).exists()):
        raise FedappError(
            f"There is no file or dataset {data[0]!r}. {suggestion(data[0], DATASETS)}"
        )
    if len(data) > 1 and settings.site_column:
        raise FedappError("Each file is a site already. Leave out --site-column, or give one file.")
    paths = {stem(Path(name)): Path(name) for name in data}
    if len(paths) < len(data):
        raise FedappError("Sites are named after their files, so give each file another name.")
    return {
        name: read_table(path, reading, settings.site_column, is_private)
        for name, path in paths.items()
    }


def named_table(name: str, reading: Reading, site_column: str, is_private: bool) -> Table:
    reading = replace(reading, categorical=(*reading.categorical, DATASETS[name].label))
    return labelled_table(
        frame_cells(DATASETS[name].load(), name), reading, site_column, is_private
    )


def simulated_clients(tables: dict[str, Table], settings: Settings) -> list[SimulatedClient]:
    """The sites in order of their names."""
    is_split_up = len(tables) == 1 and next(iter(tables.values())).sites is None
    holdings = (_virtual_sites if is_split_up else _natural_sites)(tables, settings)
    workbench = workbench_cache()
    clients = [SimulatedClient(h, workbench) for h in sorted(holdings, key=lambda h: h.name)]
    everyone = [weakref.proxy(client) for client in clients]  # so that a run's rows go with it
    for client in clients:
        client.everyone = everyone
    return clients


def _virtual_sites(tables: dict[str, Table], settings: Settings) -> list[Holding]:
    (table,), count = tables.values(), settings.clients or DEFAULT_CLIENTS
    simulation = replace(settings.part(Simulation), clients=count)
    splits = lru_cache(maxsize=1)(partial(partition, table, simulation))
    splits(settings.part(Holdout))  # too few rows are reported here, before any engine starts

    def split(index: int, holdout: Holdout) -> Split:
        return splits(holdout)[index]

    return [
        Holding(
            f"{i + 1:0{len(str(count))}}", settings.label, table, partial(split, i), "partition"
        )
        for i in range(count)
    ]


def _natural_sites(tables: dict[str, Table], settings: Settings) -> list[Holding]:
    sites: list[Holding] = []
    for file, table in tables.items():
        names, members = [file], [np.arange(table.rows)]
        if table.sites is not None:
            names = table.sites.categories.tolist()
            members = group(table.sites.codes, len(names))
        for name, rows in zip(names, members, strict=True):
            split = partial(hold_out, table, rows)
            origin: Origin = "file" if table.sites is None else "column"
            sites.append(Holding(name, settings.label, table, split, origin))
    if len(sites) > MAX_CLIENTS:
        raise FedappError(f"{len(sites)} sites are more than the limit of {MAX_CLIENTS}.")
    if settings.clients not in (0, len(sites)):
        raise FedappError(
            f"The data has {len(sites)} sites ({listed(site.name for site in sites)}), but "
            f"{settings.clients} clients or nodes were asked for. Make that {len(sites)}."
        )
    if settings.partition != "iid":
        raise FedappError("The data says which site has which rows. Leave out --partition.")
    return sites
