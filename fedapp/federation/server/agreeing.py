"""Agreeing: from the sites' summaries to one plan, or to a stored run's plan."""

import secrets
from dataclasses import replace

import numpy as np
from msgspec import structs

from fedapp.arrays import pack
from fedapp.errors import FedappError, listed
from fedapp.federation.protocol import FEWEST_MASKED, Greeting, Introduction, Plan
from fedapp.federation.server.design import check_design, check_offers, check_sites, held_out_sites
from fedapp.federation.server.sites import Sites
from fedapp.federation.server.strategy import strategy_named
from fedapp.learning import defaults
from fedapp.learning.members import Member, members_for
from fedapp.learning.recipe import Recipe
from fedapp.learning.selection import Selection
from fedapp.learning.tasks import TASKS, task_of
from fedapp.privacy.accounting import whole_budget_noise
from fedapp.runs.checkpoint import Checkpoint
from fedapp.runs.earlier import EarlierRun
from fedapp.settings import Holdout, Network, Privacy, Settings, Training
from fedapp.tables.classes import check_label_spellings
from fedapp.tables.merging import for_a_linear_model, merge
from fedapp.tables.schema import Schema
from fedapp.tables.spellings import key
from fedapp.tables.summary import Summaries, Summary
from fedapp.version import __version__


def agree(sites: Sites, settings: Settings, earlier: EarlierRun | None) -> Checkpoint:
    """A run's state before its first cycle."""
    check_design(settings, earlier)
    greeting = _greeting(settings, len(sites.names))
    return first_state(greeting, sites.introduce(greeting), settings, earlier)


def first_state(
    greeting: Greeting,
    everyone: list[Introduction],
    settings: Settings,
    earlier: EarlierRun | None = None,
) -> Checkpoint:
    """The sites that are held out have no part in the schema or the recipe."""
    held_out = held_out_sites(settings, [site.name for site in everyone])
    sites = [site for site in everyone if site.name not in held_out]
    summaries = {site.name: site.summary for site in sites}
    check_offers(everyone)
    schema = earlier.model.blend.task.with_rule(settings) if earlier else _schema(sites, settings)
    check_sites(settings, schema, {site.name: site.summary for site in everyone}, held_out)
    network = settings.part(Network) if settings.hidden else Network(hidden=())
    members: tuple[Member, ...] = ()
    if earlier:
        network, members = earlier.network, earlier.members
    elif settings.blend and not (
        settings.dp_epsilon or strategy_named(settings.strategy).needs_sgd
    ):
        members = members_for(task_of(schema))
    recipe = _blends_recipe(settings, sites, schema) if members else _recipe(settings, summaries)
    if earlier and not settings.learning_rate:
        recipe = defaults.for_going_on(recipe)
    fingerprints = {site.name: site.fingerprint for site in everyone}
    plan = Plan(greeting, schema, network, recipe, fingerprints, members, held_out)
    selections = [Selection() for _ in members or [network]]
    stored = replace(settings, blend=bool(members)).flat()
    return Checkpoint(stored, everyone, pack(plan), selections=selections)


def agree_to_evaluate(sites: Sites, settings: Settings, earlier: EarlierRun) -> Checkpoint:
    """A site that has trained the model tests it on its test rows, and any other on all."""
    greeting = structs.replace(_greeting(settings, len(sites.names)), single_updates=False)
    everyone = sites.introduce(greeting)
    schema = earlier.model.blend.task.schema
    summaries = {site.name: site.summary for site in everyone}
    check_offers(everyone)
    held_out = tuple(site.name for site in everyone if not earlier.knows(site, settings))
    check_sites(replace(settings, threshold=""), schema, summaries, held_out)
    recipe = defaults.for_a_blend(Training(), task_of(schema), [1], 0, None)  # it is never used
    fingerprints = {site.name: site.fingerprint for site in everyone}
    plan = Plan(greeting, schema, earlier.network, recipe, fingerprints, earlier.members, held_out)
    return Checkpoint(settings.flat(), everyone, pack(plan))


def agree_to_resume(sites: Sites, settings: Settings, stored: Checkpoint) -> Checkpoint:
    """A quorum can do without a site whose data has changed. It will refuse each cycle."""
    before = {site.name: site.fingerprint for site in stored.introductions}
    changed = changed_sites(before, sites.identify(settings), sites.are_simulated)
    if changed and (sites.are_simulated or not 0 < settings.quorum <= len(before) - len(changed)):
        go_on = "" if sites.are_simulated else " go on without it under a --quorum,"
        raise FedappError(
            f"The run cannot resume, as the data of {listed(changed)} has changed. Restore "
            f"it,{go_on} or start afresh with --overwrite."
        )
    return stored


def changed_sites(before: dict[str, bytes], now: dict[str, bytes], has_all: bool) -> list[str]:
    """By their fingerprints. A simulation has all its sites at hand, and a real one may be away."""
    names = before.keys() | now.keys() if has_all else before.keys() & now.keys()
    return sorted(name for name in names if before.get(name) != now.get(name))


def chosen_bins(settings: Settings, summaries: Summaries) -> int:
    if not settings.hidden:
        return 0
    rows = sum(summary.training_rows for summary in summaries.values())
    wanted, dropped = set(map(key, settings.columns)), set(map(key, settings.drop))

    def varied(summary: Summary) -> int:
        """A real site summarises all that it offers, and the run may use less."""
        groups = np.count_nonzero(summary.numbers.group_sizes, axis=1)
        names = {
            key(n) for n, count in zip(summary.numbers.names, groups, strict=True) if count > 2
        }
        return len((names & wanted if wanted else names) - dropped - {key(summary.amount)})

    varied_columns = max(map(varied, summaries.values()))
    return defaults.default_bins(rows, varied_columns) if settings.bins < 0 else settings.bins


def _greeting(settings: Settings, sites: int) -> Greeting:
    holdout = settings.part(Holdout)
    # Where nothing could be said of validation rows, or nothing chosen by them, they train too.
    if settings.hides("scores") or not (settings.hidden or settings.chooses_threshold):
        holdout = replace(holdout, validation_size=0.0)
    sites -= len(settings.hold_out) + settings.hold_out_each
    is_single = int(sites * (settings.fraction + 1e-9)) < FEWEST_MASKED
    is_single |= strategy_named(settings.strategy).needs_each_update
    if settings.is_fitted_exactly:  # whatever the weights, two turns' sums differ by one site's
        is_single = sites < FEWEST_MASKED or settings.hold_out_each
    return Greeting(
        __version__,
        settings.label,
        settings.columns,
        holdout,
        settings.min_count,
        settings.part(Privacy),
        run=secrets.token_hex(16) if settings.dp_epsilon else "",
        splits_by_name=False,
        task=settings.task,
        time=settings.time,
        single_updates=is_single,
    )


def _blends_recipe(settings: Settings, sites: list[Introduction], schema: Schema) -> Recipe:
    kind = strategy_named(settings.strategy)
    momentum = settings.server_momentum
    momentum = (defaults.BLEND_MOMENTUM if momentum < 0 else momentum) * kind.has_momentum
    fewest = 1 if sites[0].origin == "partition" else settings.min_count
    held = (site.summary.validation_rows for site in sites)
    return defaults.for_a_blend(
        settings.part(Training),
        task_of(schema),
        [site.summary.training_rows for site in sites],
        sum(rows for rows in held if rows >= fewest),
        None if kind.is_sequential else momentum,
    )


def _recipe(settings: Settings, summaries: Summaries) -> Recipe:
    asked = settings.part(Training)
    kind = strategy_named(settings.strategy)
    request = asked
    rows = [summary.training_rows for summary in summaries.values()]
    if settings.dp_epsilon:
        task = TASKS[next(iter(summaries.values())).task]
        request = defaults.made_private(asked, rows, kind.is_sequential, task.CURVATURE)
    if kind.is_sequential:
        recipe = defaults.for_a_chain(request, rows)
    else:
        recipe = defaults.for_parallel(request, settings, rows, kind.has_momentum)
    if not settings.dp_epsilon:
        return recipe
    noise = whole_budget_noise(settings.part(Privacy)) * settings.dp_clip
    return defaults.with_little_noise(recipe, asked, rows, kind.is_sequential, noise)


def _schema(introductions: list[Introduction], settings: Settings) -> Schema:
    summaries = {site.name: site.summary for site in introductions}
    first = introductions[0]
    if first.origin == "file" and not (settings.classes or settings.hides("summaries")):
        check_label_spellings(summaries)
    bins = chosen_bins(settings, summaries)
    schema = merge(summaries, first.label, bins, settings.columns, settings.drop)
    schema = schema if settings.hidden else for_a_linear_model(schema, summaries)
    return task_of(TASKS[schema.task].complete(schema, summaries, settings)).with_rule(settings)
