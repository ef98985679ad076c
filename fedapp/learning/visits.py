"""A visit: what one network does at one site in one cycle."""

from dataclasses import replace

import numpy as np

from fedapp.arrays import Array
from fedapp.learning.batches import drawn_batches, shuffled_batches
from fedapp.learning.learner import Learner
from fedapp.learning.optimizer import Stepping
from fedapp.learning.recipe import MOST_DECAY, Recipe
from fedapp.learning.rows import Rows
from fedapp.learning.training import Job, PrivateTraining

PROBE = 0  # a blend's cycle that only measures the gradients, by a short way of plain steps
PROBE_RATE = 0.05  # over the whole visit
WARMING_CYCLES = 5


def visit(
    learner: Learner,
    recipe: Recipe,
    cycle: int,
    weights: Array,
    rows: Rows,
    rng: np.random.Generator,
    stepping: Stepping,
    private: PrivateTraining | None = None,
) -> Job:
    """The recipe fills in the rate and the weight decay of `stepping`."""
    rate = recipe.rate_at(cycle)
    decay = recipe.weight_decay
    if private:
        schedule = private.schedule(len(rows))
    elif learner.member and recipe.pace:
        steps, batch_size, factor = recipe.pace.visit(len(rows), recipe.batch_size)
        schedule = drawn_batches(len(rows), steps, batch_size, rng)
        warming = min(cycle / WARMING_CYCLES, 1)
        prior = learner.member.prior / recipe.pace.rows
        rate = learner.member.rate * rate * factor * warming
        decay = max(decay, min(prior, MOST_DECAY))
        if cycle == PROBE:
            rate = PROBE_RATE / steps
            decay = 0
    else:
        schedule = shuffled_batches(len(rows), recipe.batch_size, recipe.local_epochs, rng)
    stepping = replace(stepping, rate=rate, weight_decay=decay)
    return Job(learner, weights, rows, schedule, stepping, rng, private)
