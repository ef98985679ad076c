"""Training and validating for many sites at once, in stacks."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedapp.arrays import Array
from fedapp.federation import protocol, sums
from fedapp.federation.protocol import SQUARES, Call
from fedapp.federation.site.work import Work
from fedapp.learning.blend import Blend
from fedapp.learning.cores import spread
from fedapp.learning.optimizer import Stepping
from fedapp.learning.scaling import inverse_scales
from fedapp.learning.tasks.base import Tally
from fedapp.learning.training import Trained, train
from fedapp.learning.validating import tallies
from fedapp.privacy import rounding


def train_together(
    works: Sequence[Work], calls: Sequence[Call], request: protocol.Train | protocol.Visit
) -> Iterator[tuple[int, Array, int]]:
    """Each site's position, update and steps, as soon as all of its networks are trained."""
    for span in works[0].opened.blend.at_a_time(len(works)) if works else ():
        blend = works[0].opened.blend
        networks = request.networks
        distinct = {id(call): call for call in calls[span]}
        asked = {key: _steppings(blend, call.config) for key, call in distinct.items()}
        jobs = [
            work.job(network, call.weights, request.cycle, asked[id(call)][network])
            for work, call in zip(works[span], calls[span], strict=True)
            for network in networks
        ]
        waiting: dict[int, dict[int, Trained]] = defaultdict(dict)
        for position, trained in train(works[0].plan.recipe, jobs):
            site = span.start + position // len(networks)
            waiting[site][position] = trained
            if len(waiting[site]) == len(networks):
                update = sums.update_of([own for _, own in sorted(waiting.pop(site).items())])
                yield site, update, len(jobs[position].schedule)


def validate_together(
    works: Sequence[Work], weights: Array, networks: protocol.Networks
) -> list[list[Tally]]:
    """For each site, a tally for each network."""
    blend = works[0].opened.blend
    rows = [work.scorable(work.validation) for work in works]

    def scored(network: int) -> list[Tally]:
        return tallies(blend.learners[network], [weights[blend.spans[network]]] * len(works), rows)

    by_network = list(spread(scored, networks))
    return [
        [rounding.for_a_sum(tally, blend.task, work.min_count) for tally in own]
        for work, *own in zip(works, *by_network, strict=True)
    ]


def _steppings(blend: Blend, config: Mapping[str, Any]) -> list[Stepping]:
    """What the server and its strategy ask of each network's steps."""

    def parts(key: str) -> list[Array | None]:
        if not isinstance(packed := config.get(key), bytes):
            return [None] * len(blend.spans)
        return [np.frombuffer(packed, np.float32)[span] for span in blend.spans]

    return [
        Stepping(
            proximal_mu=float(config.get("proximal_mu", 0)),
            correction=correction,
            inverse_scales=None if squares is None else inverse_scales(squares),
        )
        for correction, squares in zip(parts("correction"), parts(SQUARES), strict=True)
    ]
