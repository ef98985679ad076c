"""The baselines: whole runs on one site's rows, whose optimiser never has to start afresh."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fedapp.arrays import Array
from fedapp.learning.batches import shuffled_batches
from fedapp.learning.learner import Learner
from fedapp.learning.optimizer import Stepping
from fedapp.learning.recipe import for_one_site
from fedapp.learning.rows import Rows
from fedapp.learning.selection import Selection, run_cycles
from fedapp.learning.tasks.base import Tally
from fedapp.learning.training import Job, train
from fedapp.settings import Training


@dataclass(frozen=True)
class OwnRows:
    training: Rows
    validation: Rows
    rng: np.random.Generator


def train_alone(
    learner: Learner, request: Training, start: Array, sites: Sequence[OwnRows]
) -> list[Selection]:
    recipes = [for_one_site(request, len(site.training)) for site in sites]
    selections = [Selection() for _ in sites]
    weights = [start] * len(sites)
    memories: list[Tensor | None] = [None] * len(sites)

    def job(index: int) -> Job:
        site, recipe, done = sites[index], recipes[index], len(selections[index].history)
        rows = len(site.training)
        schedule = shuffled_batches(rows, recipe.batch_size, recipe.local_epochs, site.rng)
        stepping = Stepping(
            recipe.rate_at(done + 1),
            recipe.weight_decay,
            memory=memories[index],
            steps_before=done * len(schedule),
        )
        return Job(weights[index], site.training, schedule, stepping, site.rng)

    def advance(unfinished: list[int]) -> Iterator[tuple[int, Array, Tally]]:
        for position, trained in train(learner, recipes[0], [job(i) for i in unfinished]):
            index = unfinished[position]
            weights[index], memories[index] = trained.weights, trained.memory
        current = [weights[index] for index in unfinished]
        scores = learner.tallies(current, [sites[index].validation for index in unfinished])
        return zip(unfinished, current, scores, strict=True)

    run_cycles(advance, selections, recipes)
    return selections
