"""The network: a multi-layer perceptron whose weights have a leading axis.

One batched product then runs many networks at once, such as those of a round's sites. Inside,
tensors are [networks, features, rows], so that a weight's gradient comes out in its own layout.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, starmap

import numpy as np
import torch
from torch import Tensor, nn

from fedapp.arrays import Array
from fedapp.errors import FedappError
from fedapp.settings import Network

MAX_WEIGHTS = 100_000_000
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "silu": nn.functional.silu,
}
FREQUENCY_SPREAD = 4.4  # of the first waves, in radians for each standard deviation
# One output unit z stands for the logits (0, gain * z), as (tanh z + 1) / 2 equals sigmoid 2z.
GAINS = {"softmax": 0.0, "sigmoid": 1.0, "tanh": 2.0}
Trace = list[tuple[Tensor, Tensor]]  # each linear layer's inputs and outputs


@dataclass(frozen=True)
class Front:
    """What a blend's member makes of the encoded inputs, before its first layer.

    It takes some `columns`, of which the first are `numbers`, and adds `waves` learnt cosines of
    each number (Gorishniy et al. 2022). Each resulting input then has a learnt scale.
    """

    columns: Array
    numbers: int = 0
    waves: int = 0

    @property
    def outputs(self) -> int:
        return len(self.columns) + self.numbers * self.waves


@dataclass(frozen=True)
class Architecture:
    """Says where each layer lies in a network's one flat vector of weights."""

    inputs: int
    network: Network
    units: int  # of the last layer
    biases: int  # of the last layer; more than its units where one is shifted to several outputs
    front: Front | None = None

    def __post_init__(self) -> None:
        if self.size > MAX_WEIGHTS:
            raise FedappError(f"The network has over {MAX_WEIGHTS:,} weights. Lower --hidden.")

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """By the names of the torch module's `state_dict`."""
        front = self.front
        shapes = dict[str, tuple[int, ...]]()
        widths = (front.outputs if front else self.inputs, *self.network.hidden, self.units)
        for index, (before, after) in enumerate(pairwise(widths)):
            shapes[f"linears.{index}.weight"] = (after, before)
            shapes[f"linears.{index}.bias"] = (after,)
        shapes[f"linears.{index}.bias"] = (self.biases,)
        if front:
            shapes["linears.0.scales"] = (1, front.outputs)
        if front and front.waves:
            shapes["frequencies"] = shapes["phases"] = (front.numbers, front.waves, 1)
        return shapes

    @cached_property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes.values()]

    @cached_property
    def spans(self) -> dict[str, slice]:
        ends = pairwise(accumulate(self.sizes, initial=0))
        return dict(zip(self.shapes, starmap(slice, ends), strict=True))

    @cached_property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def width(self) -> int:
        """How many values one row takes on its way through."""
        return self.inputs + sum(self.network.hidden) + self.biases

    def named(self, weights: Array) -> dict[str, Array]:
        return named_views(weights, self.shapes)

    def first_weights(self, rng: np.random.Generator) -> Array:
        """As `torch.nn.Linear` draws them, but with less that stays in the model as noise: the
        first layer is smaller over many inputs, and no two outputs start out alike."""
        weights = np.empty(self.size, np.float32)
        parts = self.named(weights)
        for index in range(len(self.network.hidden) + 1):
            matrix, bias = parts[f"linears.{index}.weight"], parts[f"linears.{index}.bias"]
            inputs = matrix.shape[1]
            bound = min(inputs**-0.5, 4 / inputs) if index == 0 else inputs**-0.5
            matrix[:] = rng.uniform(-bound, bound, matrix.shape)
            bias[:] = rng.uniform(-bound, bound, bias.shape)
        left, _, right = np.linalg.svd(matrix.astype(float), full_matrices=False)
        matrix[:] = 0.6 * left @ right
        if self.front:
            parts["linears.0.scales"][:] = 1
        if self.front and self.front.waves:
            shape = parts["phases"].shape
            parts["frequencies"][:] = rng.normal(0, FREQUENCY_SPREAD, shape)
            parts["phases"][:] = rng.uniform(0, 2 * np.pi, shape)
        return weights


def named_views(weights: Array, shapes: dict[str, tuple[int, ...]]) -> dict[str, Array]:
    """Of a flat vector."""
    parts = np.split(weights, list(accumulate(map(math.prod, shapes.values())))[:-1])
    named = zip(shapes.items(), parts, strict=True)
    return {name: part.reshape(shape) for (name, shape), part in named}


class Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor, scales: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight), nn.Parameter(bias)
        self.scales = None if scales is None else nn.Parameter(scales)
        # One call where the shapes allow it: in a stack, with one bias for each unit.
        self.is_fused = weight.shape[:-1] == bias.shape[:-1] and weight.dim() == 3

    def forward(self, inputs: Tensor) -> Tensor:
        # Scaling the inputs instead would need their gradient, which is one more large product.
        weight = self.weight if self.scales is None else self.weight * self.scales
        if self.is_fused:
            return torch.baddbmm(self.bias, weight, inputs)
        return weight @ inputs + (self.bias if self.bias.dim() == 3 else self.bias[:, None])


class MLP(nn.Module):
    """Its parameters are views of `weights`: one flat vector, or one row for each network."""

    columns: Tensor | None
    gains: Tensor | None

    def __init__(self, architecture: Architecture, weights: Tensor) -> None:
        super().__init__()
        network = architecture.network
        front = architecture.front
        stack = weights.shape[:-1]
        parts = weights[..., : architecture.size].split(architecture.sizes, -1)
        views = {
            # In a stack a bias is a column, as the batched product wants it.
            name: part.view(*stack, *shape, *[1] * (len(shape) == len(stack)))
            for part, (name, shape) in zip(parts, architecture.shapes.items(), strict=True)
        }
        layers = (f"linears.{index}" for index in range(len(network.hidden) + 1))
        self.linears = nn.ModuleList(
            Linear(views[f"{name}.weight"], views[f"{name}.bias"], views.get(f"{name}.scales"))
            for name in layers
        )
        self.activation = ACTIVATIONS[network.activation]
        gain = GAINS[network.output]
        self.register_buffer("gains", torch.tensor([[0], [gain]]) if gain else None, False)
        self.wavy_numbers = front.numbers if front and front.waves else 0
        if self.wavy_numbers:
            self.frequencies = nn.Parameter(views["frequencies"])
            self.phases = nn.Parameter(views["phases"])
        is_choosy = front and len(front.columns) < architecture.inputs
        columns = torch.from_numpy(front.columns) if front and is_choosy else None
        self.register_buffer("columns", columns, persistent=False)
        named = dict(self.named_parameters())
        self.ordered_parameters = [named[name] for name in views]  # as in the flat vector

    def forward(self, inputs: Tensor) -> Tensor:
        """One network's outputs, [rows, outputs], for encoded inputs, [rows, inputs]."""
        return self.stacked(inputs.mT[None])[0].mT

    def stacked(
        self, value: Tensor, kept: Sequence[Tensor] = (), trace: Trace | None = None
    ) -> Tensor:
        """From [networks, inputs, rows] to [networks, outputs, rows].

        `kept` has dropout's factors for each hidden layer. `trace` is filled in if given.
        """
        if self.columns is not None:
            value = value.mT.index_select(2, self.columns).mT
        if self.wavy_numbers:
            numbers = value[:, : self.wavy_numbers, None].contiguous()
            waves = torch.addcmul(self.phases, self.frequencies, numbers).cos()
            value = torch.cat([value, waves.flatten(1, 2)], 1)
        for index, linear in enumerate(self.linears):
            if index:
                value = self.activation(value)
                value = value * kept[index - 1] if kept else value
            inputs = value
            value = linear.forward(value)
            if trace is not None:
                trace.append((inputs, value))
        return value if self.gains is None else value * self.gains


class Mixture(nn.Module):
    """A blend as one module: its members' outputs, each times its share."""

    def __init__(self, members: dict[str, MLP], shares: Tensor) -> None:
        super().__init__()
        self.members, self.shares = nn.ModuleDict(members), nn.Parameter(shares)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = torch.stack([member(inputs) for member in self.members.values()], -1)
        return (outputs * self.shares).sum(-1)
