"""The network: a multi-layer perceptron whose weights have a leading axis.

One batched product then runs many networks at once, such as those of a round's sites. Inside,
tensors are [networks, features, rows], so that a weight's gradient comes out in its own layout.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from fedapp.arrays import Array
from fedapp.errors import FedappError
from fedapp.settings import Network

MAX_WEIGHTS = 100_000_000
ACTIVATIONS = {"tanh": torch.tanh, "relu": torch.relu}
# One output unit z stands for the logits (0, gain * z), as (tanh z + 1) / 2 equals sigmoid 2z.
GAINS = {"softmax": 0.0, "sigmoid": 1.0, "tanh": 2.0}
Trace = list[tuple[Tensor, Tensor]]  # each linear layer's inputs and outputs


@dataclass(frozen=True)
class Architecture:
    """Says where each layer lies in a network's one flat vector of weights."""

    inputs: int
    network: Network
    units: int  # of the last layer
    biases: int  # of the last layer; more than its units where one is shifted to several outputs

    def __post_init__(self) -> None:
        if self.size > MAX_WEIGHTS:
            raise FedappError(f"The network has over {MAX_WEIGHTS:,} weights. Lower --hidden.")

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """By the names of the torch module's `state_dict`."""
        widths = (self.inputs, *self.network.hidden, self.units)
        shapes: dict[str, tuple[int, ...]] = {}
        for index, (before, after) in enumerate(pairwise(widths)):
            shapes[f"linears.{index}.weight"] = (after, before)
            shapes[f"linears.{index}.bias"] = (after,)
        return shapes | {f"linears.{index}.bias": (self.biases,)}

    @cached_property
    def sizes(self) -> list[int]:
        return [int(np.prod(shape)) for shape in self.shapes.values()]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def width(self) -> int:
        """How many values one row takes on its way through."""
        return self.inputs + sum(self.network.hidden) + self.biases

    def named(self, weights: Array) -> dict[str, Array]:
        """Views of a flat vector."""
        parts = np.split(weights, np.cumsum(self.sizes)[:-1])
        named = zip(self.shapes.items(), parts, strict=True)
        return {name: part.reshape(shape) for (name, shape), part in named}

    def first_weights(self, rng: np.random.Generator) -> Array:
        """As `torch.nn.Linear` draws them, but with less that stays in the model as noise: the
        first layer is smaller over many inputs, and no two outputs start out alike."""
        weights = np.empty(self.size, np.float32)
        parts = list(self.named(weights).values())
        for index, (matrix, bias) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
            inputs = matrix.shape[1]
            bound = min(inputs**-0.5, 4 / inputs) if index == 0 else inputs**-0.5
            matrix[:] = rng.uniform(-bound, bound, matrix.shape)
            bias[:] = rng.uniform(-bound, bound, bias.shape)
        left, _, right = np.linalg.svd(matrix.astype(float), full_matrices=False)
        matrix[:] = 0.6 * left @ right
        return weights


class Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight), nn.Parameter(bias)
        # One call where the shapes allow it: in a stack, with one bias for each unit.
        self.is_fused = weight.shape[:-1] == bias.shape[:-1] and weight.dim() == 3

    def forward(self, inputs: Tensor) -> Tensor:
        if self.is_fused:
            return torch.baddbmm(self.bias, self.weight, inputs)
        return self.weight @ inputs + (self.bias if self.bias.dim() == 3 else self.bias[:, None])


class MLP(nn.Module):
    """Its parameters are views of `weights`: one flat vector, or one row for each network."""

    def __init__(self, architecture: Architecture, weights: Tensor) -> None:
        super().__init__()
        network, stack = architecture.network, weights.shape[:-1]
        parts = weights[..., : architecture.size].split(architecture.sizes, -1)
        views = [
            # In a stack a bias is a column, as the batched product wants it.
            part.view(*stack, shape[0], -1) if stack else part.view(shape)
            for part, shape in zip(parts, architecture.shapes.values(), strict=True)
        ]
        self.linears = nn.ModuleList(map(Linear, views[::2], views[1::2]))
        self.activation, self.gain = ACTIVATIONS[network.activation], GAINS[network.output]

    def forward(self, inputs: Tensor) -> Tensor:
        """One network's outputs, [rows, outputs], for encoded inputs, [rows, inputs]."""
        return self.stacked(inputs.mT[None])[0].mT

    def stacked(
        self, value: Tensor, kept: Sequence[Tensor] = (), trace: Trace | None = None
    ) -> Tensor:
        """From [networks, inputs, rows] to [networks, outputs, rows].

        `kept` has dropout's factors for each hidden layer. `trace` is filled in if given.
        """
        for index, linear in enumerate(self.linears):
            if index:
                value = self.activation(value)
                value = value * kept[index - 1] if kept else value
            inputs, value = value, linear.forward(value)
            if trace is not None:
                trace.append((inputs, value))
        return nn.functional.pad(value * self.gain, (0, 0, 1, 0)) if self.gain else value
