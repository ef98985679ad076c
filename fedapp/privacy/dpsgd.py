"""DP-SGD (Abadi et al. 2016): what the training loop does differently under `dp-epsilon`."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedapp.arrays import Array
from fedapp.learning.batches import NO_ROW, padded
from fedapp.learning.learner import Learner
from fedapp.learning.network import Trace
from fedapp.learning.recipe import Recipe
from fedapp.learning.tasks.base import Tally, Task
from fedapp.privacy.accounting import training_noise, whole_budget_noise
from fedapp.randomness import secret_generator
from fedapp.settings import Privacy

LARGEST_LOSS = 5.0  # of one test row, in a noised score


@dataclass(frozen=True)
class PrivateSteps:
    """All of it follows from public numbers: the settings, and the site's count of rows."""

    learner: Learner
    rate: float
    steps: int  # in a visit
    expected_batch: float  # or more, where a chain's site has too few rows for a whole step
    clip: float
    noise: float
    rng: np.random.Generator

    @classmethod
    def plan(cls, learner: Learner, rows: int, recipe: Recipe, privacy: Privacy) -> Self:
        per_epoch = math.ceil(rows / recipe.batch_size)
        weight = 1.0
        if recipe.pace:
            per_epoch, _, weight = recipe.pace.visit(rows, 1)
        rate = 1 / per_epoch
        steps = per_epoch * recipe.local_epochs
        noise = training_noise(privacy, rate, steps * recipe.cycles)
        return cls(
            learner, rate, steps, rows * rate / weight, privacy.dp_clip, noise, secret_generator()
        )

    def schedule(self, rows: int) -> Array:
        """Poisson sampling: each row is in each batch by a chance of its own."""
        sizes = self.rng.binomial(rows, self.rate, self.steps)
        batches = np.full((self.steps, padded(max(sizes.max(), 1))), NO_ROW, np.int32)
        for batch, size in zip(batches, sizes, strict=True):
            batch[:size] = self.rng.choice(rows, size, replace=False)
        return batches

    def __call__(self, losses: Tensor, trace: Trace, shares: Tensor, out: Tensor) -> None:
        """One network's clipped and noised gradient.

        In a linear layer, a row's gradient is the outer product of the layer's input and of the
        error that autograd finds at its output. So its length needs no such product, and the
        sum is made of the very numbers that were measured.
        """
        inputs, outputs = zip(*trace, strict=True)
        errors = torch.autograd.grad(losses.sum(), outputs)
        shapes = list(self.learner.architecture.shapes.values())[::2]
        layers = [
            # A unit that feeds several outputs has the sum of their errors.
            (
                value[0].detach(),
                error[0] if units == error.shape[1] else error[0].sum(0, True),
                error[0],
            )
            for value, error, (units, _) in zip(inputs, errors, shapes, strict=True)
        ]
        squares = sum(_squares(v) * _squares(unit) + _squares(bias) for v, unit, bias in layers)
        assert isinstance(squares, Tensor)
        # Weights from the server could make one row overflow, and so stand out from any noise.
        is_used = squares.isfinite() & (shares[0, 0] > 0)
        # Were all rows cut to one length, a badly predicted row would count for no more than a
        # good one, and the model would grow far too sure. So a row's limit follows its error.
        largest = self.learner.task.largest_error(self.learner.architecture.network)
        error = _squares(errors[-1][0]).sqrt() / largest
        limit = self.clip * error.clamp(max=1)
        shrink = (limit / squares.sqrt()).clamp(max=1).where(is_used & (squares > 0), 0)
        parts = []
        for value, unit, bias in layers:
            parts.append((_shrunk(unit, shrink) @ value.nan_to_num(0, 0, 0).T).flatten())
            parts.append(_shrunk(bias, shrink).sum(1))
        size = self.learner.architecture.size
        noise = torch.from_numpy(self.rng.standard_normal(size, np.float32))
        out[0, size:] = 0
        torch.add(torch.cat(parts), noise, alpha=self.noise * self.clip, out=out[0, :size])
        out /= self.expected_batch


def _squares(columns: Tensor) -> Tensor:
    """In double precision, where the square of no float32 underflows or overflows."""
    return columns.double().square_().sum(0)


def _shrunk(errors: Tensor, shrink: Tensor) -> Tensor:
    """Without values so small that rounding them to float32 could double them."""
    exact = errors.nan_to_num(0, 0, 0) * shrink
    return torch.nn.functional.hardshrink(exact, torch.finfo(torch.float32).tiny).float()


def noised_tally(task: Task, outputs: Tensor, targets: Array, rows: int, privacy: Privacy) -> Tally:
    """`rows` is the public count of test rows. Each adds at most 1 to either of two sums."""
    ranges = np.array([task.GAUGE_RANGE, LARGEST_LOSS])
    values = np.column_stack(
        [task.gauge(outputs.numpy(), targets), task.row_losses(outputs, targets)]
    )
    sums = np.clip(np.nan_to_num(values / ranges, nan=1), -1, 1).sum(axis=0)
    sums += secret_generator().normal(0, math.sqrt(2) * whole_budget_noise(privacy), 2)
    return Tally(rows, *(np.clip(sums, 0, rows) * ranges).tolist())
