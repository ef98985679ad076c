"""The network's arithmetic, on views of one flat vector of weights.

A batch of table rows is so small that calls cost more than sums, and a NumPy call costs a
fraction of autograd's. The tests hold these gradients to autograd's.
"""

from itertools import pairwise
from typing import Any

import numpy as np

from fedapp.arrays import Array
from fedapp.errors import FedappError
from fedapp.learning.rows import Inputs, chunks
from fedapp.settings import Network

MAX_WEIGHTS = 100_000_000
# One output unit z stands for the logits (0, gain * z), as (tanh z + 1) / 2 equals sigmoid 2z.
GAINS = {"softmax": 0.0, "sigmoid": 1.0, "tanh": 2.0}


class Layers:
    def __init__(self, inputs: int, classes: int, network: Network) -> None:
        self.network, self.classes, self.gain = network, classes, GAINS[network.output]
        if self.gain and classes != 2:
            raise FedappError(
                f"A {network.output} output needs two classes, not {classes}. Use --output softmax."
            )
        self.widths = (inputs, *network.hidden, 1 if self.gain else classes)
        size = sum((before + 1) * after for before, after in pairwise(self.widths))
        if size > MAX_WEIGHTS:
            raise FedappError(f"The network has over {MAX_WEIGHTS:,} weights. Lower --hidden.")
        self.weights, self.gradient = np.zeros((2, size), np.float32)
        self.parameters, self._gradients = self._views(self.weights), self._views(self.gradient)
        self._is_tanh = network.activation == "tanh"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy's views must point into its own vector."""
        return Layers, (self.widths[0], self.classes, self.network), self.weights

    def __setstate__(self, weights: Array) -> None:
        self.weights[:] = weights

    def _views(self, flat: Array) -> list[tuple[Array, Array]]:
        views = []
        for before, after in pairwise(self.widths):
            matrix, bias, flat = np.split(flat, [before * after, (before + 1) * after])
            views.append((matrix.reshape(after, before), bias))
        return views

    def named(self) -> dict[str, Array]:
        """The weights under the names of the torch module's `state_dict`."""
        return {
            f"linears.{index}.{part}": view
            for index, pair in enumerate(self.parameters)
            for part, view in zip(("weight", "bias"), pair, strict=True)
        }

    def initialise(self, rng: np.random.Generator) -> None:
        """As `torch.nn.Linear` draws them, but with less that stays in the model as noise: the
        first layer is smaller over many inputs, and no two classes start out alike."""
        for index, (matrix, bias) in enumerate(self.parameters):
            inputs = matrix.shape[1]
            bound = min(inputs**-0.5, 4 / inputs) if index == 0 else inputs**-0.5
            matrix[:] = rng.uniform(-bound, bound, matrix.shape)
            bias[:] = rng.uniform(-bound, bound, bias.shape)
        left, _, right = np.linalg.svd(matrix.astype(float), full_matrices=False)
        matrix[:] = 0.6 * left @ right

    def log_probabilities(self, inputs: Inputs, rows: Array | None = None) -> Array:
        result = np.zeros((len(inputs if rows is None else rows), self.classes))
        for chunk in chunks(len(result), max(self.widths)):
            outputs = self._forward(inputs[chunk if rows is None else rows[chunk]])[0].pop()
            result[chunk, -self.widths[-1] :] = outputs * (self.gain or 1)
        result -= result.max(axis=1, keepdims=True)
        result -= np.log(np.exp(result).sum(axis=1, keepdims=True))
        return result

    def backpropagate(self, inputs: Array, labels: Array, rng: np.random.Generator) -> None:
        """Leave the gradient of the batch's mean cross-entropy in `gradient`."""
        values, errors = self.errors(inputs, labels, rng, 1 / len(labels))
        self.sum_gradients(values, errors)

    def errors(
        self, inputs: Array, labels: Array, rng: np.random.Generator, scale: float
    ) -> tuple[list[Array], list[Array]]:
        """Each layer's inputs, and the derivative of each row's loss by the layer's outputs."""
        values, slopes = self._forward(inputs, rng)
        error = values.pop()
        if self.gain:
            error = np.tanh(error * (self.gain / 2), out=error)
            error[:, 0] += 1 - 2 * labels
            error *= scale * self.gain / 2
        else:
            error -= np.maximum.reduce(error, axis=1, keepdims=True)
            np.exp(error, out=error)
            error *= scale / np.add.reduce(error, axis=1, keepdims=True)
            error[np.arange(len(labels)), labels] -= scale
        errors = [error]
        for (matrix, _), slope in zip(self.parameters[:0:-1], slopes[::-1], strict=True):
            error = np.dot(error, matrix)
            error *= slope
            errors.append(error)
        return values, errors[::-1]

    def sum_gradients(self, values: list[Array], errors: list[Array]) -> None:
        for (matrix, bias), value, error in zip(self._gradients, values, errors, strict=True):
            np.matmul(error.T, value, out=matrix)
            np.add.reduce(error, axis=0, out=bias)

    def _forward(
        self, value: Array, rng: np.random.Generator | None = None
    ) -> tuple[list[Array], list[Array]]:
        """Each layer's inputs, then the outputs. Training, with `rng`, also gets the slopes."""
        values, slopes, dropout = [value], [], self.network.dropout
        for matrix, bias in self.parameters[:-1]:
            value = value @ matrix.T
            value += bias
            value = np.tanh(value, out=value) if self._is_tanh else np.maximum(value, 0, out=value)
            if rng:
                slope = 1 - value * value if self._is_tanh else np.sign(value)
                if dropout:
                    kept = (rng.random(value.shape, np.float32) >= dropout) / np.float32(
                        1 - dropout
                    )
                    value *= kept
                    slope *= kept
                slopes.append(slope)
            values.append(value)
        matrix, bias = self.parameters[-1]
        return [*values, value @ matrix.T + bias], slopes
