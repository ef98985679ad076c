"""One run as the server's three steps: agree, fit and examine."""

from collections.abc import Iterator
from dataclasses import replace

from fedapp.arrays import Array, pack, unpack
from fedapp.federation import protocol
from fedapp.federation.protocol import PLAN, RECORD, Call, Plan
from fedapp.federation.server.agreeing import agree, agree_to_resume, chosen_bins
from fedapp.federation.server.cycles import Cycles
from fedapp.federation.server.examining import examine
from fedapp.federation.server.sites import Sites
from fedapp.federation.server.strategy import check_strategy
from fedapp.federation.server.sums import Adder
from fedapp.learning.learner import Learner
from fedapp.learning.selection import run_cycles
from fedapp.learning.tasks.base import Tally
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
    learner = Learner.of(plan.schema, plan.network)
    found = findings(sites.summaries, plan.schema, state.are_virtual)
    found += learner.task.findings(sites.summaries)
    if sites.are_simulated and not state.are_virtual:
        found += too_small(sites.summaries, settings.min_count)
    if not sites.are_simulated:  # whose files were checked when they were read
        found += idle_drops(sites.summaries, settings.drop)
    for finding in found:
        watch(Progress(f"Note: {finding}", is_notice=True))

    start = learner.architecture.first_weights(generator(settings.seed, "weights"))
    weights = fit(adder, settings, learner, start, watch)

    watch(Progress("Testing, and training the baselines" if settings.baselines else "Testing"))
    request = settings.part(Training) if settings.baselines else None
    examination, pooled = examine(adder, weights, request), None
    if request and sites.are_simulated and not settings.hides("scores"):
        call = Call("evaluate", {PLAN: state.plan, RECORD: pack(protocol.Pool(request))}, weights)
        pooled = sites.ask_simulation(call, protocol.Pooled)
    return Run(
        settings=replace(settings, clients=len(sites.nodes)) if state.are_virtual else settings,
        plan=plan,
        bins=chosen_bins(settings, sites.summaries),
        learner=learner,
        weights=weights,
        summaries=sites.summaries,
        are_simulated=sites.are_simulated,
        are_virtual=state.are_virtual,
        findings=found + sites.absences(examination.verdicts),
        traffic=state.traffic,
        missed=state.missed,
        history=state.selection.history,
        cycle=state.selection.cycle,
        examination=examination,
        pooled=pooled,
    )


def fit(adder: Adder, settings: Settings, learner: Learner, start: Array, watch: Watcher) -> Array:
    """The weights of the best cycle."""
    recipe, selection = unpack(adder.state.plan, Plan).recipe, adder.state.selection
    cycles = Cycles(adder, settings, recipe, start)

    def advance(_: object) -> Iterator[tuple[int, Array, Tally]]:
        weights, score = cycles.advance()
        yield 0, weights, score
        text = f"Cycle {len(selection.history)}"
        if score.rows:
            name, value = next(iter(learner.task.tally_metrics(score).items()))
            text += f", validation {metric_name(name)} {metric_text(name, value)}"
        watch(Progress(text, len(selection.history), recipe.cycles))

    run_cycles(advance, [selection], [recipe])
    return selection.weights
