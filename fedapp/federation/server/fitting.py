"""Fitting: from a plan and the first weights to a finished model."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedapp.arrays import Array
from fedapp.federation import protocol
from fedapp.federation.server.cycles import Cycles
from fedapp.federation.server.examining import validation_scores
from fedapp.federation.server.panel import Panel
from fedapp.learning.defaults import drawn_rows
from fedapp.learning.linear import LinearFit, Terms, fit_linear
from fedapp.learning.mixing import fit_shares, mixing_sums
from fedapp.learning.selection import Place, Selection, run_cycles
from fedapp.learning.tasks.base import Sums, Tally
from fedapp.runs.progress import Progress, Watcher, metric_name, metric_text
from fedapp.settings import Settings
from fedapp.tables.schema import Schema


@dataclass(frozen=True)
class Fitted:
    panel: Panel  # whose plan has any threshold that was chosen
    weights: Array
    selections: list[Selection]
    linear: LinearFit | None = None


def fit(panel: Panel, settings: Settings, start: Array, watch: Watcher) -> Fitted:
    if settings.is_fitted_exactly:
        linear = _fit_exactly(panel, watch)
        weights = linear.weights
        selections = []
    else:
        linear = None
        weights = _fit_by_cycles(panel, settings, start, watch)
        selections = panel.adder.state.selections
    panel.adder.sites.begin(0)
    weights = _with_shares(panel, weights) if panel.blend.members else weights
    schema = _with_rule(panel, settings, weights)
    panel = panel if schema == panel.plan.schema else panel.with_schema(schema)
    return Fitted(panel, weights, selections, linear)


def _with_rule(panel: Panel, settings: Settings, weights: Array) -> Schema:
    task = panel.task
    summaries = panel.adder.sites.summaries
    if settings.chooses_threshold:
        return task.with_threshold(validation_scores(panel, weights), settings.threshold)
    is_open = not (settings.threshold or settings.dp_epsilon)
    if not (is_open and task.doubts_its_rule({name: summaries[name] for name in panel.names})):
        return task.schema
    like = task.rule_sums(panel.no_outputs(weights))
    return task.with_useful_rule(panel.total("expected", protocol.Expect(), weights, like).sums)


def _fit_by_cycles(panel: Panel, settings: Settings, start: Array, watch: Watcher) -> Array:
    """Each network's weights from its best cycle."""
    blend = panel.blend
    recipe = panel.plan.recipe
    selections = panel.adder.state.selections
    cycles = Cycles(panel, settings, start)
    baselines = _baselines_work(panel) if settings.baselines and not settings.hides("scores") else 0

    def advance(places: list[Place]) -> Iterator[tuple[Place, Array, Tally]]:
        weights, scores = cycles.advance(tuple(network for _, network in places))
        for place, score in zip(places, scores, strict=True):
            yield place, weights[blend.spans[place[1]]], score
        cycle = len(selections[places[0][1]].history)
        best = min(scores, key=lambda s: s.loss)
        text = f"Cycle {cycle}"
        if best.rows:
            name, value = next(iter(blend.task.tally_metrics(best).items()))
            text += f", validation {metric_name(name)} {metric_text(name, value)}"
        watch(Progress(text, cycle, recipe.cycles, baselines=baselines))

    run_cycles(advance, [selections], [recipe])
    return np.concatenate([own.weights for own in selections])


def _baselines_work(panel: Panel) -> float:
    """In times the federation's. A blend draws only so many rows in a cycle, but each site's own
    blend draws as many."""
    sites = panel.adder.sites
    drawn = drawn_rows if panel.blend.members else float
    rows = [sites.summaries[name].training_rows for name in panel.names]
    return sum(map(drawn, rows)) / drawn(sum(rows)) + sites.are_simulated


def _fit_exactly(panel: Panel, watch: Watcher) -> LinearFit:
    terms = Terms(panel.blend.learners[0])
    like = terms.sums(terms.weights(np.zeros(terms.count)), panel.no_rows)

    def sums_at(round_: int, weights: Array) -> Sums:
        watch(Progress(f"Newton step {round_ + 1}"))
        panel.adder.sites.begin(round_ + 1)
        return panel.total(f"newton-{round_}", protocol.Derive(), weights, like).sums

    return fit_linear(terms, sums_at)


def _with_shares(panel: Panel, weights: Array) -> Array:
    blend = panel.blend
    nothing = panel.no_rows
    first = panel.blend.first_shares()
    like = mixing_sums(
        blend.task, blend.each_output(weights, nothing.inputs), nothing.targets, first
    )

    def sums_at(round_: int, shares: Array) -> Sums:
        return panel.total(
            f"mix-{round_}", protocol.Mix(), blend.with_shares(weights, shares), like
        ).sums

    return blend.with_shares(weights, fit_shares(blend.task, first, sums_at))
