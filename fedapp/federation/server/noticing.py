"""What a run tells its user about the data and the design, once the sites have agreed."""

from collections.abc import Iterable, Iterator

from fedapp.errors import listed
from fedapp.federation.protocol import Plan
from fedapp.federation.server.sites import Sites
from fedapp.learning.coefficients import Coefficient
from fedapp.learning.tasks import task_of
from fedapp.settings import Coordination, Settings, Training
from fedapp.tables import findings
from fedapp.tables.misfit import misfit_sites
from fedapp.tables.summary import Summaries


def notes(sites: Sites, settings: Settings, plan: Plan, are_virtual: bool) -> Iterator[str]:
    """`plan.schema` is from the summaries of the sites that train, or from a stored model."""
    schema, everyone = plan.schema, sites.summaries
    authors: Summaries = (
        {} if settings.start_from else {n: everyone[n] for n in plan.training_sites}
    )
    if authors:
        yield from findings.left_out(authors, schema, settings)
        yield from task_of(schema).findings(authors)
    else:
        yield from findings.unused_columns(everyone, schema, (*settings.drop, *settings.by))
    yield from findings.findings(authors or everyone, schema, are_virtual)
    if others := {name: own for name, own in everyone.items() if name not in authors}:
        yield from misfit_sites(others, schema)
    is_noised = settings.hides("summaries")
    if not (is_noised or (are_virtual and authors)) and (others or len(everyone) > 1):
        yield from findings.gaps(everyone, schema)
    if not sites.are_simulated:  # a simulation's files were checked when they were read
        yield from findings.idle_drops(everyone, settings.drop)
    elif not are_virtual:
        yield from findings.too_small(authors, settings.min_count)


def unused_settings(settings: Settings) -> Iterator[str]:
    if settings.boosting and settings.hides("scores"):
        yield "Pooled rows cannot be scored under differential privacy, so --boosting is skipped."
    if not settings.is_fitted_exactly:
        return
    given = settings.flat()
    usual = Settings(blend=False).flat()
    of_cycles = {*Training.annotations(), *Coordination.annotations()}
    of_cycles -= {"bins", "classes", "horizon", "baselines"}
    if idle := sorted(key for key in of_cycles if given[key] != usual[key]):
        yield f"A linear model is fitted exactly, by Newton's method, so it ignores {listed(idle)}."
    if settings.start_from:
        yield "A linear model is fitted afresh to today's rows. It keeps only the old encoding."


def unsettled_terms(terms: Iterable[Coefficient]) -> Iterator[str]:
    if unsettled := {own.term: None for own in terms if not own.is_settled}:
        yield (
            "These terms follow from others, or predict their few rows perfectly, so their "
            f"coefficients mean nothing: {listed(unsettled)}."
        )
