"""The round loop: one run, from the sites' summaries to their verdicts."""

import secrets
from dataclasses import replace

import numpy as np
from flwr.common import ndarrays_to_parameters

from fedapp.arrays import pack, unpack
from fedapp.errors import FedappError, listed
from fedapp.federation import messages
from fedapp.federation.checkpoint import Checkpoint, Checkpoints
from fedapp.federation.cycles import Cycles
from fedapp.federation.run import Progress, Run, Watcher
from fedapp.federation.sites import Sites
from fedapp.federation.strategy import check_strategy, has_momentum, is_sequential
from fedapp.learning.layers import Layers
from fedapp.learning.recipe import (
    complete_parallel,
    complete_sequential,
    default_bins,
    private_defaults,
)
from fedapp.randomness import generator
from fedapp.settings import Holdout, Network, Privacy, Recipe, Settings
from fedapp.tables.cells import key
from fedapp.tables.findings import findings, idle_drops
from fedapp.tables.merging import check_label_spellings, merge
from fedapp.tables.schema import Schema
from fedapp.tables.summary import Summaries
from fedapp.version import __version__


def federate(sites: Sites, settings: Settings, watch: Watcher, checkpoints: Checkpoints) -> Run:
    check_strategy(settings)
    stored = checkpoints.load(settings)
    if stored:
        _check_unchanged(stored, sites, settings)
        watch(Progress(f"Resuming after cycle {stored.cycle}.", is_notice=True))
    else:
        watch(Progress("Collecting the sites' summaries"))
    greeting = _greeting(settings)
    state = stored or Checkpoint(settings.flat(), sites.introduce(greeting))
    fingerprints = {site.name: site.fingerprint for site in state.introductions}
    summaries = {site.name: site.summary for site in state.introductions}
    are_virtual = state.introductions[0].origin == "partition"
    chosen = _choose(settings, summaries)
    if not stored:
        schema = _agree(state.introductions, chosen)
        state.plan = pack(
            messages.Plan(greeting, schema, chosen.part(Network), chosen.part(Recipe), fingerprints)
        )
    sites.enrol(state)
    schema = unpack(state.plan, messages.Plan).schema
    found = findings(summaries, schema, are_virtual)
    if not settings.data:  # in a simulation, reading the files has checked this already
        found += list(idle_drops(summaries, settings.drop))
    for finding in found:
        watch(Progress(f"Note: {finding}", is_notice=True))
    layers = Layers(schema.inputs, len(schema.classes), settings.part(Network))
    if settings.secure_aggregation and layers.weights.size > messages.MOST_MASKED:
        raise FedappError(
            f"Secure aggregation carries at most {messages.MOST_MASKED:,} weights, and this "
            f"network has {layers.weights.size:,}. Lower --hidden."
        )
    layers.initialise(generator(settings.seed, "weights"))

    Cycles(sites, chosen, layers.weights, state).run(watch, checkpoints)
    layers.weights[:] = state.selection.weights

    watch(Progress("Testing, and training the baselines" if settings.baselines else "Testing"))
    final = ndarrays_to_parameters([layers.weights])
    recipe = settings.part(Recipe) if settings.baselines else None
    verdicts = sites.examine(final, messages.Examine(recipe), layers.classes)
    is_pooled = settings.data and not settings.hides("scores")
    return Run(
        settings=replace(settings, clients=len(summaries)) if are_virtual else settings,
        chosen=chosen,
        schema=schema,
        layers=layers,
        summaries=summaries,
        # A simulation's have no secret key, so they would let guesses at a private row be tested.
        fingerprints={} if settings.data and settings.dp_epsilon else fingerprints,
        are_virtual=are_virtual,
        findings=found + sites.absences(verdicts),
        traffic=state.traffic,
        missed=state.missed,
        history=state.selection.history,
        cycle=state.selection.cycle,
        verdicts=verdicts,
        pooled=sites.pool(final, messages.Pool(recipe)) if recipe and is_pooled else None,
    )


def _greeting(settings: Settings) -> messages.Greeting:
    holdout = settings.part(Holdout)
    if settings.hides("scores"):  # nothing could be said of validation rows, so they train too
        holdout = replace(holdout, validation_size=0.0)
    run = secrets.token_hex(16) if settings.dp_epsilon else ""
    return messages.Greeting(
        __version__,
        settings.label,
        settings.columns,
        holdout,
        settings.min_count,
        settings.part(Privacy),
        run,
        splits_by_name=False,
    )


def changed_sites(before: dict[str, bytes], now: dict[str, bytes], settings: Settings) -> list[str]:
    """By their fingerprints. A simulation has all its sites at hand, and a real one may be away."""
    names = before.keys() | now.keys() if settings.data else before.keys() & now.keys()
    return sorted(name for name in names if before.get(name) != now.get(name))


def _check_unchanged(stored: Checkpoint, sites: Sites, settings: Settings) -> None:
    """Under a quorum the run can do without such sites, which will refuse each cycle."""
    before = {site.name: site.fingerprint for site in stored.introductions}
    changed = changed_sites(before, sites.identify(bool(settings.dp_epsilon)), settings)
    if changed and (settings.data or not 0 < settings.quorum <= len(before) - len(changed)):
        go_on = "" if settings.data else " go on without it under a --quorum,"
        raise FedappError(
            f"The run cannot resume, as the data of {listed(changed)} has changed. Restore "
            f"it,{go_on} or start afresh with --overwrite."
        )


def _choose(settings: Settings, summaries: Summaries) -> Settings:
    rows = sum(summary.training_rows for summary in summaries.values())
    columns = max(
        int((np.count_nonzero(summary.numbers.group_sizes, axis=1) > 2).sum())
        for summary in summaries.values()
    )
    if settings.dp_epsilon:
        settings = private_defaults(
            settings, rows, len(summaries), is_sequential(settings.strategy)
        )
    if is_sequential(settings.strategy):
        chosen = complete_sequential(settings, [s.training_rows for s in summaries.values()])
    else:
        chosen = complete_parallel(settings, rows, len(summaries), has_momentum(settings.strategy))
    return replace(chosen, bins=default_bins(rows, columns)) if chosen.bins < 0 else chosen


def _agree(introductions: list[messages.Introduction], settings: Settings) -> Schema:
    summaries = {site.name: site.summary for site in introductions}
    if len({key(site.label) for site in introductions}) > 1:
        offers = listed(f"{site.label!r} at {site.name}" for site in introductions)
        raise FedappError(f"The sites offer different labels: {offers}. Sites can --rename one.")
    if introductions[0].origin == "file" and not (settings.classes or settings.hides("summaries")):
        check_label_spellings(summaries)
    label = introductions[0].label
    return merge(summaries, label, settings.bins, settings.classes, settings.columns, settings.drop)
