"""DP-SGD (Abadi et al. 2016): what the training loop does differently under `dp-epsilon`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedapp.arrays import Array
from fedapp.learning.accounting import training_noise, whole_budget_noise
from fedapp.learning.layers import Layers
from fedapp.learning.metrics import Tally
from fedapp.learning.rows import Rows
from fedapp.randomness import secret_generator
from fedapp.settings import Privacy, Recipe

LARGEST_LOSS = 5.0  # of one test row, in a noised score


@dataclass(frozen=True)
class PrivateSteps:
    """All of it follows from public numbers: the settings, and the site's count of rows."""

    rate: float
    steps: int  # in a visit
    expected_batch: float
    clip: float
    noise: float
    rng: np.random.Generator

    @classmethod
    def plan(cls, rows: int, recipe: Recipe, privacy: Privacy) -> Self:
        per_epoch = math.ceil(rows / recipe.batch_size)
        steps = per_epoch * recipe.local_epochs
        noise = training_noise(privacy, 1 / per_epoch, steps * recipe.cycles)
        return cls(
            1 / per_epoch, steps, rows / per_epoch, privacy.dp_clip, noise, secret_generator()
        )

    def batches(self, rows: Rows) -> Iterator[tuple[Array, Array]]:
        """Poisson sampling: each row is in each batch by a chance of its own."""
        for _ in range(self.steps):
            chosen = self.rng.choice(
                len(rows), self.rng.binomial(len(rows), self.rate), replace=False
            )
            yield rows.inputs[chosen], rows.labels[chosen]

    def backpropagate(self, layers: Layers, inputs: Array, labels: Array) -> None:
        """A row's gradient in a layer is an outer product, so its length needs no such product."""
        values, errors = layers.errors(inputs, labels, self.rng, 1.0)
        # In float64, where the square of no float32 underflows or overflows.
        squares = sum(
            (_squares(value) + 1) * _squares(error)
            for value, error in zip(values, errors, strict=True)
        )
        shrink = np.minimum(1, self.clip / (np.sqrt(squares) + 1e-30))[:, None]
        # Weights from the server could make one row overflow, and so stand out from any noise.
        if not (is_sound := np.isfinite(squares)).all():
            values, errors = ([part[is_sound] for part in parts] for parts in (values, errors))
            shrink = shrink[is_sound]
        layers.sum_gradients(values, [_no_larger(error * shrink) for error in errors])
        layers.gradient += (
            self.noise * self.clip * self.rng.standard_normal(layers.gradient.size, np.float32)
        )
        layers.gradient /= self.expected_batch


def _squares(rows: Array) -> Array:
    squares: Array = np.square(rows, dtype=float).sum(axis=1)
    return squares


def _no_larger(values: Array) -> Array:
    """As float32, without those so small that rounding could double them."""
    return np.where(np.abs(values) < np.finfo("f").tiny, 0, values).astype(np.float32)


def noised_tally(log_probabilities: Array, labels: Array, rows: int, privacy: Privacy) -> Tally:
    """`rows` is the public count of test rows. Each adds at most 1 to either of two sums."""
    losses = np.fmin(-log_probabilities[np.arange(len(labels)), labels] / LARGEST_LOSS, 1)
    sums = np.array([(log_probabilities.argmax(axis=1) == labels).sum(), losses.sum()])
    sums += secret_generator().normal(0, math.sqrt(2) * whole_budget_noise(privacy), 2)
    correct, loss = np.clip(sums, 0, rows).tolist()
    return Tally(rows, round(correct), loss * LARGEST_LOSS)
