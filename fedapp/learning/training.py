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
from fedapp.learning.optimizer import Moments, Optimizer, Stepping
from fedapp.learning.recipe import Recipe
from fedapp.learning.rows import Rows
from fedapp.settings import Network

# A stack's weights, and its activations with their gradients. Smaller ones are not worth a thread,
# and larger ones fall out of the cache.
SMALLEST_STACK, LARGEST_STACK = 200_000, 700_000


class PrivateTraining(Protocol):
    """Differential privacy's own batches, and its way from the rows' losses to a gradient."""

    def schedule(self, rows: int) -> Array: ...

    def __call__(self, losses: Tensor, trace: Trace, shares: Tensor, out: Tensor) -> None: ...


@dataclass(frozen=True)
class Job:
    """One network's visit to one site's rows."""

    learner: Learner
    weights: Array
    rows: Rows
    schedule: Array  # the rows of each step
    stepping: Stepping
    rng: np.random.Generator  # for dropout
    private: PrivateTraining | None = None


@dataclass(frozen=True)
class Trained:
    weights: Array
    moments: Moments | None = None  # Adam's
    squares: Array | None = None  # a member's mean squared gradients


def train(recipe: Recipe, jobs: Sequence[Job]) -> Iterator[tuple[int, Trained]]:
    """Each job's position and result, in any order. No bit depends on which are stacked."""

    def work(stack: list[int]) -> list[Trained]:
        return _train_stack(recipe, [jobs[index] for index in stack])

    stacks = _stacks(recipe, jobs)
    for stack, results in zip(stacks, spread(work, stacks), strict=True):
        yield from zip(stack, results, strict=True)


def _stacks(recipe: Recipe, jobs: Sequence[Job]) -> list[list[int]]:
    """Jobs with networks and batches of one shape go together, the longest first."""
    alike = defaultdict(list)
    for index in sorted(range(len(jobs)), key=lambda index: -len(jobs[index].schedule)):
        job = jobs[index]
        is_plain = recipe.optimizer == "sgd" and not job.learner.member
        pace = () if is_plain else (job.stepping.rate, job.stepping.steps_before)
        alike[id(job.learner), job.schedule.shape[1], pace, job.private and index].append(index)
    stacks = []
    for group in alike.values():
        learner = jobs[group[0]].learner
        places = jobs[group[0]].schedule.shape[1]
        cells = learner.architecture.size + 2 * places * learner.architecture.width
        cells *= len(group)
        idle_cores = 1 if learner.member else cores()  # the other members take the others
        count = max(math.ceil(cells / LARGEST_STACK), min(idle_cores, cells // SMALLEST_STACK))
        count = min(count + -count % idle_cores * (count > 1), len(group))
        count = count if count == len(group) or learner.can_stack(places) else len(group)
        stacks += [group[first::count] for first in range(count)]
    return sorted(stacks, key=lambda stack: -len(stack) * jobs[stack[0]].learner.architecture.size)


def _train_stack(recipe: Recipe, jobs: Sequence[Job]) -> list[Trained]:
    learner, private = jobs[0].learner, jobs[0].private
    architecture, member = learner.architecture, learner.member
    weights = torch.empty(len(jobs), padded(architecture.size))
    weights[:, architecture.size :] = 0
    flat = weights.numpy()[:, : architecture.size]
    for row, job in zip(flat, jobs, strict=True):
        row[:] = job.weights
    optimizer = Optimizer(learner, recipe.optimizer, weights, [job.stepping for job in jobs])
    rows, schedules = [job.rows for job in jobs], [job.schedule for job in jobs]
    networks = 0
    for batch in stacked_batches(rows, schedules, architecture.inputs):
        if networks != len(batch.inputs):
            networks = len(batch.inputs)
            model = MLP(architecture, weights[:networks])
            gradients = torch.empty_like(weights[:networks])
            step = optimizer.stepper(gradients)
            padding = torch.zeros(networks, weights.shape[1] - architecture.size)
        trace: Trace | None = [] if private else None
        if member and member.input_dropout:  # the batch is this stack's own copy
            cells = batch.inputs.mT
            cells *= _kept(jobs[:networks], cells.shape[1:], member.input_dropout)
        outputs = model.stacked(batch.inputs, _dropout(architecture.network, jobs, batch), trace)
        losses = learner.task.loss(outputs, batch.targets)
        if member and member.output_decay:
            losses = losses.add(outputs.square().mean(1, keepdim=True), alpha=member.output_decay)
        if private and trace:
            private(losses, trace, batch.shares, gradients)
        else:
            # Passing the shares as `grad_outputs` would make torch import SymPy.
            parts = torch.autograd.grad((losses * batch.shares).sum(), model.ordered_parameters)
            torch.cat([*(part.flatten(1) for part in parts), padding], 1, out=gradients)
            _shorten(gradients, recipe.max_gradient)
        step()
    return [_result(optimizer, network, job, flat[network]) for network, job in enumerate(jobs)]


def _result(optimizer: Optimizer, network: int, job: Job, weights: Array) -> Trained:
    moments = None
    squares = None
    steps = len(job.schedule)
    if optimizer.moments is not None:
        moments = Moments(optimizer.moments[:, network], job.stepping.steps_before + steps)
    if optimizer.scaled:
        squares = optimizer.scaled.finish(network, weights, steps)
    return Trained(weights, moments, squares)


def _shorten(gradients: Tensor, longest: float) -> None:
    if longest:
        lengths = torch.linalg.vector_norm(gradients, dim=1, keepdim=True)
        if any(length > longest for (length,) in lengths.tolist()):
            gradients.div_(lengths.div_(longest).clamp_(min=1))


def _dropout(network: Network, jobs: Sequence[Job], batch: Batch) -> Sequence[Tensor]:
    """For each hidden layer, the factor on each unit and row."""
    if not network.dropout:
        return ()
    networks, _, places = batch.inputs.shape
    factors = _kept(jobs[:networks], (sum(network.hidden), places), network.dropout)
    return torch.split(factors, list(network.hidden), 1)


def _kept(jobs: Sequence[Job], shape: Sequence[int], dropout: float) -> Tensor:
    """Dropout's factors, as [jobs, *shape]. Each job draws its own."""
    words = math.prod(shape) // 4  # each is four draws of 16 bits
    draws = np.stack([job.rng.bit_generator.random_raw(words) for job in jobs])
    is_kept = draws.view(np.uint16) >= round(dropout * 65535)
    return torch.from_numpy(is_kept * np.float32(1 / (1 - dropout))).view(len(jobs), *shape)
