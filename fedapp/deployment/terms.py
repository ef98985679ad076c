"""What a real site requires of a run. Each failure is a refusal that may leave the site."""

from fedapp.errors import RefusalError, listed
from fedapp.federation.protocol import FEWEST_MASKED, Greeting
from fedapp.settings import Privacy, SiteSettings
from fedapp.tables.spellings import key
from fedapp.tables.table import Table


def check_request(greeting: Greeting, own: SiteSettings) -> None:
    for what, asked, offered in (
        ("label", greeting.label, own.label),
        ("task", greeting.task, own.task),
        ("time", greeting.time, own.time),
    ):
        if asked and offered and key(asked) != key(offered):
            raise RefusalError(f"It offers the {what} {offered!r}, and not {asked!r}.")
    if greeting.min_count < own.min_count:
        raise RefusalError(f"It requires --min-count {own.min_count} or more.")
    if greeting.single_updates:
        check_hidden(greeting.privacy, own, sites=1)


def check_holdout(greeting: Greeting, own: SiteSettings) -> None:
    """The site owns its split. Two summaries or sums over rows that differ by one would give that
    row away, so a run can only leave out the validation rows as a whole."""
    asked, privacy = greeting.holdout, greeting.privacy
    if privacy.dp_epsilon and not privacy.dp_public:
        return
    is_own = (asked.test_size, asked.split_seed) == (own.test_size, own.split_seed)
    if greeting.splits_by_name or not (
        is_own and asked.validation_size in (0, own.validation_size)
    ):
        raise RefusalError(
            f"It holds out its rows by --test-size {own.test_size:g}, --validation-size "
            f"{own.validation_size:g} and --split-seed {own.split_seed}. Use those, or agree on "
            "others for the sites to restart with."
        )


def check_columns(greeting: Greeting, own: SiteSettings, table: Table) -> None:
    """`table` is the file as the site itself reads it."""
    offered = {key(name) for name in (*table.number_names, *table.texts, *table.empty, own.label)}
    withheld = set(map(key, table.headers)) - offered
    if asked := [name for name in greeting.columns if key(name) in withheld]:
        raise RefusalError(f"It does not offer {listed(map(repr, asked))}. Change --columns.")
    if greeting.time and key(greeting.time) not in map(key, table.number_names):
        raise RefusalError(f"It offers no column of numbers {greeting.time!r}. Change --time.")


def check_rows(greeting: Greeting, asked: Table, offered: Table) -> None:
    """Rows without a time are left out, and the split of the others would then move."""
    is_other_outcome = (asked.task, asked.amount) != (offered.task, offered.amount)
    if is_other_outcome and asked.rows != offered.rows and not greeting.privacy.dp_epsilon:
        raise RefusalError(
            "This task would use other rows than its own does. It can restart with the run's "
            "--task and --time."
        )


def check_hidden(privacy: Privacy, own: SiteSettings, sites: int) -> None:
    """For a reply that goes into a masked sum of so many sites."""
    if sites >= FEWEST_MASKED:
        return
    if own.require_secure_aggregation:
        raise RefusalError(
            f"It requires --secure-aggregation: a sum of at least {FEWEST_MASKED} sites."
        )
    if not (own.allow_single_updates or (privacy.dp_epsilon and not privacy.dp_public)):
        raise RefusalError(
            f"The run would show this site's own update, outside a sum of {FEWEST_MASKED} or more "
            "sites. From that, a coordinator can rebuild whole rows and read their labels. Use a "
            "strategy such as fedavgm with enough sites, or --dp-epsilon. If the site accepts "
            "the risk, it can restart with --allow-single-updates."
        )


def check_budget(privacy: Privacy, own: SiteSettings, spent: float) -> None:
    if not own.max_epsilon:
        return
    left = max(own.max_epsilon - spent, 0)
    if not 0 < privacy.dp_epsilon <= left + 1e-9:
        raise RefusalError(f"It requires --dp-epsilon, and has {left:.3g} of its budget left.")
    if privacy.dp_public or privacy.dp_delta > own.max_delta:
        raise RefusalError(f"It requires --dp-delta {own.max_delta:g} or less, and no --dp-public.")
