"""Each command as a short composition of the server's steps: agree, fit and examine."""

from collections.abc import Iterable
from dataclasses import replace

from fedapp.arrays import unpack
from fedapp.federation import protocol
from fedapp.federation.protocol import Plan, Rivals
from fedapp.federation.server import noticing
from fedapp.federation.server.agreeing import (
    agree,
    agree_to_evaluate,
    agree_to_resume,
    chosen_bins,
)
from fedapp.federation.server.examining import examine, examine_elsewhere, offsets_prior
from fedapp.federation.server.fitting import Fitted, fit
from fedapp.federation.server.panel import Panel
from fedapp.federation.server.sites import Sites
from fedapp.federation.server.strategy import check_strategy
from fedapp.federation.server.sums import Adder
from fedapp.federation.server.turns import leave_out_each
from fedapp.learning.coefficients import coefficients
from fedapp.randomness import generator
from fedapp.runs.checkpoint import Checkpoints
from fedapp.runs.earlier import earlier_run
from fedapp.runs.examination import Examination
from fedapp.runs.progress import Progress, Watcher
from fedapp.runs.run import Run
from fedapp.settings import Settings, Training


def federate(sites: Sites, settings: Settings, watch: Watcher, checkpoints: Checkpoints) -> Run:
    check_strategy(settings)
    earlier = earlier_run(settings.start_from) if settings.start_from else None
    if stored := checkpoints.load(settings):
        state = agree_to_resume(sites, settings, stored)
        watch(Progress(f"Resuming after cycle {stored.cycle}.", is_notice=True))
    else:
        watch(Progress("Collecting the sites' summaries"))
        state = agree(sites, settings, earlier)
    sites.enrol(state)
    adder = Adder(sites, state, checkpoints, settings.secure_aggregation)
    panel = Panel.of_training_sites(adder)
    plan = panel.plan
    settings = replace(settings, blend=bool(panel.plan.members))
    found = _told(noticing.notes(sites, settings, plan, state.are_virtual), watch)
    found += _told(noticing.unused_settings(settings), watch)
    overlap = earlier.overlap(state.introductions, settings, plan) if earlier else ""
    _told(filter(None, [overlap]), watch)

    left_out = leave_out_each(adder, settings, watch) if settings.hold_out_each else {}
    start = panel.blend.first_weights(generator(settings.seed, "weights"))
    fitted = fit(panel, settings, earlier.model.weights[: len(start)] if earlier else start, watch)

    watch(Progress("Testing, and training the baselines" if settings.baselines else "Testing"))
    rivals = _rivals(fitted, settings)
    examination = examine(fitted.panel, fitted.weights, settings, rivals, is_final=True)
    run = _run(fitted, settings, examination, found, overlap)
    if plan.held_out:
        others = replace(fitted.panel, names=plan.held_out, prefix="held-out ")
        unshuffled = replace(settings, importance="never")
        run = replace(run, held_out=examine_elsewhere(others, fitted.weights, unshuffled))
    if plan.schema.is_linear:
        terms = coefficients(run.blend.learners[0], fitted.weights, fitted.linear)
        found += _told(noticing.unsettled_terms(terms), watch)
        run = replace(run, coefficients=terms)
    if sites.are_simulated and not settings.hides("scores"):
        run = _with_simulations_answers(run, fitted.panel, rivals)
    examined = {*examination.verdicts, *(run.held_out.verdicts if run.held_out else ())}
    return replace(run, left_out=left_out, findings=found + sites.absences(examined))


def evaluate(sites: Sites, settings: Settings, watch: Watcher) -> Run:
    """The model of `start_from` as it is. This is quick, so it keeps no checkpoint."""
    earlier = earlier_run(settings.start_from)
    watch(Progress("Collecting the sites' summaries"))
    state = agree_to_evaluate(sites, settings, earlier)
    sites.enrol(state)
    adder = Adder(sites, state, Checkpoints(), settings.secure_aggregation)
    plan = unpack(state.plan, Plan)
    found = _told(noticing.notes(sites, settings, plan, state.are_virtual), watch)
    overlap = earlier.overlap(state.introductions, settings, plan)
    _told(filter(None, [overlap]), watch)

    watch(Progress("Testing"))
    fitted = Fitted(Panel(adder, state.plan, list(sites.nodes)), earlier.model.weights, [])
    examination = examine_elsewhere(fitted.panel, fitted.weights, settings)
    found += sites.absences(examination.verdicts)
    return replace(_run(fitted, settings, examination, found, overlap), is_evaluation=True)


def _told(notes: Iterable[str], watch: Watcher) -> list[str]:
    notes = list(notes)
    for note in notes:
        watch(Progress(f"Note: {note}", is_notice=True))
    return notes


def _rivals(fitted: Fitted, settings: Settings) -> Rivals:
    """A skewed partition deals out its test rows evenly, so they are not of a site's own kind."""
    adapts = settings.adapt and settings.partition == "iid" and not settings.dp_epsilon
    adapts &= len(fitted.panel.names) > 1
    return Rivals(
        settings.part(Training) if settings.baselines else None,
        offsets_prior(fitted.panel, fitted.weights) if adapts else None,
    )


def _with_simulations_answers(run: Run, panel: Panel, rivals: Rivals) -> Run:
    if rivals.alone:
        pooled = panel.ask_simulation(protocol.Pool(rivals.alone), run.weights, protocol.Pooled)
        run = replace(run, pooled=pooled)
    if run.settings.boosting:
        boosted = panel.ask_simulation(protocol.Boost(), run.weights, protocol.Pooled)
        run = replace(run, boosted=boosted.scores)
    if rivals.prior is not None:
        request = protocol.Offsets(rivals.prior)
        run = replace(
            run, offsets=panel.ask_simulation(request, run.weights, dict[str, list[float]])
        )
    return run


def _run(
    fitted: Fitted, settings: Settings, examination: Examination, findings: list[str], overlap: str
) -> Run:
    panel = fitted.panel
    sites = fitted.panel.adder.sites
    state = fitted.panel.adder.state
    training = {name: sites.summaries[name] for name in panel.names}
    return Run(
        settings=replace(settings, clients=len(sites.nodes)) if state.are_virtual else settings,
        plan=panel.plan,
        bins=settings.bins if settings.start_from else chosen_bins(settings, training),
        blend=panel.blend,
        weights=fitted.weights,
        summaries=sites.summaries,
        are_simulated=sites.are_simulated,
        are_virtual=state.are_virtual,
        findings=findings,
        overlap=overlap,
        traffic=state.traffic,
        missed=state.missed,
        selections=fitted.selections,
        examination=examination,
    )
