"""The one training loop."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch

from fedapp.arrays import Array
from fedapp.learning.metrics import tally
from fedapp.learning.mlp import MLP
from fedapp.learning.private import PrivateSteps
from fedapp.learning.recipe import rate_at
from fedapp.learning.rows import Rows, chunks
from fedapp.learning.selection import Selection
from fedapp.settings import Recipe


class Optimizer:
    """SGD or Adam, as `torch.optim` defines them, on the whole flat vector at once.

    A strategy may add a constant `correction` to each gradient, and FedProx's term
    `proximal_mu / 2 * |w - start|^2` to the loss.
    """

    def __init__(
        self, model: MLP, recipe: Recipe, proximal_mu: float = 0, correction: Array | None = None
    ) -> None:
        self.weights, self.gradient = model.weights, model.gradient
        self.decay = recipe.weight_decay + proximal_mu
        self.pull = None if correction is None else torch.tensor(correction)
        if proximal_mu:
            self.pull = self.weights * -proximal_mu + (0 if self.pull is None else self.pull)
        self.is_adam, self.steps = recipe.optimizer == "adam", 0
        if self.is_adam:
            self.memory, self.state = model.adam_memory
            self.memory.fill(0)

    def step(self, rate: float) -> None:
        self.steps += 1
        if self.pull is not None:
            self.gradient.add_(self.pull)
        if self.is_adam:
            self.memory[-1] = self.steps
            # The kernel of torch.optim.Adam(fused=True), whose wrapper costs more than a step.
            torch._fused_adam_(
                [self.weights], [self.gradient], *self.state,
                lr=rate, beta1=0.9, beta2=0.999, weight_decay=self.decay, eps=1e-8,
                amsgrad=False, maximize=False,
            )  # fmt: skip
        else:
            if self.decay:
                self.gradient.add_(self.weights, alpha=self.decay)
            self.weights.add_(self.gradient, alpha=-rate)


def train(
    model: MLP,
    rows: Rows,
    recipe: Recipe,
    optimizer: Optimizer,
    cycle: int,
    rng: np.random.Generator,
    private: PrivateSteps | None = None,
) -> None:
    """One visit to a site."""
    layers, rate, longest = model.layers, rate_at(recipe, cycle), recipe.max_gradient
    for inputs, labels in (
        private.batches(rows) if private else batches(rows, recipe, layers.widths[0], rng)
    ):
        if private:
            private.backpropagate(layers, inputs, labels)
        else:
            layers.backpropagate(inputs, labels, rng)
            if longest and (length := math.sqrt(layers.gradient @ layers.gradient)) > longest:
                layers.gradient *= longest / length
        optimizer.step(rate)


def batches(
    rows: Rows, recipe: Recipe, width: int, rng: np.random.Generator
) -> Iterator[tuple[Array, Array]]:
    """Shuffled batches of even size, since a last batch of a row or two would be a wild step."""
    count = math.ceil(len(rows) / recipe.batch_size)
    ends = np.arange(count + 1) * len(rows) // count
    for _ in range(recipe.local_epochs):
        order = rng.permutation(len(rows))
        for group in chunks(count, width * math.ceil(len(rows) / count)):
            starts = ends[group.start : group.stop + 1].tolist()
            inputs = rows.inputs[chosen := order[starts[0] : starts[-1]]]
            labels = rows.labels[chosen]
            for start, end in pairwise(starts):
                batch = slice(start - starts[0], end - starts[0])
                yield inputs[batch], labels[batch]


def train_alone(
    model: MLP, training: Rows, validation: Rows, recipe: Recipe, rng: np.random.Generator
) -> Selection:
    """A whole run at one site, whose optimiser never has to start afresh."""
    optimizer, selection = Optimizer(model, recipe), Selection()
    for cycle in range(1, recipe.cycles + 1):
        train(model, training, recipe, optimizer, cycle, rng)
        score = tally(model.layers.log_probabilities(validation.inputs), validation.labels)
        selection.consider(model.layers.weights, score, recipe)
        if selection.is_finished(recipe):
            break
    model.layers.weights[:] = selection.weights
    return selection
