"""The one training loop. It takes any number of networks, each with rows of its own."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fedapp.arrays import Array
from fedapp.learning.batches import Batch, padded, stacked_batches
from fedapp.learning.cores import cores, spread
from fedapp.learning.learner import Learner
from fedapp.learning.network import MLP, Trace
from fedapp.learning.optimizer import Optimizer, Stepping
from fedapp.learning.recipe import Recipe
from fedapp.learning.rows import Rows

# A stack's weights and activations. Smaller ones are not worth a thread, and larger ones fall out
# of the cache.
SMALLEST_STACK, LARGEST_STACK = 150_000, 700_000


class Gradients(Protocol):
    """Another way from the rows' losses to a step's gradient, as differential privacy needs."""

    def __call__(self, losses: Tensor, trace: Trace, shares: Tensor, out: Tensor) -> None: ...


@dataclass(frozen=True)
class Job:
    """One network's visit to one site's rows."""

    weights: Array
    rows: Rows
    schedule: Array  # the rows of each step
    stepping: Stepping
    rng: np.random.Generator  # for dropout
    private: Gradients | None = None


@dataclass(frozen=True)
class Trained:
    weights: Array
    memory: Tensor


def train(learner: Learner, recipe: Recipe, jobs: Sequence[Job]) -> Iterator[tuple[int, Trained]]:
    """Each job's position and result, in any order. No bit depends on which are stacked."""

    def work(stack: list[int]) -> list[Trained]:
        return _train_stack(learner, recipe, [jobs[index] for index in stack])

    stacks = _stacks(learner, recipe, jobs)
    for stack, results in zip(stacks, spread(work, stacks), strict=True):
        yield from zip(stack, results, strict=True)


def _stacks(learner: Learner, recipe: Recipe, jobs: Sequence[Job]) -> list[list[int]]:
    """Jobs with batches of one shape go together, the longest first."""
    alike = defaultdict(list)
    for index in sorted(range(len(jobs)), key=lambda index: -len(jobs[index].schedule)):
        job = jobs[index]
        adams = (job.stepping.rate, job.stepping.steps_before) if recipe.optimizer == "adam" else ()
        alike[job.schedule.shape[1], adams, job.private and index].append(index)
    stacks = []
    for (places, *_), members in alike.items():
        cells = learner.architecture.size + places * learner.architecture.width
        cells *= len(members)
        count = max(math.ceil(cells / LARGEST_STACK), min(cores(), cells // SMALLEST_STACK))
        count = min(count + -count % cores() * (count > 1), len(members))  # so that none idles
        count = count if count == len(members) or learner.can_stack(places) else len(members)
        stacks += [members[first::count] for first in range(count)]
    return stacks


def _train_stack(learner: Learner, recipe: Recipe, jobs: Sequence[Job]) -> list[Trained]:
    architecture, private = learner.architecture, jobs[0].private
    weights = torch.empty(len(jobs), padded(architecture.size))
    weights[:, architecture.size :] = 0
    flat = weights.numpy()[:, : architecture.size]
    for row, job in zip(flat, jobs, strict=True):
        row[:] = job.weights
    optimizer = Optimizer(recipe.optimizer, weights, [job.stepping for job in jobs])
    rows, schedules = [job.rows for job in jobs], [job.schedule for job in jobs]
    networks = 0
    for batch in stacked_batches(rows, schedules, architecture.inputs):
        if networks != len(batch.inputs):
            networks = len(batch.inputs)
            model = MLP(architecture, weights[:networks])
            parameters = list(model.parameters())
            gradients = torch.empty_like(weights[:networks])
            step = optimizer.stepper(gradients)
            padding = torch.zeros(networks, weights.shape[1] - architecture.size)
        trace: Trace | None = [] if private else None
        outputs = model.stacked(batch.inputs, _dropout(learner, jobs, batch), trace)
        losses = learner.task.loss(outputs, batch.targets)
        if private and trace:
            private(losses, trace, batch.shares, gradients)
        else:
            parts = torch.autograd.grad((losses * batch.shares).sum(), parameters)
            torch.cat([*(part.flatten(1) for part in parts), padding], 1, out=gradients)
            _shorten(gradients, recipe.max_gradient)
        step()
    return list(map(Trained, flat, optimizer.memory.unbind(1)))


def _shorten(gradients: Tensor, longest: float) -> None:
    if longest:
        lengths = torch.linalg.vector_norm(gradients, dim=1, keepdim=True)
        gradients.div_(lengths.div_(longest).clamp_(min=1))


def _dropout(learner: Learner, jobs: Sequence[Job], batch: Batch) -> Sequence[Tensor]:
    """For each hidden layer, the factor on each unit and row. Each job draws its own."""
    network, (networks, _, places) = learner.architecture.network, batch.inputs.shape
    if not network.dropout:
        return ()
    words = sum(network.hidden) * places // 4  # each is four draws of 16 bits
    draws = np.stack([job.rng.bit_generator.random_raw(words) for job in jobs[:networks]])
    is_kept = draws.view(np.uint16) >= round(network.dropout * 65535)
    factors = torch.from_numpy(is_kept * np.float32(1 / (1 - network.dropout)))
    return torch.split(factors.view(networks, -1, places), list(network.hidden), 1)
