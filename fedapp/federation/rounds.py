"""The round loop: one run, from the sites' summaries to their verdicts."""

from dataclasses import replace

import numpy as np
from flwr.common import FitIns, Parameters, ndarrays_to_parameters, parameters_to_ndarrays

from fedapp.arrays import Array, pack
from fedapp.federation import messages
from fedapp.federation.messages import PLAN, RECORD
from fedapp.federation.run import Progress, Run, Watcher
from fedapp.federation.sites import Sites
from fedapp.federation.strategy import (
    SeededManager,
    build_strategy,
    check_strategy,
    has_momentum,
    is_sequential,
)
from fedapp.learning.layers import Layers
from fedapp.learning.metrics import Tally, total
from fedapp.learning.recipe import complete, complete_parallel, default_bins
from fedapp.learning.selection import Selection
from fedapp.randomness import generator
from fedapp.settings import Holdout, Network, Recipe, Settings
from fedapp.tables.findings import findings
from fedapp.tables.schema import Summaries, check_label_spellings, merge
from fedapp.version import __version__


def federate(sites: Sites, settings: Settings, watch: Watcher) -> Run:
    check_strategy(settings)
    watch(Progress("Collecting the sites' summaries"))
    greeting = messages.Greeting(
        __version__, settings.label, settings.part(Holdout), settings.min_count
    )
    introductions = sites.introduce(greeting)
    summaries = sites.summaries
    if not settings.classes and introductions[0].origin == "file":
        check_label_spellings(summaries)
    chosen = _choose(settings, summaries)
    schema = merge(summaries, introductions[0].label, chosen.bins, settings.classes)
    are_virtual = introductions[0].origin == "partition"
    found = findings(summaries, schema, are_virtual)
    for finding in found:
        watch(Progress(f"Note: {finding}", is_notice=True))
    layers = Layers(schema.inputs, len(schema.classes), settings.part(Network))
    layers.initialise(generator(settings.seed, "weights"))
    sites.plan = pack(messages.Plan(greeting, schema, layers.network, chosen.part(Recipe)))

    selection = _Training(sites, chosen, layers.weights).run(watch)
    layers.weights[:] = selection.weights

    watch(Progress("Testing, and training the baselines" if settings.baselines else "Testing"))
    final = ndarrays_to_parameters([layers.weights])
    recipe = settings.part(Recipe) if settings.baselines else None
    verdicts = sites.examine(final, messages.Examine(recipe), layers.classes)
    pooled = sites.pool(final, messages.Pool(recipe)) if recipe and settings.data else None
    return Run(
        settings,
        chosen,
        schema,
        layers,
        summaries,
        are_virtual,
        found,
        sites.traffic,
        selection.history,
        selection.cycle,
        verdicts,
        pooled,
    )


def _choose(settings: Settings, summaries: Summaries) -> Settings:
    rows = sum(summary.training_rows for summary in summaries.values())
    columns = max(
        int((np.count_nonzero(summary.numbers.group_sizes, axis=1) > 2).sum())
        for summary in summaries.values()
    )
    if is_sequential(settings.strategy):
        chosen = complete(settings, rows)
    else:
        chosen = complete_parallel(settings, rows, len(summaries), has_momentum(settings.strategy))
    return replace(chosen, bins=default_bins(rows, columns)) if chosen.bins < 0 else chosen


class _Training:
    def __init__(self, sites: Sites, settings: Settings, initial: Array) -> None:
        self.sites, self.settings = sites, settings
        self.initial = ndarrays_to_parameters([initial])
        self.strategy = build_strategy(settings, self.initial)
        self.manager = SeededManager(sites.nodes, settings.seed)
        self.parameters = self.strategy.initialize_parameters(self.manager) or self.initial
        self.selection = Selection()

    def run(self, watch: Watcher) -> Selection:
        """A cycle's model is judged during the next cycle, in the messages that train it on."""
        settings, selection = self.settings, self.selection
        for cycle in range(1, settings.cycles + 2):
            previous = self.parameters
            weights = _weights(previous)
            tallies = self._cycle(cycle, weights) if cycle <= settings.cycles else {}
            if cycle > 1:
                unvisited = [name for name in self.sites.nodes if name not in tallies]
                tallies |= self.sites.validate(unvisited, previous, cycle - 1)
                score = total(tallies[name] for name in sorted(tallies))
                selection.consider(weights, score, settings)
                judged = (
                    f", validation accuracy {score.correct / score.rows:.1%}" if score.rows else ""
                )
                watch(Progress(f"Cycle {cycle - 1}{judged}", cycle - 1, settings.cycles))
                if selection.is_finished(settings):
                    break
        return selection

    def _cycle(self, cycle: int, previous: Array) -> dict[str, Tally]:
        rounds = len(self.sites.nodes) if is_sequential(self.settings.strategy) else 1
        start, tallies = self.parameters, {}
        plain = pack(messages.Visit(cycle))
        chained = pack(messages.Visit(cycle, previous if cycle > 1 else None))
        for server_round in range((cycle - 1) * rounds + 1, cycle * rounds + 1):
            self.manager.server_round = server_round
            chosen = self.strategy.configure_fit(server_round, self.parameters, self.manager)
            calls = {}
            for proxy, ins in chosen:
                visit = plain if ins.parameters is start else chained
                config = {**ins.config, PLAN: self.sites.plan, RECORD: visit}
                calls[proxy.cid] = FitIns(ins.parameters, config)
            replies = []
            for name, (reply, tally) in self.sites.fit(calls, self.initial, previous.size).items():
                tallies[name] = tally
                replies.append((self.manager.clients[name], reply))
            merged, _ = self.strategy.aggregate_fit(server_round, replies, [])
            self.parameters = merged or self.parameters
        return tallies


def _weights(parameters: Parameters) -> Array:
    return parameters_to_ndarrays(parameters)[0].astype(np.float32, copy=False)
