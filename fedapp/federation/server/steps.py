"""One run as the server's three steps: agree, fit and examine."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedapp.arrays import Array, pack, unpack
from fedapp.federation import protocol
from fedapp.federation.protocol import PLAN, RECORD, Call, Plan
from fedapp.federation.server.agreeing import agree, agree_to_resume, chosen_bins
from fedapp.federation.server.cycles import Cycles
from fedapp.federation.server.examining import examine
from fedapp.federation.server.sites import Sites
from fedapp.federation.server.strategy import check_strategy
from fedapp.federation.server.sums import Adder
from fedapp.learning.blend import Blend
from fedapp.learning.mixing import fit_shares, mixing_sums
from fedapp.learning.selection import Place, run_cycles
from fedapp.learning.tasks.base import Sums, Tally
from fedapp.randomness import generator
from fedapp.runs.checkpoint import Checkpoints
from fedapp.runs.progress import Progress, Watcher, metric_name, metric_text
from fedapp.runs.run import Run
from fedapp.settings import Settings, Training
from fedapp.tables.findings import findings, idle_drops, too_small


def federate(sites: Sites, settings: Settings, watch: Watcher, checkpoints: Checkpoints) -> Run:
    check_strategy(settings)
    if stored := checkpoints.load(settings):
        state = agree_to_resume(sites, settings, stored)
        watch(Progress(f"Resuming after cycle {stored.cycle}.", is_notice=True))
    else:
        watch(Progress("Collecting the sites' summaries"))
        state = agree(sites, settings)
    sites.enrol(state)
    plan, adder = (
        unpack(state.plan, Plan),
        Adder(sites, state, checkpoints, settings.secure_aggregation),
    )
    blend = Blend.of(plan.schema, plan.network, plan.members)
    settings = replace(settings, blend=bool(plan.members))
    found = findings(sites.summaries, plan.schema, state.are_virtual)
    found += blend.task.findings(sites.summaries)
    if sites.are_simulated and not state.are_virtual:
        found += too_small(sites.summaries, settings.min_count)
    if not sites.are_simulated:  # whose files were checked when they were read
        found += idle_drops(sites.summaries, settings.drop)
    for finding in found:
        watch(Progress(f"Note: {finding}", is_notice=True))

    start = blend.first_weights(generator(settings.seed, "weights"))
    weights = fit(adder, settings, blend, start, watch)

    watch(Progress("Testing, and training the baselines" if settings.baselines else "Testing"))
    request = settings.part(Training) if settings.baselines else None
    examination = examine(adder, blend, weights, request)

    def pool(request: protocol.Pool | protocol.Boost) -> protocol.Pooled | None:
        if not sites.are_simulated or settings.hides("scores"):
            return None
        call = Call("evaluate", {PLAN: state.plan, RECORD: pack(request)}, weights)
        return sites.ask_simulation(call, protocol.Pooled)

    pooled = pool(protocol.Pool(request)) if request else None
    boosted = pool(protocol.Boost()) if settings.boosting else None
    return Run(
        settings=replace(settings, clients=len(sites.nodes)) if state.are_virtual else settings,
        plan=plan,
        bins=chosen_bins(settings, sites.summaries),
        blend=blend,
        weights=weights,
        summaries=sites.summaries,
        are_simulated=sites.are_simulated,
        are_virtual=state.are_virtual,
        findings=found + sites.absences(examination.verdicts),
        traffic=state.traffic,
        missed=state.missed,
        selections=state.selections,
        examination=examination,
        pooled=pooled,
        boosted=boosted.scores if boosted else None,
    )


def fit(adder: Adder, settings: Settings, blend: Blend, start: Array, watch: Watcher) -> Array:
    """Each network's weights from its best cycle, and then a blend's shares."""
    recipe, selections = unpack(adder.state.plan, Plan).recipe, adder.state.selections
    cycles = Cycles(adder, settings, blend, recipe, start)

    def advance(places: list[Place]) -> Iterator[tuple[Place, Array, Tally]]:
        weights, scores = cycles.advance(tuple(network for _, network in places))
        for place, score in zip(places, scores, strict=True):
            yield place, weights[blend.spans[place[1]]], score
        cycle, best = len(selections[places[0][1]].history), min(scores, key=lambda s: s.loss)
        text = f"Cycle {cycle}"
        if best.rows:
            name, value = next(iter(blend.task.tally_metrics(best).items()))
            text += f", validation {metric_name(name)} {metric_text(name, value)}"
        watch(Progress(text, cycle, recipe.cycles))

    run_cycles(advance, [selections], [recipe])
    weights = np.concatenate([own.weights for own in selections])
    return _with_shares(adder, blend, weights) if blend.members else weights


def _with_shares(adder: Adder, blend: Blend, weights: Array) -> Array:
    task, first = blend.task, blend.first_shares()
    nothing = blend.each_output(weights, np.empty((0, task.schema.inputs), np.float32))
    like = mixing_sums(task, nothing, task.no_targets(), first)

    def ending_in(shares: Array) -> Array:
        return np.concatenate([weights, shares], dtype=np.float32)

    def sums_at(round_: int, shares: Array) -> Sums:
        config = {PLAN: adder.state.plan, RECORD: pack(protocol.Mix())}
        calls = dict.fromkeys(adder.sites.nodes, Call("evaluate", config, ending_in(shares)))
        return adder.total(f"mix-{round_}", calls, like).sums

    adder.sites.begin(0)
    return ending_in(fit_shares(task, first, sums_at))
