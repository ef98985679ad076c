"""A run's model: several networks whose outputs are added up by their shares, or a single one.

While they train, the networks' weights lie end to end in one flat vector. A finished blend's
vector ends in the shares.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, starmap
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedapp.arrays import Array
from fedapp.learning.learner import Learner, outputs_of
from fedapp.learning.members import Member
from fedapp.learning.network import GAINS, MLP, Mixture
from fedapp.learning.rows import Inputs
from fedapp.learning.tasks import task_of
from fedapp.learning.tasks.base import Task
from fedapp.settings import Network
from fedapp.tables.schema import Schema

MOST_WEIGHTS_AT_A_TIME = 16_000_000


@dataclass(frozen=True)
class Blend:
    learners: tuple[Learner, ...]

    @classmethod
    def of(cls, schema: Schema, network: Network, members: Sequence[Member] = ()) -> Self:
        """Without members, it is that one network."""
        task = task_of(schema)
        learners = tuple(Learner.of_member(task, member) for member in members)
        return cls(learners or (Learner.of(task, network),))

    @property
    def task(self) -> Task:
        return self.learners[0].task

    @property
    def members(self) -> list[Member]:
        return [learner.member for learner in self.learners if learner.member]

    @cached_property
    def spans(self) -> list[slice]:
        """Of each network's weights."""
        ends = accumulate((learner.architecture.size for learner in self.learners), initial=0)
        return list(starmap(slice, pairwise(ends)))

    @property
    def size(self) -> int:
        """Without the shares."""
        size: int = self.spans[-1].stop
        return size

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of a finished model's parts, in order, by the names of its module's `state_dict`."""
        if not self.members:
            return self.learners[0].architecture.shapes
        return {
            f"members.{member.name}.{name}": shape
            for member, learner in zip(self.members, self.learners, strict=True)
            for name, shape in learner.architecture.shapes.items()
        } | {"shares": (len(self.members),)}

    def at_a_time(self, sites: int) -> list[slice]:
        """Groups of sites whose copies of the weights fit in memory together."""
        step = max(MOST_WEIGHTS_AT_A_TIME // self.size, 1)
        return [slice(start, start + step) for start in range(0, sites, step)]

    def names(self, network: int) -> tuple[str, ...]:
        """What sets a network's randomness apart from the others'."""
        return (self.members[network].name,) if self.members else ()

    def first_weights(self, rng: np.random.Generator) -> Array:
        return np.concatenate([own.architecture.first_weights(rng) for own in self.learners])

    def first_shares(self) -> Array:
        total = sum(member.share for member in self.members)
        return np.array([member.share / total for member in self.members])

    def with_shares(self, weights: Array, shares: Array) -> Array:
        return np.concatenate([weights, shares], dtype=np.float32)

    def shares(self, weights: Array) -> Array:
        return weights[self.size :] if self.members else np.ones(1, np.float32)

    def used(self, weights: Array) -> tuple["Blend", Array]:
        """The same finished model, without the members that have no share."""
        kept = np.flatnonzero(shares := self.shares(weights))
        if len(kept) in (0, len(shares)):
            return self, weights
        parts = [*(weights[self.spans[index]] for index in kept), shares[kept]]
        return Blend(tuple(self.learners[index] for index in kept)), np.concatenate(parts)

    def shifted(self, weights: Array, offset: Array) -> Array:
        """A finished model's weights, with so much added to each output."""
        index = int(self.shares(weights).argmax())
        architecture = self.learners[index].architecture
        weights = weights.copy()
        if gain := GAINS[architecture.network.output]:
            offset = np.diff(offset) / gain
        last = f"linears.{len(architecture.network.hidden)}.bias"
        bias = architecture.named(weights[self.spans[index]])[last]
        bias += offset / (self.shares(weights)[index] or 1)
        return weights

    def module(self, weights: Array) -> MLP | Mixture:
        """With a copy of a finished model's weights."""
        parts = zip(self.learners, self.spans, strict=True)
        networks = [MLP(own.architecture, torch.tensor(weights[span])) for own, span in parts]
        if not self.members:
            return networks[0]
        named = zip((member.name for member in self.members), networks, strict=True)
        return Mixture(dict(named), torch.tensor(self.shares(weights)))

    def each_output(self, weights: Array, inputs: Inputs) -> Tensor:
        """As [networks, outputs, rows]."""
        return outputs_of(self.learners, [weights[span] for span in self.spans], inputs)

    def outputs(self, weights: Array, inputs: Inputs) -> Tensor:
        """A finished model's, as [outputs, rows]."""
        blend, weights = self.used(weights)
        return mixed(blend.each_output(weights, inputs), torch.tensor(blend.shares(weights)))


def mixed(each_output: Tensor, shares: Tensor) -> Tensor:
    return (each_output * shares[:, None, None]).sum(0)
