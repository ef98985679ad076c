"""Examining: a model's scores on the sites' test rows, beside those of the sites' own models."""

import numpy as np

from fedapp.arrays import Array, pack, unpack
from fedapp.federation import protocol, sums
from fedapp.federation.protocol import PLAN, RECORD, Call, Plan
from fedapp.federation.server.sums import Adder
from fedapp.learning.blend import Blend
from fedapp.learning.tasks.base import Scores, Tally
from fedapp.privacy.audit import NO_AUDIT, audit
from fedapp.runs.run import Examination
from fedapp.settings import Training


def examine(adder: Adder, blend: Blend, weights: Array, alone: Training | None) -> Examination:
    """In two sums. The first has no labels by score, and shows how fine the second may be."""
    sites, plan = adder.sites, unpack(adder.state.plan, Plan)
    task, is_noised = blend.task, plan.greeting.privacy.hides("scores")
    ways = ["federated", "alone"] if alone and not is_noised else ["federated"]

    def calls(names: list[str], request: object) -> dict[str, Call]:
        call = Call("evaluate", {PLAN: adder.state.plan, RECORD: pack(request)}, weights)
        return dict.fromkeys(names, call)

    nothing = blend.outputs(weights, np.empty((0, plan.schema.inputs), np.float32))
    no_outputs, no_targets = dict.fromkeys(ways, nothing), task.no_targets()
    like = sums.profile_sums(task, no_outputs, no_targets, NO_AUDIT)
    sites.begin(0)
    profile = adder.total(
        "profile",
        calls(list(sites.nodes), protocol.Profile(alone)),
        sums.noised_sums(Tally()) if is_noised else like,
    )
    parts = {way: sums.part_for(way, profile.sums) for way in ways}
    scores = {way: Scores(sums.tally_of(part.pop("tally"))) for way, part in parts.items()}
    if scores["federated"].tally.rows and not is_noised:
        min_count = 1 if adder.state.are_virtual else plan.greeting.min_count
        groups = {way: task.groups(part, min_count) for way, part in parts.items()}
        # Over other sites the groups could be too small, and the two sums would give one away.
        labels = adder.total_over_all(
            "labels",
            calls(list(profile.verdicts), protocol.Count(alone, groups)),
            sums.label_sums(task, no_outputs, no_targets, groups),
        )
        if labels:
            for way, part in parts.items():
                own = part | sums.part_for(way, labels.sums)
                scores[way] = Scores(scores[way].tally, groups[way], own)
    return Examination(
        scores,
        sums.verdict_of(profile.sums),
        {name: verdict for name, verdict in profile.verdicts.items() if verdict},
        audit(profile.sums.get("audit", NO_AUDIT)),
    )
