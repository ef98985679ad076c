"""A task and a network for it: all that it takes to run weights on encoded rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedapp.arrays import Array
from fedapp.learning.batches import VECTOR, padded
from fedapp.learning.cores import spread
from fedapp.learning.members import Member
from fedapp.learning.network import MLP, Architecture, Front
from fedapp.learning.rows import Inputs, chunks
from fedapp.learning.tasks.base import Task
from fedapp.settings import Network
from fedapp.tables.encoding import plain_inputs


@dataclass(frozen=True)
class Learner:
    task: Task
    architecture: Architecture
    member: Member | None = None
    _stackable: dict[int, bool] = field(default_factory=dict)

    @classmethod
    def of(cls, task: Task, network: Network) -> Self:
        return cls(task, Architecture(task.schema.inputs, network, *task.head(network)))

    @classmethod
    def of_member(cls, task: Task, member: Member) -> Self:
        inputs = task.schema.inputs
        network = member.network
        front = Front(np.arange(inputs))
        if member.is_plain:
            numbers, codes = plain_inputs(task.schema)
            front = Front(np.array(numbers + codes), len(numbers), member.waves)
        return cls(task, Architecture(inputs, network, *task.head(network), front), member)

    def can_stack(self, places: int) -> bool:
        """Whether networks get the same bits in a stack as alone, with batches of so many rows.

        A library for matrix products may choose its code by the shapes and by how each matrix is
        aligned, as with odd widths. No manual says when, so it is tried out.
        """
        if places not in self._stackable:
            rng = np.random.default_rng(0)
            architecture = self.architecture
            weights = rng.random((4, padded(architecture.size)), np.float32) - 0.4
            inputs = rng.random((4, places, architecture.inputs), np.float32) - 0.4

            def results(networks: slice) -> list[Tensor]:
                module = MLP(architecture, torch.tensor(weights[networks] / 8))
                outputs = module.stacked(torch.tensor(inputs[networks]).mT)
                return [
                    outputs,
                    *torch.autograd.grad(outputs.sin().sum(), module.ordered_parameters),
                ]

            with torch.enable_grad():
                alone = zip(*(results(slice(i, i + 1)) for i in range(4)), strict=True)
                together = zip(results(slice(4)), map(torch.cat, alone), strict=True)
                self._stackable[places] = all(one.equal(other) for one, other in together)
        return self._stackable[places]

    @cached_property
    def can_move_rows(self) -> bool:
        """Whether a row gets the same bits at any place in the smallest batch. It is tried too."""
        rng = np.random.default_rng(0)
        architecture = self.architecture
        module = self.module([(rng.random(architecture.size, np.float32) - 0.4) / 8])
        row = torch.tensor(rng.random((1, 1, architecture.inputs), np.float32) - 0.4)
        each = (module.stacked(own.repeat(1, VECTOR, 1).mT) for own in (row, -row, row * 3))
        return all(bool((outputs == outputs[..., :1]).all()) for outputs in each)

    def module(self, weights: Sequence[Array]) -> MLP:
        distinct = weights[:1] if all(own is weights[0] for own in weights) else weights
        stack = torch.empty(len(distinct), padded(self.architecture.size))
        np.stack(distinct, out=stack.numpy()[:, : self.architecture.size])
        return MLP(self.architecture, stack.expand(len(weights), -1)).requires_grad_(False)


def outputs_of(learners: Sequence[Learner], weights: Sequence[Array], inputs: Inputs) -> Tensor:
    """As [networks, outputs, rows], in double precision. Rows are expanded once for all."""
    modules = [learner.module([own]) for learner, own in zip(learners, weights, strict=True)]
    width = max(learner.architecture.width for learner in learners)

    def piece(span: slice) -> Tensor:
        rows = torch.from_numpy(inputs[span].T[None])
        return torch.cat([module.stacked(rows) for module in modules])

    return torch.cat([*spread(piece, chunks(len(inputs), width) or [slice(0)])], 2).double()
