"""Examining: a model's scores on the sites' test rows, beside those of the sites' own models."""

from dataclasses import replace

import numpy as np

from fedapp.arrays import Array, unpack
from fedapp.federation import protocol, sums
from fedapp.federation.protocol import Reply, Rivals, Verdict
from fedapp.federation.server import checks
from fedapp.federation.server.panel import Panel
from fedapp.learning import adaptation, importance
from fedapp.learning.estimates import Estimate
from fedapp.learning.tasks.base import Scores, Sums, Tally
from fedapp.privacy.audit import NO_AUDIT, audit
from fedapp.randomness import generator
from fedapp.runs.examination import Examination
from fedapp.settings import Settings
from fedapp.tables.breakdown import REST, Breakdown, breakdown_by

MOST_SHUFFLED_COLUMNS = 100  # unless a user asks for more


def examine(
    panel: Panel, weights: Array, settings: Settings, rivals: Rivals, is_final: bool
) -> Examination:
    """In two sums. The first has no labels by score, and shows how fine the second may be."""
    task = panel.task
    is_noised = settings.hides("scores")
    no_outputs = dict.fromkeys(rivals.ways, panel.no_outputs(weights))
    like = sums.profile_sums(task, no_outputs, task.no_targets(), NO_AUDIT)
    like = sums.noised_sums(Tally()) if is_noised else like
    profile = panel.total("profile", protocol.Profile(rivals, is_final), weights, like)
    overall = sums.verdict_of(profile.sums)
    examination = Examination(
        {way: Scores(tally) for way, tally in overall.tallies.items()},
        overall,
        {name: verdict for name, verdict in profile.verdicts.items() if verdict},
        audit(profile.sums.get("audit", NO_AUDIT)),
        prior=rivals.prior,
    )
    if is_noised or not overall.federated.rows:
        return examination
    profiles = {way: _untallied(way, profile.sums) for way in overall.tallies}
    groups = {way: task.groups(own, panel.min_count) for way, own in profiles.items() if own}
    like = sums.label_sums(task, no_outputs, task.no_targets(), groups)
    request = protocol.Count(Rivals(rivals.alone), groups)
    if not (labels := panel.total_over(profile, "labels", request, weights, like)):
        return examination
    for way, own in groups.items():
        both = profiles[way] | sums.part_for(way, labels.sums)
        examination.scores[way] = Scores(overall.tallies[way], own, both)
    breakdowns = (breakdown_by(column, panel.adder.sites.summaries) for column in settings.by)
    return replace(
        examination,
        subgroups={by.column: _subgroup_scores(panel, weights, by) for by in breakdowns},
        importance=_importance(panel, weights, settings, overall.federated.rows),
    )


def examine_elsewhere(panel: Panel, weights: Array, settings: Settings) -> Examination:
    """Each site judges the model for itself. Where they may, the sites also add up their rows."""
    verdicts = judgements(panel, weights)
    if verdicts and panel.adder.may_add_up(verdicts) and not settings.hides("scores"):
        together = examine(replace(panel, names=list(verdicts)), weights, settings, Rivals(), False)
        return replace(together, verdicts=verdicts)
    parts = [sums.tally_numbers(own.federated) for own in verdicts.values()]
    tally = sums.tally_of(sum(parts, np.zeros(3)))
    stated = next(iter(verdicts.values())).measures if len(verdicts) == 1 else {}
    scores = {"federated": Scores(tally, stated=stated)}
    return Examination(scores, Verdict({"federated": tally}), verdicts)


def judgements(panel: Panel, weights: Array) -> dict[str, Verdict]:
    sites = panel.adder.sites

    def read(name: str, reply: Reply) -> Verdict:
        verdict = unpack(reply.record, Verdict)
        checks.check_verdict(verdict, sites.summaries[name])
        return verdict

    present = [name for name in sites.present() if name in panel.names]
    return sites.ask(dict.fromkeys(present, panel.call(protocol.Judge(), weights)), read)


def offsets_prior(panel: Panel, weights: Array) -> float:
    """How much the sites' own offsets vary."""
    like = adaptation.scatter_sums(panel.task, panel.no_outputs(weights), panel.task.no_targets())
    total = panel.total("scatter", protocol.Scatter(), weights, like)
    return adaptation.prior_variance(panel.task, total.sums)


def validation_scores(panel: Panel, weights: Array) -> Scores:
    return _subgroup_scores(panel, weights, None).get(REST, Scores(Tally()))


def _subgroup_scores(panel: Panel, weights: Array, by: Breakdown | None) -> dict[str, Scores]:
    """Without a breakdown, of the validation rows."""
    task = panel.task
    names = [*(by.names if by else ()), REST]
    quantity = f"by {by and by.column}"
    outputs = panel.no_outputs(weights)
    nobody = np.arange(0)
    like = sums.subgroup_profiles(task, outputs, nobody, len(names))
    first = panel.total(f"profile {quantity}", protocol.ProfileEach(by), weights, like)
    rows = first.sums["rows"]
    counted_with = _joined(rows, sums.FEWEST_MEASURED * panel.min_count)
    profiles: dict[int, Sums] = {}
    for index in np.flatnonzero(rows).tolist():
        total = profiles.setdefault(counted_with[index], {})
        total |= {k: v + total.get(k, 0) for k, v in sums.part_for(index, first.sums).items()}
    groups = {index: task.groups(profiles[index], panel.min_count) for index in sorted(profiles)}
    like = sums.subgroup_sums(task, outputs, task.no_targets(), nobody, groups)
    request = protocol.CountEach(by, counted_with, groups)
    if not (
        groups and (labels := panel.total_over(first, f"labels {quantity}", request, weights, like))
    ):
        return {}
    return {
        names[index]: Scores(
            sums.tally_of(labels.sums[f"{index}/tally"]),
            own,
            profiles[index] | _untallied(index, labels.sums),
        )
        for index, own in groups.items()
    }


def _joined(rows: Array, fewest: int) -> list[int]:
    """Small subgroups count with the last one or, if that stays small, with the largest. Left
    out, they could be worked out from the whole.

    >>> _joined(np.array([50, 15, 90, 8]), 20), _joined(np.array([50, 3, 90, 8]), 20)
    ([0, 3, 2, 3], [0, 2, 2, 2])
    """
    is_small = np.r_[rows[:-1] < fewest, True]
    rest = len(rows) - 1 if rows[is_small].sum() >= fewest else rows.argmax()
    joined: list[int] = np.where(is_small, rest, np.arange(len(rows))).tolist()
    return joined


def _importance(panel: Panel, weights: Array, settings: Settings, rows: int) -> dict[str, Estimate]:
    schema = panel.plan.schema
    is_wide = len(schema.kinds) > MOST_SHUFFLED_COLUMNS
    if settings.importance == "never" or (settings.importance == "auto" and is_wide):
        return {}
    like = importance.shuffle_sums(panel.blend, weights, panel.no_rows, 1, generator(0))
    total = panel.total("shuffles", protocol.Shuffle(importance.ROWS / rows), weights, like)
    return importance.importances(schema, total.sums)


def _untallied(way: str | int, total: Sums) -> Sums:
    return {key: own for key, own in sums.part_for(way, total).items() if key != "tally"}
