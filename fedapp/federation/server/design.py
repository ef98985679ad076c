"""Whether a study can be carried out as it is asked for. All of this is checked before training."""

from collections.abc import Collection, Sequence

from fedapp.errors import FedappError, listed, suggestion
from fedapp.federation.protocol import Introduction
from fedapp.federation.server.strategy import strategy_named
from fedapp.learning.recipe import FEWEST_VALIDATION_ROWS
from fedapp.runs.earlier import OF_THE_ENCODING, EarlierRun
from fedapp.settings import Settings
from fedapp.tables.breakdown import breakdown_by
from fedapp.tables.misfit import check_kinds
from fedapp.tables.schema import Schema
from fedapp.tables.spellings import key
from fedapp.tables.summary import Summaries


def check_design(settings: Settings, earlier: EarlierRun | None) -> None:
    if settings.hold_out_each and settings.dp_epsilon:
        raise FedappError(
            "Each turn of --hold-out-each would spend the whole epsilon again. Make a run with "
            "--hold-out for each site that the budget allows."
        )
    if not settings.hidden and settings.bins > 0:
        raise FedappError("A linear model has one coefficient for each number. Leave out --bins.")
    if not earlier:
        return
    if settings.hold_out_each:
        raise FedappError(
            "The model of --start-from may know the sites that --hold-out-each would leave out. "
            "Use one of the two."
        )
    if earlier.members and (settings.dp_epsilon or strategy_named(settings.strategy).needs_sgd):
        raise FedappError(
            f"{settings.start_from} is a blend, which neither differential privacy nor scaffold "
            "can train. Start from a run with --no-blend."
        )
    if not earlier.is_asked_for(settings):
        raise FedappError(
            f"The model of {settings.start_from} decides what is trained. Leave out the settings "
            "that ask for another network, or --start-from."
        )
    stored = earlier.model.settings
    fixed = [name for name in OF_THE_ENCODING if getattr(settings, name) != getattr(stored, name)]
    if fixed:
        raise FedappError(f"The encoding is that of --start-from. Leave out --{fixed[0]}.")


def check_offers(sites: Sequence[Introduction]) -> None:
    for what, remedy, offers in (
        ("labels", "Sites can --rename one.", [site.label for site in sites]),
        ("tasks", "Choose one with --task.", [site.summary.task for site in sites]),
        ("times", "Sites can --rename one.", [site.summary.amount for site in sites]),
    ):
        if len(set(map(key, offers))) > 1:
            where = listed(f"{o!r} at {s.name}" for o, s in zip(offers, sites, strict=True))
            raise FedappError(f"The sites offer different {what}: {where}. {remedy}")


def held_out_sites(settings: Settings, sites: Sequence[str]) -> tuple[str, ...]:
    known = {key(name): name for name in sites} | {name: name for name in sites}
    asked = {name: known.get(name) or known.get(key(name)) for name in settings.hold_out}
    if unknown := [name for name, site in asked.items() if not site]:
        hint = suggestion(unknown[0], sites)
        raise FedappError(f"The run has no site {unknown[0]!r} for --hold-out. {hint}")
    held_out = tuple(name for name in sites if name in asked.values())
    if len(sites) <= len(held_out) + settings.hold_out_each:
        raise FedappError("No site would be left to train. Hold out fewer.")
    return held_out


def check_sites(
    settings: Settings, schema: Schema, summaries: Summaries, held_out: Collection[str]
) -> None:
    """Some of them may have had no part in the schema."""
    check_kinds(summaries, schema)
    if settings.hides("scores") and (settings.by or settings.chooses_threshold):
        raise FedappError(
            "Under differential privacy, no score by subgroup or threshold leaves a site. Leave "
            "out --by, and give --threshold as a number."
        )
    for column in settings.by:
        breakdown_by(column, summaries)
    rows = sum(own.validation_rows for name, own in summaries.items() if name not in held_out)
    if settings.chooses_threshold and rows < FEWEST_VALIDATION_ROWS:
        raise FedappError(
            f"A threshold cannot be chosen on {rows} validation rows. Raise --validation-size, or "
            "give --threshold as a number."
        )
