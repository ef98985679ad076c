"""A task and a network for it: all that it takes to run weights on encoded rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedapp.arrays import Array
from fedapp.learning.batches import padded
from fedapp.learning.members import Member
from fedapp.learning.network import MLP, Architecture, Front
from fedapp.learning.rows import CHUNK_CELLS, Inputs, Rows, chunks
from fedapp.learning.tasks.base import Tally, Task
from fedapp.settings import Network
from fedapp.tables.encoding import plain_inputs

SHORT_ROWS = 128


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
        inputs, network = task.schema.inputs, member.network
        front = Front(np.arange(inputs))
        if member.is_plain:
            numbers, codes = plain_inputs(task.schema)
            front = Front(np.array(numbers + codes), len(numbers), member.waves)
        return cls(task, Architecture(inputs, network, *task.head(network), front), member)

    def tallies(self, weights: Sequence[Array], rows: Sequence[Rows]) -> list[Tally]:
        """Each network's score on its rows. Short sets are padded, and scored in stacks."""
        found, short = [Tally()] * len(rows), defaultdict(list)
        for index, own in enumerate(rows):
            if len(own) > SHORT_ROWS:
                outputs = outputs_of([self], [weights[index]], own.inputs)[0]
                found[index] = self.task.tally(outputs, own.targets)
            elif len(own):
                short[padded(len(own))].append(index)
        for places, alike in short.items():
            is_stacked = len(alike) > 1 and self.can_stack(places)
            cells = places * self.architecture.width if is_stacked else CHUNK_CELLS
            for span in chunks(len(alike), cells):
                stack = alike[span]
                scored = self._stack_tallies([weights[i] for i in stack], [rows[i] for i in stack])
                for index, tally in zip(stack, scored, strict=True):
                    found[index] = tally
        return found

    def can_stack(self, places: int) -> bool:
        """Whether networks get the same bits in a stack as alone, with batches of so many rows.

        A library for matrix products may choose its code by the shapes and by how each matrix is
        aligned, as with odd widths. No manual says when, so it is tried out.
        """
        if places not in self._stackable:
            rng, architecture = np.random.default_rng(0), self.architecture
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

    def _stack_tallies(self, weights: Sequence[Array], rows: Sequence[Rows]) -> list[Tally]:
        shape, like = (len(rows), padded(len(rows[0]))), rows[0].targets
        inputs = torch.zeros(*shape, self.architecture.inputs)
        targets = np.zeros((*shape, like.shape[1]), like.dtype)
        for own, own_inputs, own_targets in zip(rows, inputs.numpy(), targets, strict=True):
            own_inputs[: len(own)], own_targets[: len(own)] = own.inputs[:], own.targets
        outputs = self.module(weights).stacked(inputs.mT).double()
        values = self.task.gauge(outputs.numpy(), targets), self.task.row_losses(outputs, targets)
        return [
            Tally(len(own), float(gauges[: len(own)].sum()), float(losses[: len(own)].sum()))
            for own, gauges, losses in zip(rows, *values, strict=True)
        ]

    def module(self, weights: Sequence[Array]) -> MLP:
        distinct = weights[:1] if all(own is weights[0] for own in weights) else weights
        stack = torch.empty(len(distinct), padded(self.architecture.size))
        np.stack(distinct, out=stack.numpy()[:, : self.architecture.size])
        return MLP(self.architecture, stack.expand(len(weights), -1)).requires_grad_(False)


def outputs_of(learners: Sequence[Learner], weights: Sequence[Array], inputs: Inputs) -> Tensor:
    """As [networks, outputs, rows], in double precision. Rows are expanded once for all."""
    modules = [learner.module([own]) for learner, own in zip(learners, weights, strict=True)]
    width = max(learner.architecture.width for learner in learners)
    pieces = []
    for span in chunks(len(inputs), width) or [slice(0)]:
        rows = torch.from_numpy(inputs[span].T[None])
        pieces.append(torch.cat([module.stacked(rows) for module in modules]))
    return torch.cat(pieces, 2).double()
