"""Making sites out of a user's files, or out of one table."""

import hashlib
import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from flwr.common import Config, Scalar

from fedapp.arrays import Array
from fedapp.errors import FedappError, listed, suggestion
from fedapp.federation.protocol import (
    RECORD,
    Boost,
    Call,
    Greeting,
    Offsets,
    Origin,
    Pooled,
    Simulated,
)
from fedapp.federation.site.client import SiteClient
from fedapp.federation.site.data import SiteData, read_table
from fedapp.federation.site.work import OpenPlan, Work
from fedapp.learning.alone import OwnRows, train_alone
from fedapp.learning.boosting import Boosting
from fedapp.learning.linear import SLIGHT_RIDGE
from fedapp.learning.rows import Rows
from fedapp.runs import storing
from fedapp.runs.checkpoint import format_1_summaries
from fedapp.settings import MAX_CLIENTS, Holdout, Reading, Settings, Simulation
from fedapp.tables.datasets import DATASETS
from fedapp.tables.encoding import concatenate
from fedapp.tables.reading.cells import Cells, frame_cells
from fedapp.tables.reading.sources import stem
from fedapp.tables.reading.tables import check_named_columns
from fedapp.tables.schema import DEFAULT_TASK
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
        return super().get_properties(config) if config else {RECORD: b""}

    def summary(self, greeting: Greeting) -> Summary:
        """A virtual site may have too few rows or classes to notice a telltale column."""
        summary = super().summary(greeting)
        if self.data.origin != "partition" or summary.noised or self != self.everyone[0]:
            return summary
        table = self.data.table
        whole = hold_out(table, np.arange(table.rows), greeting.holdout)
        return msgspec.structs.replace(summary, telltale=telltale_columns(table, whole.training))

    def simulate(self, call: Call, request: Simulated) -> object:
        works = [site.prepare(call) for site in self.everyone]
        works = [work for work in works if work.name not in work.plan.held_out]
        if isinstance(request, Offsets):
            return {work.name: work.offset(call.weights, request.prior).tolist() for work in works}
        blend = works[0].opened.blend
        seed = works[0].plan.greeting.holdout.seed
        # The same test rows as the federation's: not those of a site that withholds its scores.
        test = _joined([work.scorable(work.test) for work in works])
        score = partial(blend.task.scores, targets=test.targets, min_count=works[0].min_count)
        if isinstance(request, Boost):
            outputs = self._boosted(works) if test else np.empty((1, 0))
            return Pooled(score(torch.from_numpy(outputs)), [])
        training = _joined([work.training for work in works])
        rows = OwnRows("pooled", training, _joined([w.validation for w in works]), SLIGHT_RIDGE)
        ((weights, history),) = train_alone(blend, request.request, seed, [rows])
        return Pooled(score(blend.outputs(weights, test.inputs)), history)

    def _boosted(self, works: list[Work]) -> Array:
        """Trees take each column as it is, so the rows are encoded afresh and not expanded."""
        opened = works[0].opened
        seen = []
        test = []
        for work in works:
            table, split = work.table, work.split
            seen.append(opened.usable_rows(table, np.r_[split.training, split.validation]))
            test += [opened.usable_rows(table, split.test)] if work.scorable(work.test) else []
        training: Any = _joined(seen)
        boosting = Boosting(
            training.inputs,
            concatenate([rows.inputs for rows in test]),
            opened.plan.greeting.holdout.seed,
        )
        return opened.blend.task.boosted(boosting, training.targets)


def _joined(parts: list[Rows]) -> Rows:
    filled = [rows for rows in parts if len(rows)] or parts
    targets = np.concatenate([rows.targets for rows in filled])
    return Rows(concatenate([rows.inputs for rows in filled]), targets)


def load_tables(
    settings: Settings, sources: Mapping[str, Path | Cells] | None = None
) -> dict[str, Table]:
    """By default, what `data` names: each file under its stem, or the named dataset."""
    reading = settings.part(Reading)
    stored = None
    if dataset := DATASETS.get(settings.data[0]):
        # Whole numbers there are classes, and test rows are drawn at random as in the paper.
        classes = () if reading.task else (dataset.label,)
        reading = replace(reading, categorical=(*reading.categorical, *classes), together=False)
    if settings.start_from:
        stored = storing.load(Path(settings.start_from))
    if former := format_1_summaries(settings):
        reading = replace(reading, together=False, task=DEFAULT_TASK)

    def read(name: str, source: Path | Cells) -> Table:
        """A table is one of the former sites, or else all of them."""
        kinds = stored.blend.task.schema.kinds if stored else {}
        for summary in [former[name]] if name in former else former.values():
            kinds |= summary.kinds
        return read_table(
            source,
            reading,
            kinds,
            site_column=settings.site_column,
            is_private=bool(settings.dp_epsilon) and not former,
            also=settings.by,
        )

    tables = {
        name: read(name, source) for name, source in (sources or sources_of(settings)).items()
    }
    check_named_columns(settings, tables.values(), stored.settings if stored else None)
    return tables


def sources_of(settings: Settings) -> Mapping[str, Path | Cells]:
    data = settings.data
    if not data:
        raise FedappError(f"Name the data: your files, or one of {listed(DATASETS, 20)}.")
    if len(data) == 1 and data[0] in DATASETS:
        return {data[0]: frame_cells(DATASETS[data[0]].load(), data[0])}
    if len(data) == 1 and not (Path(data[0]).suffix or Path(data[0]).exists()):
        raise FedappError(
            f"There is no file or dataset {data[0]!r}. {suggestion(data[0], DATASETS)}"
        )
    if len(data) > 1 and settings.site_column:
        raise FedappError("Each file is a site already. Leave out --site-column, or give one file.")
    paths = {stem(Path(name)): Path(name) for name in data}
    if len(paths) < len(data):
        raise FedappError("Sites are named after their files, so give each file another name.")
    return paths


def simulated_clients(
    tables: dict[str, Table], settings: Settings, splits_up: bool = True
) -> list[SimulatedClient]:
    """The sites in order of their names. Without `splits_up`, a single table is one site."""
    is_split_up = splits_up and len(tables) == 1 and next(iter(tables.values())).sites is None
    sites = (_virtual_sites if is_split_up else _natural_sites)(tables, settings)
    open_plan = lru_cache(maxsize=1)(OpenPlan.unpack)
    clients = [
        # Any of Ray's workers may answer for a site, so its masks' key must be the same in each.
        SimulatedClient(site, open_plan, hashlib.sha256(site.name.encode()).digest())
        for site in sorted(sites, key=lambda site: site.name)
    ]
    everyone = [weakref.proxy(client) for client in clients]  # so that a run's rows go with it
    for client in clients:
        client.everyone = everyone
    return clients


def _virtual_sites(tables: dict[str, Table], settings: Settings) -> list[SiteData]:
    (table,) = tables.values()
    count = settings.clients or DEFAULT_CLIENTS
    simulation = replace(settings.part(Simulation), clients=count)

    @lru_cache(maxsize=1)
    def splits(holdout: Holdout, ignores_copies: bool) -> list[Split]:
        return partition(
            replace(table, originals=None) if ignores_copies else table, simulation, holdout
        )

    def split(index: int, holdout: Holdout, ignores_copies: bool) -> Split:
        return splits(holdout, ignores_copies)[index]

    splits(settings.part(Holdout), False)  # too few rows are reported before any engine starts
    return [
        SiteData(
            f"{i + 1:0{len(str(count))}}",
            settings.label,
            table,
            None,
            "partition",
            partial(split, i),
        )
        for i in range(count)
    ]


def _natural_sites(tables: dict[str, Table], settings: Settings) -> list[SiteData]:
    sites: list[SiteData] = []
    for file, table in tables.items():
        names = [file]
        members = [np.arange(table.rows)]
        if table.sites is not None:
            names = table.sites.categories.tolist()
            members = group(table.sites.codes, len(names))
        for name, rows in zip(names, members, strict=True):
            origin: Origin = "file" if table.sites is None else "column"
            sites.append(SiteData(name, settings.label, table, rows, origin))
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
