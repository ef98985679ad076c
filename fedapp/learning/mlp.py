"""The network as a torch module."""

from functools import cached_property

import numpy as np
import torch
from torch import nn

from fedapp.arrays import Array
from fedapp.learning.layers import Layers


class MLP(nn.Module):
    """A multi-layer perceptron that returns logits. It shares its memory with `layers`."""

    def __init__(self, layers: Layers) -> None:
        super().__init__()
        self.layers = layers
        self.weights = torch.from_numpy(layers.weights)
        self.gradient = torch.from_numpy(layers.gradient)
        self.activation = nn.Tanh() if layers.network.activation == "tanh" else nn.ReLU()
        self.dropout = nn.Dropout(layers.network.dropout)
        self.linears = nn.ModuleList()
        for matrix, bias in layers.parameters:
            with torch.random.fork_rng(devices=[]):  # the caller's generator stays as it is
                linear = nn.Linear(matrix.shape[1], matrix.shape[0])
            linear.weight = nn.Parameter(torch.from_numpy(matrix))
            linear.bias = nn.Parameter(torch.from_numpy(bias))
            self.linears.append(linear)

    @cached_property
    def adam_memory(self) -> tuple[Array, list[list[torch.Tensor]]]:
        """Room for both moments and the step count, which each visit takes over from the last."""
        memory = np.zeros(2 * len(self.weights) + 1, np.float32)
        first, second, count = torch.from_numpy(memory).split(len(self.weights))
        return memory, [[first], [second], [], [count[0]]]

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        *hidden, last = self.linears
        for linear in hidden:
            inputs = self.dropout(self.activation(linear(inputs)))
        outputs: torch.Tensor = last(inputs)
        gain = self.layers.gain
        return nn.functional.pad(outputs * gain, (1, 0)) if gain else outputs
